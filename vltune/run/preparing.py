"""Turns --data into a run's rows, and runs every check that needs no model weights."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from vltune.data import dataset, overview
from vltune.data.samples import Sample, question
from vltune.data.skips import Skips
from vltune.model.prompting import Prompter
from vltune.options import Options
from vltune.ranks import print0, world_size
from vltune.run import defaults, runs, validation
from vltune.run.validation import Data
from vltune.scores import scoring
from vltune.tree.packing import Row

MakeRow = Callable[[Sample], Row]


def rows_per_step(opts: Options) -> int:
    return (opts.batch_size or 1) * opts.grad_accum * world_size()


def steps_for(opts: Options, rows: int) -> int:
    return opts.max_steps or (opts.epochs or 1) * math.ceil(rows / rows_per_step(opts))


def begin(
    opts: Options, train: Sequence[Sample], rows_per_step: int, val: Sequence[Sample] = ()
) -> dict[str, Any]:
    """Return what config.json stores besides the options, and check it on --resume."""
    identity = {
        "objective": opts.objective,
        "rows_per_step": rows_per_step,
        "data_digest": runs.text_digest(train),
        "media_digest": runs.media_digest(train),
        "model_digest": runs.model_digest(opts),
    }
    if val:  # otherwise the baseline and the final scores could be of different rows
        identity["val_digest"] = runs.text_digest(val)
        identity["val_media_digest"] = runs.media_digest(val)
    if opts.resume:
        from vltune.run import resuming

        resuming.require_same_run(opts, runs.record(opts, **identity))
    return identity


def read_data(opts: Options, prompter: Prompter, make_row: MakeRow | None = None) -> Data:
    """Read and split --data, and fill in the defaults that depend on it.

    A recipe passes the `make_row` that it uses in place of `prompter.row`.
    """
    data = validation.read_to_train(opts, Skips(Path(opts.out), defers=opts.mode == "check"))
    print0(overview.describe(data.train))
    if "questions" not in opts.reads and not opts.began_in_format:  # not on --resume
        overview.require_variety(data.train)

    defaults.resolve_training(opts, data, prompter)
    samples = [*data.train, *data.val.samples]
    require_usable(samples, prompter, make_row or prompter.row, data.skips)
    scoring.require_scorable(prompter.as_scored(data.val.samples), opts)

    rows = data.train if make_row else prompter.training_rows(data.train)
    defaults.resolve_speed(opts, steps_for(opts, len(rows)))
    identity = {}
    if opts.mode == "train":
        identity = begin(opts, rows, rows_per_step(opts), data.val.samples)
    return replace(data, train=rows, as_read=data.train, identity=identity)


def plan_memory(
    opts: Options,
    model_class: Any,
    prompter: Prompter,
    sizes_of: Callable[[Any, Any], Any] | None = None,
) -> None:
    """On a GPU, choose the --pack-tokens and --grad-checkpointing that fit its free memory."""
    if opts.device != "cpu":
        from vltune.model import memory

        memory.fit(opts, model_class, prompter, sizes_of)


def require_usable(
    samples: list[Sample], prompter: Prompter, make_row: MakeRow, skips: Skips
) -> None:
    """Fail on data errors that only appear once the rows are tokenized for this model."""
    opts = prompter.opts
    if not opts.began_in_format:
        prompter.require_box_scale(samples)
    if opts.mode != "check":  # which tries every row anyway
        dataset.try_every_file(samples, make_row, skips)
    for path in opts.image:
        prompter.row(question([path], opts.question))
