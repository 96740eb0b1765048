"""The collator that all scripts share: it turns samples into batches, given a script's `row`."""

import copy
import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

from vltune.data import loader
from vltune.data.boxes import SPEAKS_OF_BOXES, Detections, Scale
from vltune.data.samples import Sample
from vltune.errors import BadRow
from vltune.model.feature_cache import CacheReader
from vltune.options import Options
from vltune.tree import packing
from vltune.tree.packing import Batch, Row

A_LIST_OF_NUMBERS = re.compile(r"\d\s*+[,\]]")


def coordinates() -> Any:
    """The parser of boxes in text, which is imported only for data that has some."""
    import vltune.data.coordinates

    return vltune.data.coordinates


class Prompter:
    """A subclass adds `row`, `encode` and `decode`. It runs in DataLoader workers."""

    stops: list[int]  # the tokens that end an answer
    box_scale: Scale | None = None  # the range of the model's box coordinates, if it has boxes
    reach: float = math.inf  # the maximum tokens in a row, including its generated answer

    def __init__(self, opts: Options) -> None:
        self.opts: Any = opts
        self.cache = CacheReader()

    def but(self, **changes: Any) -> Self:
        """A copy with different decoding options."""
        other = copy.copy(self)
        other.opts = self.opts.but(**changes)
        return other

    def encode(self, text: str) -> list[int]:
        raise NotImplementedError

    def decode(self, ids: list[int]) -> str:
        raise NotImplementedError

    def row(self, sample: Sample, training: bool = False) -> Row:
        raise NotImplementedError

    def as_written(self, sample: Sample) -> Sample:
        """The sample with boxes in the model's syntax, and reasoning separated from its answers."""
        return sample

    def to_score(self, sample: Sample) -> Sample:
        """The sample with any boxes written in its answer parsed as the ground truth."""
        if not (self.box_scale and SPEAKS_OF_BOXES.search(sample.turns[-1].content)):
            return sample
        return coordinates().with_typed_boxes(sample, self.box_scale)

    def boxes_in(self, answer: str, sample: Sample) -> Detections:
        """The boxes and points of a generated answer, in the pixels of the sample's image."""
        is_expected = self.opts.answers_locate
        if not (
            self.box_scale and (sample.objects or is_expected or SPEAKS_OF_BOXES.search(answer))
        ):
            return Detections()
        return coordinates().find(answer, sample, self.box_scale, is_expected)

    def require_box_scale(self, samples: list[Sample]) -> None:
        """Exit if coordinates that are typed into the rows' text do not fit the model's range."""
        if not (self.box_scale and self.opts.check_coordinates):
            return
        texts = (text for row in samples for text in (*(t.content for t in row.turns), *row.calls))
        if any(map(A_LIST_OF_NUMBERS.search, texts)):
            coordinates().require_scale(samples, self.box_scale)

    def as_scored(self, samples: list[Sample]) -> list[Sample]:
        """The samples with their references as evaluation sees them. Invalid ones are dropped."""
        written = []
        for sample in samples:
            with suppress(BadRow):
                written.append(self.as_written(self.to_score(sample)))
        return written

    def training_rows(self, samples: list[Sample]) -> list[Sample]:
        """The samples to train on. A script overrides this if one sample is not one row."""
        return samples

    def save(self, folder: Path) -> None:
        """Write the files from which transformers' AutoProcessor makes the same prompts."""

    def vllm_flags(self) -> list[str]:
        """The flags of `vllm serve` for any settings that it does not read from those files."""
        return []

    def text_parts(self, question: str) -> list[str]:
        """The texts before, between and after a question's images, as a client should send them."""
        first, *rest = question.split("<image>")
        return [first, *(text.removeprefix("\n") for text in rest)]

    def packed(
        self, rows: list[Row], size: int, to_generate: bool = False, together: int = 1
    ) -> list[Any]:
        """Pack up to `size` rows for each forward pass, never splitting a group of `together`.

        Generation saves no activations, so its packs hold twice as many tokens.
        """
        return packing.pack_rows(rows, self.opts, size, 2 if to_generate else 1, together)

    def eval_batches(
        self,
        samples: list[Sample],
        prepare: Any = None,
        shuffle: bool = False,
        has_bar: bool = True,
    ) -> Iterator[Batch]:
        """Yield this rank's share of the samples, collated by `prepare` or else by `batch`."""
        return loader.eval_batches(samples, prepare or self.batch, self.opts, shuffle, has_bar)

    def batch(
        self, samples: list[Sample], training: bool, make_row: Callable[[Sample], Row] | None = None
    ) -> Batch:
        """Collate samples into packs for the loss, and outside training also into prompts."""
        opts = self.opts
        make_row = make_row or partial(self.row, training=training)
        if training:
            rows, skipped = packing.encode_rows(samples, make_row)
            return Batch(self.packed(rows, opts.batch_size), [], rows, skipped, {})

        choices: dict[object, list[Row]] = {}  # for each question, a row with each label

        def encode(sample: Sample) -> Row:
            row = make_row(sample)
            if opts.labels and row.sample.question not in choices:
                labelled = [self.row(sample.answered(label)) for label in opts.labels]
                choices[row.sample.question] = [choice.last_answer_only() for choice in labelled]
            return row

        rows, skipped = packing.encode_rows(samples, encode)
        packs = self.packed(rows, opts.eval_batch_size) if opts.mode in ("train", "eval") else []
        to_answer, asked_as = self.distinct(rows)
        if opts.labels:
            branches = [choice for row in to_answer for choice in choices[row.sample.question]]
            prompts = self.packed(branches, opts.eval_batch_size * len(opts.labels))
        else:
            prompts = self.packed([row.prompt() for row in to_answer], opts.eval_batch_size, True)
        return Batch(packs, prompts, rows, skipped, asked_as)

    def distinct(self, rows: list[Row]) -> tuple[list[Row], dict[int, int]]:
        """Deduplicate prompts, as for an image's five captions. Also return `Batch.asked_as`."""
        opts = self.opts
        is_sampled = opts.temperature >= 1e-6 and not opts.labels
        first: dict[object, Row] = {}
        asked_as = {}
        for row in rows if opts.max_new_tokens else []:
            key = row.sample.index if is_sampled else row.sample.question
            asked_as[row.sample.index] = first.setdefault(key, row).sample.index
        return list(first.values()), asked_as
