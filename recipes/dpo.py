"""Direct preference optimisation: learn from pairs of a better and a worse answer.

python recipes/dpo.py qwen2vl --data pairs.jsonl
python recipes/dpo.py qwen2vl --data pairs.jsonl --init runs/qwen2vl --beta 0.2
torchrun --nproc-per-node 8 recipes/dpo.py internvl --data pairs.jsonl
python recipes/dpo.py my_copy.py --mode check --data pairs.jsonl
python train_qwen2vl.py --mode export --init runs/qwen2vl-dpo --out merged
"""

import sys
from pathlib import Path

# common comes first, as it says what to install if something is missing.
if not __package__:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    import common
else:
    import vltune.common as common  # type: ignore[no-redef]

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vltune import borrowing, ranks
from vltune.data import boxes, loader
from vltune.data.samples import Sample
from vltune.errors import BadRow, fail
from vltune.model import devices, sharding
from vltune.modes import evaluating
from vltune.transfers import upload
from vltune.options import DTYPES, Amount, Count
from vltune.ranks import say
from vltune.run import checkpoints, protocol
from vltune.run.protocol import Run
from vltune.scores import scoring
from vltune.tree import packing
from vltune.tree.packing import Batch, Pack, Row

# ------------------------------------------------------------------------------------------ options


@dataclass
class Options:
    """These join the script's own. A row of --batch-size is a pair."""

    beta: Amount = 0.1  # the higher, the closer the model stays to where it began
    epochs: Count = 1  # passes over the data
    lr: Amount = 1e-6  # peak rate

    objective = "dpo"
    reads = ("pairs",)
    own_scores = ("margin", "accuracy")  # which --best may name


# -------------------------------------------------------------------------------------------- pairs


def halves(prompter: Any, sample: Sample) -> list[Row]:
    """A pair as two rows, the chosen one first. If either is bad, the pair is."""
    assert sample.rejected is not None
    if boxes.count_placeholders(sample.rejected) != (0, 0):
        raise BadRow("`objects` fills only the chosen answer; write the rejected one's boxes out")
    worse = sample.turns[-1]._replace(content=sample.rejected)
    other = replace(sample, turns=(*sample.turns[:-1], worse))

    # There is no augmentation, since the reference has to see the same pixels.
    rows = [prompter.row(sample), prompter.row(other)]
    return [row.last_answer_only().checked(prompter.opts.max_length) for row in rows]


def chosen_row(prompter: Any, sample: Sample) -> Row:
    return halves(prompter, sample)[0]


def prepare(
    prompter: Any, samples: list[Sample], training: bool, scored: Collection[int] | None = None
) -> Batch:
    """Packs of whole pairs, in which the image and the question are there once for both answers."""
    opts = prompter.opts
    rows: list[Row] = []

    def add(sample: Sample) -> Row:
        chosen, rejected = halves(prompter, sample)
        if scored is not None and sample.index not in scored:
            raise BadRow("it could not be read when the reference was scored")
        rows.extend([chosen, rejected])
        return chosen

    chosen, skipped = packing.encode_rows(samples, add)
    size = opts.batch_size if training else opts.eval_batch_size
    packs = packing.pack_rows(rows, opts, 2 * size, together=2)
    asking, asked_as = prompter.distinct([] if training else chosen)
    prompts = prompter.packed([row.prompt() for row in asking], size, to_generate=True)
    return Batch(packs, prompts, chosen, skipped, asked_as)


# --------------------------------------------------------------------------------------------- loss

Reference = dict[int, float]  # each pair's log odds before training, by its sample's index


def log_odds(pack: Pack, token_losses: Tensor) -> Tensor:
    """log p(chosen) - log p(rejected) for each pair in a pack."""
    answers = token_losses.split(pack.counts)
    log_p = -torch.stack([answer.sum() for answer in answers])  # (2 x pairs,)
    return log_p[0::2] - log_p[1::2]


def margins_of(pack: Pack, token_losses: Tensor, reference: Reference, beta: float) -> Tensor:
    """How much more than the reference the model favours each chosen answer, times beta."""
    before = torch.tensor([reference[sample.index] for sample in pack.samples[0::2]])
    before = upload(before, token_losses.device)
    return beta * (log_odds(pack, token_losses) - before)


def pair_losses(margins: Tensor) -> Tensor:
    return -F.logsigmoid(margins)


def score_reference(script: Any, model: Any, prompter: Any, batches: Iterable[Batch]) -> Reference:
    """One number a pair is all that DPO needs of its reference, so there is no second model."""
    opts = prompter.opts
    own: Reference = {}
    for batch in batches:
        for pack in batch.packs:
            with devices.inference(opts):
                losses = script.token_losses(model, prompter, pack.to(opts.device))
            indices = [sample.index for sample in pack.samples[0::2]]
            own.update(zip(indices, log_odds(pack, losses).tolist(), strict=True))
    return {index: odds for share in ranks.gather(own) for index, odds in share.items()}


def training_reference(script: Any, model: Any, prompter: Any, run: Run) -> Reference:
    """Of the pairs that the run trains on: scored before its first step, and kept for --resume."""
    opts, pairs = prompter.opts, run.data.train
    file = run.out / "checkpoint/reference.pt"
    if run.step:
        return checkpoints.read_state(file, opts.out)["log_odds"]

    say("scoring the pairs under the model as it is now, which is the reference")
    size = protocol.rows_per_step(opts)
    first_epoch = range(min(run.steps, math.ceil(len(pairs) / size)))
    batches = loader.train_batches(pairs, partial(prepare, prompter), opts, size, first_epoch)
    with run.stop.at_once(0):
        reference = score_reference(script, model, prompter, batches)
    if ranks.rank() == 0:
        checkpoints.write_state(file, {"log_odds": reference})
    return reference


# --------------------------------------------------------------------------------------- evaluation


def evaluate(
    script: Any, model: Any, prompter: Any, samples: list[Sample], reference: Reference
) -> scoring.Evaluation:
    """DPO's loss, margin and accuracy, and generated answers scored against the chosen ones."""
    opts = prompter.opts
    model.eval()
    own_margins = []

    def token_losses(pack: Pack) -> Tensor:
        losses = script.token_losses(model, prompter, pack)
        own_margins.extend(margins_of(pack, losses, reference, opts.beta).tolist())
        return losses

    batches = loader.eval_batches(samples, partial(prepare, prompter, scored=reference), opts)
    answer = partial(script.answer, model, prompter)
    evaluation = evaluating.evaluate(samples, prompter, token_losses, answer, batches)

    margins = torch.tensor([margin for share in ranks.gather(own_margins) for margin in share])
    evaluation.scores["loss"] = pair_losses(margins).mean().item()
    evaluation.scores["margin"] = margins.mean().item()
    evaluation.scores["accuracy"] = (margins > 0).float().mean().item()
    return evaluation


# ----------------------------------------------------------------------------------------- training


def train(script: Any, opts: Any, prompter: Any, run: Run) -> None:
    model, tuned = script.load_model(opts)
    device, dtype = torch.device(opts.device), DTYPES[opts.dtype]

    # The optimiser, and the scaler that keeps small gradients from vanishing in fp16.
    rates = {"vision": opts.vision_lr, "projector": opts.projector_lr}
    groups = common.parameter_groups(model, tuned.part_of, opts.lr, **rates)
    parameters = [parameter for group in groups for parameter in group["params"]]
    adamw = partial(torch.optim.AdamW, betas=(0.9, 0.999))
    optimizer = adamw(groups, weight_decay=opts.weight_decay, fused=device.type != "mps")
    scaler = sharding.grad_scaler(opts)
    gradients = common.flat_gradients(parameters)

    run.plan_cache(tuned, more_rows=len(run.data.train))
    script.open_cache(model, prompter)

    # The reference is the model as the run found it, so it is scored before --resume changes that.
    pairs = partial(prepare, prompter)
    references = {}
    for samples in (run.data.val.samples, run.data.control.samples):
        batches = loader.eval_batches(samples, pairs, opts)
        references[id(samples)] = score_reference(script, model, prompter, batches)

    # Start at step 0, or with --resume where the last save left off.
    run.start(tuned, optimizer, scaler, partial(script.image_features, model, prompter))
    reference = training_reference(script, model, prompter, run)
    for samples in run.to_evaluate():
        run.record(evaluate(script, model, prompter, samples, references[id(samples)]))

    bad_steps = 0
    for step, batch in run.batches(partial(pairs, scored=reference)):
        borrowing.without_dropout(model)
        common.seed(opts.seed, step, ranks.rank())

        # This step's rate.
        share = common.cosine_schedule(step, run.steps, opts.warmup)
        for group in optimizer.param_groups:
            group["lr"] = group["peak"] * share

        # The loss is a mean over the pairs of the whole step, on all ranks,
        # so the gradient is the same however they are split into ranks and packs.
        (count,) = ranks.totals(len(batch.rows))

        # Forward and backward, a pack at a time. Nothing here waits for the device.
        means = scaler.scale(torch.zeros(3, device=device))  # starts the scaler, even with no rows
        for pack in batch.packs:
            # Autocast's cache would keep a weight that was cast without gradient, so it is off.
            with torch.autocast(device.type, dtype, dtype != torch.float32, cache_enabled=False):
                losses = script.token_losses(model, prompter, pack.to(device))
            margins = margins_of(pack, losses, reference, opts.beta)  # (pairs,)
            loss = pair_losses(margins).sum() / count
            scaler.scale(loss).backward()
            sums = torch.stack([loss * count, margins.sum(), (margins > 0).sum()])
            means += sums.detach() / count
            del losses, margins, loss, sums  # or their graph lives on through the next pass

        # Sum over the ranks, and clip. Reading the four numbers is the step's one wait.
        ranks.all_reduce(gradients)
        ranks.all_reduce(means)
        scaler.unscale_(optimizer)
        norm = common.clip(gradients, parameters, opts.grad_clip)
        step_loss, margin, accuracy, grad_norm = torch.stack([*means, norm]).tolist()

        # Update, unless the step is not finite.
        if math.isfinite(step_loss + grad_norm):
            bad_steps = 0
            if count:
                optimizer.step()
        else:
            bad_steps += 1
            say(f"step {step + 1} skipped: its loss or gradient is not finite")
        scaler.update()
        optimizer.zero_grad(set_to_none=False)  # the gradients stay in their one buffer

        scores = {"loss": step_loss, "margin": margin, "accuracy": accuracy}
        logged = scores if count else dict.fromkeys(scores)
        run.end_step(batch, **logged, lr=opts.lr * share, grad_norm=grad_norm)
        if bad_steps == (20 if opts.dtype == "fp16" else 5):  # fp16 takes some to find its scale
            fail(f"{bad_steps} steps in a row were not finite; lower --lr, or try bf16 or fp32")
        for samples in run.to_evaluate():
            run.record(evaluate(script, model, prompter, samples, references[id(samples)]))
    run.finish()


# --------------------------------------------------------------------------------------------- main


def main(argv: Sequence[object] | None = None) -> Path:
    script, opts = borrowing.read_command(Options, argv, __doc__)
    if opts.beta == 0:
        fail("with --beta 0 nothing is learnt; the usual value is 0.1")
    return borrowing.run_with(script, opts, partial(train, script), chosen_row)


def command() -> None:
    """The same for an installed command, whose result would be its exit status."""
    main()


if __name__ == "__main__":
    main()
