"""What a run says before its first step: what it is going to do, and if that will take hours."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from vltune.data.samples import Sample, group_by_image
from vltune.model.memory import Sizes
from vltune.model.prompting import Prompter
from vltune.model.tuning import TrainableState
from vltune.options import DTYPES, Options, flag
from vltune.progress import in_words
from vltune.ranks import print0, world_size
from vltune.tree import packing

LONG = 90 * 60  # seconds
FEW_ROWS = 32  # no device takes that long over these
FEW_TOKENS = 100  # an image with no more is about as small as its model takes it

# How much of its rate for large matrix products a device reaches in a run. Only a CPU's is known.
# Products in fp32 are so slow that they take most of the time.
EFFICIENCY = {("cpu", "fp32"): 0.8, ("cpu", "bf16"): 0.4}
OTHER_EFFICIENCY = 0.2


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
    names |= {"vision": "the tower", "vision adapter": "LoRA in the tower"}
    parts = " and ".join(names.get(part, f"the {part} weights") for part in trained)

    device = opts.device if world_size() == 1 else f"{world_size()} x {opts.device.split(':')[0]}"
    return (
        f"training {parts} ({trained.total():,} weights) on {device} in {opts.dtype}: "
        f"rate {opts.lr:g}, {epochs:.3g} epoch{'' if epochs == 1 else 's'}, "
        f"{steps:,} steps of {rows_per_step} rows, {image_size(opts)}"
    )


def product_rate(opts: Options) -> float:
    """The device's FLOP a second in a large matrix product."""
    side = 1024 if opts.device == "cpu" else 4096
    matrix = torch.ones(side, side, dtype=DTYPES[opts.dtype], device=opts.device)
    seconds = []
    for _ in range(3):  # the first also chooses a kernel
        began = time.perf_counter()
        torch.nn.functional.linear(matrix, matrix)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return 2 * side**3 / min(seconds)


@dataclass
class Typical:
    """The means of a few rows."""

    text_tokens: float = 0
    image_tokens: float = 0
    uncached_tokens: float = 0  # those of the image tokens that the tower has yet to compute
    largest_image: int = 0  # in tokens

    @classmethod
    def of(cls, samples: Sequence[Sample], prompter: Prompter) -> "Typical":
        typical = cls()
        rows, _ = packing.encode_rows(samples[:: math.ceil(len(samples) / 8)], prompter.row)
        for row in rows:
            typical.text_tokens += sum(token != packing.SLOT for token in row.ids) / len(rows)
            for picture in row.pictures:
                typical.largest_image = max(typical.largest_image, picture.tokens)
                typical.image_tokens += picture.tokens / len(rows)
                if picture.features is None:
                    typical.uncached_tokens += picture.tokens / len(rows)
        return typical


class Forecast:
    """Says once that a run is long: from a count of its products, or else from its first steps."""

    def __init__(self, opts: Options, steps: int) -> None:
        """`steps` are those that are left."""
        self.opts = opts
        self.steps = steps
        self.typical = Typical()
        self.has_spoken = False

    def count(
        self,
        prompter: Prompter,
        sizes_of: Callable[[], Sizes],
        train: Sequence[Sample],
        rows: int,
        val: Sequence[Sample],
        evaluations: int,
    ) -> None:
        """For a run over so many rows of `train`, which evaluates on `val` so many times."""
        opts = self.opts
        if rows <= FEW_ROWS:
            return
        sizes = sizes_of()
        self.typical = typical = Typical.of(train, prompter)

        # Rows about one image share its tokens, and a frozen tower sees it only once.
        rows_per_image = len(train) / len(group_by_image(train))
        together = min(rows_per_image, opts.group_size) if opts.share_prefix else 1
        all_rows = rows + evaluations * len(val)
        in_decoder = all_rows * (typical.text_tokens + typical.image_tokens / together)
        in_tower = all_rows / together * typical.image_tokens
        if prompter.cache.folder:
            images = min(rows, len(train)) / rows_per_image + len(group_by_image(val))
            in_tower = images * typical.uncached_tokens

        # A weight costs a token 2 FLOP forward, 2 backward, and 2 more if it trains.
        flop = in_decoder * sizes.decoder.weights * (6 if opts.tune == "full" else 4)
        flop += in_tower * sizes.patches * sizes.tower.weights * (2 if opts.frozen_tower else 6)
        efficiency = EFFICIENCY.get((opts.device, opts.dtype), OTHER_EFFICIENCY)
        self.warn(flop / (efficiency * product_rate(opts) * world_size()), self.steps)

    def warn(self, seconds: float, steps: int) -> None:
        """So many steps are going to take so long."""
        opts = self.opts
        if seconds < LONG or self.has_spoken:
            return
        self.has_spoken = True

        cures = []
        if opts.image_flags and self.typical.largest_image > FEW_TOKENS:
            name = opts.image_flags[0]
            cures.append(f"a lower {flag(name)} than {getattr(opts, name)}")
        if not opts.frozen_tower:
            cures.append("--no-train-vision" if opts.train_vision else "--no-lora-vision")
        if not opts.max_steps and (opts.epochs or 1) > 1:
            cures.append("--epochs 1")
        cures.append(f"--max-steps {max(1, round(steps * 3600 / seconds))} for about an hour")
        print0(
            f"This run will take about {in_words(seconds)} on {opts.device}. "
            f"To shorten it, give {', or '.join(cures)}."
        )
