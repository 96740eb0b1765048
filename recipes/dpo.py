"""Direct preference optimization (DPO): learn from pairs of a chosen and a rejected answer.

python recipes/dpo.py qwen2vl --data pairs.jsonl
python recipes/dpo.py qwen2vl --data pairs.jsonl --init runs/qwen2vl --beta 0.2
torchrun --nproc-per-node 8 recipes/dpo.py internvl --data pairs.jsonl
python recipes/dpo.py my_copy.py --mode check --data pairs.jsonl
python train_qwen2vl.py --mode export --init runs/qwen2vl-dpo --out merged
"""

import sys
from pathlib import Path

# Import common first, because it says what to install if a dependency is missing.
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
from vltune.api import NonNegativeFloat, BadRow, Batch, PositiveInt, Pack, Row, Sample
from vltune.data import boxes

# ------------------------------------------------------------------------------------------ options


@dataclass
class Options:
    """These are added to the script's options. --batch-size counts pairs."""

    # DPO's beta: the higher it is, the closer the model stays to the reference
    beta: NonNegativeFloat = 0.1
    epochs: PositiveInt = 1  # passes over the data
    lr: NonNegativeFloat = 1e-6  # the peak learning rate

    objective = "dpo"
    reads = ("pairs",)
    own_scores = ("margin", "accuracy")  # extra metrics that --best accepts


# -------------------------------------------------------------------------------------------- pairs


def halves(prompter: Any, sample: Sample) -> list[Row]:
    """Tokenize a pair as two rows, the chosen one first. If either is bad, the pair is skipped."""
    assert sample.rejected is not None
    if boxes.count_placeholders(sample.rejected) != (0, 0):
        raise BadRow("`objects` fills only the chosen answer; put the rejected boxes in the text")
    rejected_turn = sample.turns[-1]._replace(content=sample.rejected)
    rejected = replace(sample, turns=(*sample.turns[:-1], rejected_turn))

    # There is no augmentation, because the reference model has to see the same pixels.
    rows = [prompter.row(sample), prompter.row(rejected)]
    return [row.last_answer_only().checked(prompter.opts.max_length) for row in rows]


def chosen_row(prompter: Any, sample: Sample) -> Row:
    return halves(prompter, sample)[0]


def prepare(
    prompter: Any, samples: list[Sample], training: bool, scored: Collection[int] | None = None
) -> Batch:
    """Pack whole pairs together, so that both answers share the image and the question."""
    rejected: dict[int, Row] = {}

    def chosen(sample: Sample) -> Row:
        chosen_half, rejected[sample.index] = halves(prompter, sample)
        if scored is not None and sample.index not in scored:
            raise BadRow("it could not be read when the reference model scored the data")
        return chosen_half

    batch = prompter.batch(samples, training, chosen)
    rows = [half for row in batch.rows for half in (row, rejected[row.sample.index])]
    batch_size = prompter.opts.batch_size if training else prompter.opts.eval_batch_size
    return batch._replace(packs=prompter.packed(rows, 2 * batch_size, together=2))


# --------------------------------------------------------------------------------------------- loss

Reference = dict[int, float]  # each pair's log odds under the reference model, by sample index


def log_odds(pack: Pack, token_losses: Tensor) -> Tensor:
    """log p(chosen) - log p(rejected) for each pair in a pack."""
    answers = token_losses.split(pack.counts)
    log_p = -torch.stack([answer.sum() for answer in answers])  # (2 x pairs,)
    return log_p[0::2] - log_p[1::2]


def margins_of(pack: Pack, token_losses: Tensor, reference: Reference, beta: float) -> Tensor:
    """Each pair's reward margin: beta x (the model's log odds - the reference model's)."""
    reference_odds = torch.tensor([reference[sample.index] for sample in pack.samples[0::2]])
    reference_odds = api.upload(reference_odds, token_losses.device)
    return beta * (log_odds(pack, token_losses) - reference_odds)


def pair_losses(margins: Tensor) -> Tensor:
    return -F.logsigmoid(margins)


def score_reference(script: Any, model: Any, batches: Iterable[Batch]) -> Reference:
    """Precompute each pair's reference log odds, so that training needs no second model."""
    opts = model.opts
    local: Reference = {}
    for batch in batches:
        for pack in batch.packs:
            with api.inference(opts):
                losses = script.token_losses(model, pack.to(opts.device))
            indices = [sample.index for sample in pack.samples[0::2]]
            local.update(zip(indices, log_odds(pack, losses).tolist(), strict=True))
    return {i: odds for of_rank in ranks.all_gather_object(local) for i, odds in of_rank.items()}


# --------------------------------------------------------------------------------------- evaluation


def validation_reference(
    script: Any, model: Any, prompter: Any, data: api.Data
) -> dict[object, float]:
    """Score each validation pair under the reference model, with real and shuffled images."""
    reference: dict[object, float] = {}
    for samples in (data.val.samples, data.control.samples):
        batches = prompter.eval_batches(samples, partial(prepare, prompter))
        scored = score_reference(script, model, batches)
        reference |= {(s.index, s.media): scored[s.index] for s in samples if s.index in scored}
    return reference


def evaluate(
    script: Any, known: dict[object, float], model: Any, prompter: Any, samples: list[Sample]
) -> api.Evaluation:
    """Compute DPO's loss, margin and accuracy. Score generated answers against the chosen ones."""
    keys = {sample.index: (sample.index, sample.media) for sample in samples}
    reference = {index: known[key] for index, key in keys.items() if key in known}
    scores = {}

    def pair_token_losses(model: Any, pack: Pack) -> Tensor:
        losses = script.token_losses(model, pack)
        margins = margins_of(pack, losses, reference, model.opts.beta)
        rows = zip(pack.samples[0::2], margins.tolist(), pair_losses(margins).tolist(), strict=True)
        for sample, margin, loss in rows:
            scores[sample.index] = {"loss": loss, "margin": margin, "accuracy": float(margin > 0)}
        return losses

    pairs = partial(prepare, prompter, scored=reference)
    evaluation = api.evaluate(
        model, prompter, samples, script.token_losses, pairs, pair_token_losses
    )
    evaluation.add_row_scores(scores)
    return evaluation


# ----------------------------------------------------------------------------------------- training


def train(script: Any, opts: Any) -> None:
    prompter = script.Prompter(opts)
    data = api.read_data(opts, prompter, partial(chosen_row, prompter))  # also splits it
    api.plan_memory(opts, script.Model, prompter, script.model_sizes)
    model = script.load_model(opts)

    # Mixed precision: trained weights stay in fp32, and the scaler keeps fp16 from underflowing.
    device, dtype = torch.device(opts.device), common.DTYPES[opts.dtype]
    scaler = common.grad_scaler(opts)

    learning_rates = {"vision": opts.vision_lr, "projector": opts.projector_lr}
    groups = common.parameter_groups(model, model.part_of, opts.lr, **learning_rates)
    parameters = [parameter for group in groups for parameter in group["params"]]
    adamw = partial(torch.optim.AdamW, betas=(0.9, 0.999))
    optimizer = adamw(groups, weight_decay=opts.weight_decay, fused=device.type != "mps")
    gradients = common.flat_gradients(parameters)

    # The reference is the initial model, so it is scored before --resume restores any weights.
    api.open_cache(model, prompter)
    odds = validation_reference(script, model, prompter, data)
    run = api.Run(opts, data, model, prompter, optimizer, scaler, partial(evaluate, script, odds))
    run.cache_features(reads_twice=True)

    def training_reference() -> dict[str, Reference]:
        ranks.print0("scoring the training pairs under the reference model")
        batches = run.first_epoch(partial(prepare, prompter))
        return {"log_odds": score_reference(script, model, batches)}

    reference = run.computed_once("reference", training_reference)["log_odds"]
    run.evaluate()  # the baseline

    for step, batch in run.batches(partial(prepare, prompter, scored=reference)):
        recipe_loader.without_dropout(model)
        common.seed(opts.seed, step, ranks.rank())

        # Set this step's learning rate.
        lr_scale = common.cosine_schedule(step, run.steps, opts.warmup)
        for group in optimizer.param_groups:
            group["lr"] = group["base_lr"] * lr_scale

        # The loss is a mean over the pairs of the whole step, on all ranks,
        # so the gradient is the same however they are split into ranks and packs.
        (count,) = ranks.all_reduce_ints(len(batch.rows))

        # Accumulate gradients, one pack at a time. Nothing here synchronizes with the GPU.
        means = scaler.scale(torch.zeros(3, device=device))  # init the scaler, even with no rows
        for pack in batch.packs:
            # The cast cache is off, as it could keep a weight that was cast under no_grad.
            with torch.autocast(device.type, dtype, dtype != torch.float32, cache_enabled=False):
                losses = script.token_losses(model, pack.to(device))
            margins = margins_of(pack, losses, reference, opts.beta)  # (pairs,)
            loss = pair_losses(margins).sum() / count
            scaler.scale(loss).backward()
            sums = torch.stack([loss * count, margins.sum(), (margins > 0).sum()])
            means += sums.detach() / count
            del losses, margins, loss, sums  # or their autograd graph would outlive the next pass

        # All-reduce in place of DDP, and clip. Reading the result is the step's only GPU sync.
        ranks.all_reduce(gradients)
        ranks.all_reduce(means)
        scaler.unscale_(optimizer)
        norm = common.clip(gradients, parameters, opts.grad_clip)
        step_loss, margin, accuracy, grad_norm = torch.stack([*means, norm]).tolist()

        # Skip the update if the loss or gradient is not finite. Several such steps end the run.
        if count and math.isfinite(step_loss + grad_norm):
            optimizer.step()
        scaler.update()
        optimizer.zero_grad(set_to_none=False)  # the gradients stay views of the flat buffer

        scores = {"loss": step_loss, "margin": margin, "accuracy": accuracy}
        run.log(step, **scores, lr=opts.lr * lr_scale, grad_norm=grad_norm)

        if run.is_due(opts.save_every):
            run.save()
        if run.is_due(opts.eval_every):
            run.evaluate()
        if run.is_due(run.val_loss_every):  # a short run gets a validation curve too
            run.evaluate(loss_only=True)
        if run.should_stop():  # after Ctrl-C or SIGTERM, or when --patience runs out
            break

    run.save()
    run.report()  # the final scores, the control with shuffled images, and the verdict


# --------------------------------------------------------------------------------------------- main


def main(argv: Sequence[object] | None = None) -> Path:
    script, opts = recipe_loader.read_command(Options, argv, __doc__)
    if opts.beta == 0:
        api.fail("with --beta 0 the model learns nothing; the usual value is 0.1")
    with api.command(opts):
        if opts.mode == "train":
            train(script, opts)
        else:
            prompter = script.Prompter(opts)
            script.run_check(prompter, partial(chosen_row, prompter))
    return Path(opts.out)


if __name__ == "__main__":
    main()
