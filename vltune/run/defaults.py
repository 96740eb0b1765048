"""Defaults that depend on the data. They are recorded with the run."""

import heapq
import math
import re
import string
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from vltune.data import documents
from vltune.data.samples import Sample, shared_question, shared_system
from vltune.errors import BadRow
from vltune.model.prompting import Prompter
from vltune.options import Options
from vltune.ranks import world_size
from vltune.run.validation import Data, classes_of
from vltune.tree import compiling, packing

ENOUGH_ROWS = 10_000  # from this size on, the default is a single epoch
MOST_EPOCHS = 10
BATCH_SIZES = (16, 8, 4)
ENOUGH_STEPS = 100  # per epoch; the batch size is lowered to reach this
LETTERS = string.ascii_letters.encode()
LONG_ENOUGH = {"train": 150, "predict": 4000}  # steps or rows that amortize compilation


def epochs_for(rows: int) -> int:
    """Return 10 epochs for 100 rows, 5 for 500 and 2 for 5,000; see docs/results.md."""
    return min(math.ceil(math.sqrt(ENOUGH_ROWS / rows)), MOST_EPOCHS)


def has_documents(rows: Sequence[Sample]) -> bool:
    """Whether most answers are JSON objects with several keys, as the fields of a document are."""
    answers = [sample.turns[-1].content for sample in rows[:: len(rows) // 1000 + 1]]
    values = [documents.parsed(text) for text in answers if "{" in text]
    return 2 * sum(isinstance(value, dict) and len(value) > 1 for value in values) > len(answers)


def batch_size_for(rows: int, opts: Options) -> int:
    """Return the default batch size. A small dataset learns more from many small steps."""
    if opts.max_steps or opts.objective != "supervised":
        return BATCH_SIZES[0]
    limit = rows / (ENOUGH_STEPS * opts.grad_accum * world_size())
    return next((size for size in BATCH_SIZES if size <= limit), BATCH_SIZES[-1])


def is_usable(sample: Sample, prompter: Prompter) -> bool:
    return bool(packing.encode_rows([sample], prompter.row)[0])


def without_unusable_outliers(train: list[Sample], prompter: Prompter) -> list[Sample]:
    """Drop the few rows whose prompt differs from the majority's, if all of them are unusable."""
    prompts = Counter(sample.turns[:-1] for sample in train)
    usual, count = prompts.most_common(1)[0]
    if not 0 < len(train) - count <= min(count, 50):
        return train
    if any(is_usable(sample, prompter) for sample in train if sample.turns[:-1] != usual):
        return train
    return [sample for sample in train if sample.turns[:-1] == usual]


def room_for_answers(samples: Sequence[Sample], prompter: Prompter) -> int:
    """Return the token count of the longest final answer, with its reasoning, plus 25%."""

    def text_of(sample: Sample) -> str:
        return sample.turns[-1].content + "".join(sample.thoughts[-1:] + sample.calls[-1:])

    def in_bytes(sample: Sample) -> int:
        boxes = sample.objects.boxes if sample.objects else ()
        return len(text_of(sample).encode()) + 60 * len(boxes)

    def in_other_signs(sample: Sample) -> int:
        """Count the bytes that are not ASCII letters, which take far more tokens per byte."""
        return len(text_of(sample).encode().translate(None, LETTERS))

    # Tokenizing every answer of a large dataset would take a minute, so shortlist by bytes.
    longest = [
        *heapq.nlargest(200, samples, in_bytes),
        *heapq.nlargest(200, samples, in_other_signs),
    ]

    def tokens(sample: Sample) -> int:
        with suppress(BadRow):
            return len(prompter.encode(text_of(prompter.as_written(sample))))
        return 0

    # A row that will be skipped must not affect the default.
    longest.sort(key=tokens, reverse=True)
    room = next((tokens(sample) for sample in longest if is_usable(sample, prompter)), 0)
    return min(math.ceil(1.25 * room) + 8, prompter.opts.max_length or sys.maxsize)


def usual_layout(train: Sequence[Sample]) -> str:
    """Return the commonest arrangement of a question's images and text, with `{}` for the text."""
    layouts = Counter[str]()
    for sample in train[:: len(train) // 1000 + 1]:
        asked = (turn.content for turn in sample.turns if turn.role == "user")
        if question := next((text for text in asked if "<image>" in text), None):
            pieces = [re.sub(r"(?s)\S(.*\S)?", "{}", text) for text in question.split("<image>")]
            layouts["<image>".join(pieces)] += 1
    return max(layouts, key=layouts.__getitem__, default="")


def resolve_prompts(opts: Options, train: Sequence[Sample]) -> None:
    if (system := shared_system(train)) is not None:
        opts.system = system
    if "prompt" in opts.given:
        return
    question = shared_question(train)
    if "prompt" in opts.inherited and question == opts.question:
        opts.given |= {"prompt"}  # so that the next run inherits it too
    if "prompt_needed" not in opts.given:
        opts.prompt_needed = question is None
    if question is not None:
        as_list: Any = [question] if question else []
        opts.prompt = question if isinstance(opts.prompt, str) else as_list


def resolve_length(opts: Options, rows: Sequence[Sample], prompter: Prompter) -> None:
    """Raise --max-new-tokens to fit the data, unless given or, in eval, lowered by the run."""
    default = type(opts)().max_new_tokens
    was_chosen = "max_new_tokens" in opts.inherited and opts.max_new_tokens < default
    if "max_new_tokens" in opts.given or (was_chosen and opts.mode == "eval"):
        return
    opts.max_new_tokens = max(default, opts.max_new_tokens, room_for_answers(rows, prompter))


def resolve_training(opts: Options, data: Data, prompter: Prompter) -> None:
    def undamaged(samples: list[Sample]) -> list[Sample]:
        return [sample for sample in samples if data.damaged.isdisjoint(sample.images)] or samples

    train, val = undamaged(data.train), undamaged(data.val.samples)
    rows = [*train, *val]
    opts.resolve_data_defaults(train)  # the prompter needs these to encode any row
    resolve_prompts(opts, without_unusable_outliers(train, prompter))
    if "answers_locate" not in opts.given:
        opts.answers_locate |= any(row.objects and row.objects.in_last_answer for row in rows)
    if "question_layout" not in opts.given:
        opts.question_layout = usual_layout(train) or opts.question_layout
    if opts.epochs is None:
        opts.epochs = epochs_for(len(train))
    if opts.batch_size is None:
        opts.batch_size = batch_size_for(len(train), opts)
    if "labels" not in opts.given and opts.objective == "supervised" and opts.max_new_tokens:
        opts.classes = tuple(classes_of(train, val) if val else ())
    opts.resolve_data_defaults(train)  # again, as a script may overrule the above
    resolve_length(opts, rows, prompter)


def resolve_speed(opts: Options, amount: int) -> None:
    """Decide whether to compile. `amount` is the number of training steps or of rows to answer."""
    is_long = amount >= LONG_ENOUGH["train" if opts.mode == "train" else "predict"]
    opts.fast = bool(opts.compile) or (is_long and compiling.is_default(opts))
