"""What all scripts' prompters share: from samples to batches, given a way to make a row."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

from vltune.data import coordinates, loader
from vltune.data.boxes import Scale
from vltune.data.samples import Sample
from vltune.errors import BadRow
from vltune.model.feature_cache import CacheReader
from vltune.options import Options
from vltune.tree import packing
from vltune.tree.packing import Batch, Row


class Prompter:
    """A script adds `row`, `encode` and `decode`. It runs in the loading processes."""

    stops: list[int]  # the tokens that end an answer
    box_scale: Scale | None = None  # what the model counts boxes in, if it knows them
    reach: float = math.inf  # the most tokens in a row, with its generated answer

    def __init__(self, opts: Options) -> None:
        self.opts: Any = opts
        self.cache = CacheReader()

    def but(self, **changes: Any) -> Self:
        """A copy that decodes with some other options."""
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
        """A sample with its boxes in the model's words, and its thoughts apart from its answers."""
        return sample

    def to_score(self, sample: Sample) -> Sample:
        """A sample whose typed boxes count as its right ones."""
        return coordinates.with_typed_boxes(sample, self.box_scale) if self.box_scale else sample

    def as_scored(self, samples: list[Sample]) -> list[Sample]:
        """With their references as an evaluation will have them. A bad one is left out."""
        written = []
        for sample in samples:
            with suppress(BadRow):
                written.append(self.as_written(self.to_score(sample)))
        return written

    def training_rows(self, samples: list[Sample]) -> list[Sample]:
        """What the samples of --data train as."""
        return samples

    def save(self, folder: Path) -> None:
        """Write the files from which transformers' AutoProcessor makes the same prompts."""

    def packed(
        self, rows: list[Row], size: int, to_generate: bool = False, together: int = 1
    ) -> list[Any]:
        """Forward passes of up to `size` rows, in which each `together` stay in one.

        Prompts keep no gradients, so twice as many of their tokens fit.
        """
        return packing.pack_rows(rows, self.opts, size, 2 if to_generate else 1, together)

    def eval_batches(
        self,
        samples: list[Sample],
        prepare: Any = None,
        shuffle: bool = False,
        has_bar: bool = True,
    ) -> Iterator[Batch]:
        """This rank's part of some samples, each batch by `prepare` or else by `batch`."""
        return loader.eval_batches(samples, prepare or self.batch, self.opts, shuffle, has_bar)

    def batch(
        self, samples: list[Sample], training: bool, make_row: Callable[[Sample], Row] | None = None
    ) -> Batch:
        """Samples as packs, and outside training what has to be answered about them."""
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
                choices[row.sample.question] = [own.last_answer_only() for own in labelled]
            return row

        rows, skipped = packing.encode_rows(samples, encode)
        packs = self.packed(rows, opts.eval_batch_size) if opts.mode in ("train", "eval") else []
        asking, asked_as = self.distinct(rows)
        if opts.labels:
            branches = [own for row in asking for own in choices[row.sample.question]]
            prompts = self.packed(branches, opts.eval_batch_size * len(opts.labels))
        else:
            prompts = self.packed([row.prompt() for row in asking], opts.eval_batch_size, True)
        return Batch(packs, prompts, rows, skipped, asked_as)

    def distinct(self, rows: list[Row]) -> tuple[list[Row], dict[int, int]]:
        """The rows to answer, and `Batch.asked_as`. Five captions of an image are one question."""
        opts = self.opts
        is_sampled = opts.temperature >= 1e-6 and not opts.labels
        first: dict[object, Row] = {}
        asked_as = {}
        for row in rows if opts.max_new_tokens else []:
            key = row.sample.index if is_sampled else row.sample.question
            asked_as[row.sample.index] = first.setdefault(key, row).sample.index
        return list(first.values()), asked_as
