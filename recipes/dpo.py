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

from vltune import api, recipe_loader, ranks
from vltune.api import Amount, BadRow, Batch, Count, Pack, Row, Sample
from vltune.data import boxes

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
    rejected: dict[int, Row] = {}

    def chosen(sample: Sample) -> Row:
        better, rejected[sample.index] = halves(prompter, sample)
        if scored is not None and sample.index not in scored:
            raise BadRow("it could not be read when the reference was scored")
        return better

    batch = prompter.batch(samples, training, chosen)
    rows = [half for row in batch.rows for half in (row, rejected[row.sample.index])]
    size = prompter.opts.batch_size if training else prompter.opts.eval_batch_size
    return batch._replace(packs=prompter.packed(rows, 2 * size, together=2))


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
    before = api.upload(before, token_losses.device)
    return beta * (log_odds(pack, token_losses) - before)


def pair_losses(margins: Tensor) -> Tensor:
    return -F.logsigmoid(margins)


def score_reference(model: Any, batches: Iterable[Batch]) -> Reference:
    """One number a pair is all that DPO needs of its reference, so there is no second model."""
    opts = model.opts
    own: Reference = {}
    for batch in batches:
        for pack in batch.packs:
            with api.inference(opts):
                losses = model.token_losses(pack.to(opts.device))
            indices = [sample.index for sample in pack.samples[0::2]]
            own.update(zip(indices, log_odds(pack, losses).tolist(), strict=True))
    return {
        index: odds for of_rank in ranks.all_gather_object(own) for index, odds in of_rank.items()
    }


def training_reference(model: Any, run: api.Run) -> dict[str, Reference]:
    """Of the pairs that the run trains on."""
    ranks.print0("scoring the pairs under the model as it is now, which is the reference")
    return {"log_odds": score_reference(model, run.first_epoch(partial(prepare, run.prompter)))}


# --------------------------------------------------------------------------------------- evaluation


def evaluate(
    model: Any, prompter: Any, references: dict[int, Reference], samples: list[Sample]
) -> api.Evaluation:
    """DPO's loss, margin and accuracy, and generated answers scored against the chosen ones."""
    opts, reference = prompter.opts, references[id(samples)]
    own_margins = []

    def token_losses(pack: Pack) -> Tensor:
        losses = model.token_losses(pack)
        own_margins.extend(margins_of(pack, losses, reference, opts.beta).tolist())
        return losses

    pairs = partial(prepare, prompter, scored=reference)
    evaluation = model.evaluate(prompter, samples, pairs, token_losses)

    margins = torch.tensor(
        [margin for of_rank in ranks.all_gather_object(own_margins) for margin in of_rank]
    )
    evaluation.scores["loss"] = pair_losses(margins).mean().item()
    evaluation.scores["margin"] = margins.mean().item()
    evaluation.scores["accuracy"] = (margins > 0).float().mean().item()
    return evaluation


# ----------------------------------------------------------------------------------------- training


def train(script: Any, opts: Any, run: api.Run) -> None:
    model, prompter = script.load_model(opts), run.prompter
    device, dtype = torch.device(opts.device), common.DTYPES[opts.dtype]

    # The optimiser, and the scaler that keeps small gradients from vanishing in fp16.
    rates = {"vision": opts.vision_lr, "projector": opts.projector_lr}
    groups = common.parameter_groups(model, model.part_of, opts.lr, **rates)
    parameters = [parameter for group in groups for parameter in group["params"]]
    adamw = partial(torch.optim.AdamW, betas=(0.9, 0.999))
    optimizer = adamw(groups, weight_decay=opts.weight_decay, fused=device.type != "mps")
    scaler = common.grad_scaler(opts)
    gradients = common.flat_gradients(parameters)

    # The reference is the model as the run found it, so it is scored before --resume changes that.
    run.reads_images_twice = True
    run.open_cache(model)
    references = {}
    for samples in (run.data.val.samples, run.data.control.samples):
        batches = prompter.eval_batches(samples, partial(prepare, prompter))
        references[id(samples)] = score_reference(model, batches)

    # From step 0, or with --resume from the last save. Between steps the run evaluates and saves.
    run.start(optimizer, scaler)
    reference = run.kept("reference", partial(training_reference, model, run))["log_odds"]
    pairs = partial(prepare, prompter, scored=reference)
    for step, batch in run.steps_left(pairs, partial(evaluate, model, prompter, references)):
        recipe_loader.without_dropout(model)
        common.seed(opts.seed, step, ranks.rank())

        # This step's rate.
        lr_scale = common.cosine_schedule(step, run.steps, opts.warmup)
        for group in optimizer.param_groups:
            group["lr"] = group["base_lr"] * lr_scale

        # The loss is a mean over the pairs of the whole step, on all ranks,
        # so the gradient is the same however they are split into ranks and packs.
        (count,) = ranks.all_reduce_ints(len(batch.rows))

        # Forward and backward, a pack at a time. Nothing here waits for the device.
        means = scaler.scale(torch.zeros(3, device=device))  # starts the scaler, even with no rows
        for pack in batch.packs:
            # Autocast's cache would keep a weight that was cast without gradient, so it is off.
            with torch.autocast(device.type, dtype, dtype != torch.float32, cache_enabled=False):
                losses = model.token_losses(pack.to(device))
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

        # Update, unless the step is not finite. The run stops after several such in a row.
        if count and math.isfinite(step_loss + grad_norm):
            optimizer.step()
        scaler.update()
        optimizer.zero_grad(set_to_none=False)  # the gradients stay in their one buffer

        scores = {"loss": step_loss, "margin": margin, "accuracy": accuracy}
        run.end_step(batch, **scores, lr=opts.lr * lr_scale, grad_norm=grad_norm)


# --------------------------------------------------------------------------------------------- main


def main(argv: Sequence[object] | None = None) -> Path:
    script, opts = recipe_loader.read_command(Options, argv, __doc__)
    if opts.beta == 0:
        api.fail("with --beta 0 nothing is learnt; the usual value is 0.1")
    return recipe_loader.run_with(script, opts, partial(train, script), chosen_row)


def command() -> None:
    """The same for an installed command, whose result would be its exit status."""
    main()


if __name__ == "__main__":
    main()
