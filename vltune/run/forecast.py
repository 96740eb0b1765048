"""The summary that a run prints at its start, and an estimate of its duration from timings."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from vltune.data.samples import Sample, group_by_image
from vltune.model.tuning import TrainableState
from vltune.options import Options, flag
from vltune.progress import clock, in_words
from vltune.ranks import all_gather_object, print0, world_size

WORTH_SAYING = 10 * 60  # seconds
LONG = 90 * 60
LONG_ENOUGH_TO_TIME = 5


def image_size(opts: Options) -> str:
    flags = [f"{flag(name)} {getattr(opts, name)}" for name in opts.image_flags]
    return f"images at {' '.join(flags) or 'the default size'}"


def describe(
    opts: Options, trainable: TrainableState, steps: int, rows_per_step: int, epochs: float
) -> str:
    """Describe the run in one line."""
    trained = Counter[str]()
    for name, weight in trainable.weights.items():
        if weight.requires_grad:
            trained[trainable.part_of(name)] += getattr(weight, "whole", weight).numel()
    names = {"adapter": f"LoRA of rank {opts.lora_rank}", "language": "the language model"}
    names |= {"vision": "the vision encoder", "vision adapter": "LoRA in the vision encoder"}
    parts = " and ".join(names.get(part, f"the {part} weights") for part in trained)

    device = opts.device if world_size() == 1 else f"{world_size()} x {opts.device.split(':')[0]}"
    return (
        f"training {parts} ({trained.total():,} parameters) on {device} in {opts.dtype}: "
        f"learning rate {opts.lr:g}, {epochs:.3g} epoch{'' if epochs == 1 else 's'}, "
        f"{steps:,} steps of {rows_per_step} rows, {image_size(opts)}"
    )


class RowTime(NamedTuple):
    """The seconds that a forward pass takes per row."""

    vision: float = 0.0  # in a frozen vision encoder, for an image that is not cached
    rest: float = 0.0


def time_rows(
    samples: Sequence[Sample], opts: Options, cache: Any, forward: Callable[[list[Sample]], object]
) -> RowTime:
    """Time one image's rows. If that is too quick to measure, use it as warmup and time a batch."""
    groups = [group[: opts.group_size] for group in group_by_image(samples)]
    batch = [samples[i] for group in groups[1:] for i in group][: opts.batch_size]

    row_time = RowTime()
    for rows in filter(None, ([samples[i] for i in groups[0]], batch)):
        began, encoded_before = clock(), cache.encoding_seconds
        forward(rows)
        vision = cache.encoding_seconds - encoded_before
        seconds, vision = max(all_gather_object((clock() - began, vision)))
        row_time = RowTime(vision / len(rows), (seconds - vision) / len(rows))
        if seconds > LONG_ENOUGH_TO_TIME:
            break
    return row_time


def training_seconds(opts: Options, row: RowTime, rows: int, uncached: float) -> float:
    """Estimate the time to train on `rows` rows, of which a fraction `uncached` must be encoded."""
    # Activation gradients cost one more forward pass, and full weight gradients cost another.
    passes = 3 if opts.tune == "full" or opts.train_vision else 2
    return rows * (passes * row.rest + uncached * row.vision) / world_size()


class Forecast:
    """Prints how long a run will take and, if that is hours, how to shorten it."""

    def __init__(self, opts: Options) -> None:
        self.opts = opts
        self.threshold: float = WORTH_SAYING

    def update(self, seconds: float, steps: int) -> None:
        """Print the estimate if it is long. `seconds` covers the remaining `steps` and all else."""
        opts = self.opts
        if seconds < self.threshold:
            return
        sentence = f"This run will take about {in_words(seconds)} on {opts.device}."
        self.threshold = max(LONG, 2 * seconds) if seconds >= LONG else LONG
        if seconds < LONG:
            print0(sentence)
            return

        suggestions = []
        if opts.image_flags:
            name = opts.image_flags[0]
            suggestions.append(f"smaller images than {flag(name)} {getattr(opts, name)}")
        if not opts.frozen_tower:
            suggestions.append("--no-train-vision" if opts.train_vision else "--no-lora-vision")
        if not opts.max_steps and (opts.epochs or 1) > 1:
            suggestions.append("--epochs 1")
        suggestions.append(f"--max-steps {max(1, round(steps * 3600 / seconds))} for about an hour")
        print0(f"{sentence} To shorten it, try {', or '.join(suggestions)}.")
