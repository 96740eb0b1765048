"""What a run says at its start: what it trains, and from measured times how long it will take."""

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
    return f"images at {' '.join(flags) or 'the size of the model'}"


def describe(
    opts: Options, trainable: TrainableState, steps: int, rows_per_step: int, epochs: float
) -> str:
    """The run in one line."""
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
    """The seconds of a forward pass for one row."""

    vision: float = 0.0  # in a frozen vision encoder, for an image that is not cached
    rest: float = 0.0


def time_rows(
    samples: Sequence[Sample], opts: Options, cache: Any, forward: Callable[[list[Sample]], object]
) -> RowTime:
    """Time one image's rows. If that is too quick to tell, it was the warm-up for a whole batch."""
    groups = [group[: opts.group_size] for group in group_by_image(samples)]
    batch = [samples[place] for group in groups[1:] for place in group][: opts.batch_size]

    found = RowTime()
    for rows in filter(None, ([samples[place] for place in groups[0]], batch)):
        began, encoded_before = clock(), cache.encoding_seconds
        forward(rows)
        vision = cache.encoding_seconds - encoded_before
        seconds, vision = max(all_gather_object((clock() - began, vision)))
        found = RowTime(vision / len(rows), (seconds - vision) / len(rows))
        if seconds > LONG_ENOUGH_TO_TIME:
            break
    return found


def training_seconds(opts: Options, row: RowTime, rows: int, uncached: float) -> float:
    """For so many rows, of which the fraction `uncached` has to go through the vision encoder."""
    # The backward pass costs one forward pass for the activations, and one for any full weights.
    passes = 3 if opts.tune == "full" or opts.train_vision else 2
    return rows * (passes * row.rest + uncached * row.vision) / world_size()


class Forecast:
    """Says how long a run will take, and for a run of hours how to shorten it."""

    def __init__(self, opts: Options) -> None:
        self.opts = opts
        self.threshold: float = WORTH_SAYING

    def update(self, seconds: float, steps: int) -> None:
        """So many steps are left, and they and all else will take so long."""
        opts = self.opts
        if seconds < self.threshold:
            return
        sentence = f"This run will take about {in_words(seconds)} on {opts.device}."
        self.threshold = max(LONG, 2 * seconds) if seconds >= LONG else LONG
        if seconds < LONG:
            print0(sentence)
            return

        cures = []
        if opts.image_flags:
            name = opts.image_flags[0]
            cures.append(f"smaller images than {flag(name)} {getattr(opts, name)}")
        if not opts.frozen_tower:
            cures.append("--no-train-vision" if opts.train_vision else "--no-lora-vision")
        if not opts.max_steps and (opts.epochs or 1) > 1:
            cures.append("--epochs 1")
        cures.append(f"--max-steps {max(1, round(steps * 3600 / seconds))} for about an hour")
        print0(f"{sentence} To shorten it, try {', or '.join(cures)}.")
