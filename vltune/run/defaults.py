"""The defaults that come from the data. They are recorded with the run, and travel with it."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from vltune.data.samples import Sample, shared_question, shared_system
from vltune.model.prompting import Prompter
from vltune.options import Options
from vltune.run.validation import Data
from vltune.scores import scoring
from vltune.tree import graphs

ENOUGH_ROWS = 10_000  # for a single epoch
MOST_EPOCHS = 5
MOST_LABELS = 20
LONG_ENOUGH = {"train": 150, "predict": 4000}  # steps or rows that repay the fast path's start


def epochs_for(rows: int) -> int:
    """5 for 500 rows and 2 for 5,000, as the trials in docs/results.md suggest."""
    return min(math.ceil(math.sqrt(ENOUGH_ROWS / rows)), MOST_EPOCHS)


def room_for_answers(samples: Sequence[Sample], prompter: Prompter) -> int:
    """Tokens for the longest last answer with its reasoning, and a quarter more."""

    def text_of(sample: Sample) -> str:
        return sample.turns[-1].content + "".join(sample.thoughts[-1:] + sample.calls[-1:])

    def rough_size(sample: Sample) -> int:
        return len(text_of(sample).encode()) + 60 * len(
            sample.objects.boxes if sample.objects else ()
        )

    longest = heapq.nlargest(200, samples, key=rough_size)
    counts = [len(prompter.encode(text_of(prompter.as_written(sample)))) for sample in longest]
    return math.ceil(1.25 * max(counts, default=0)) + 8


def classes_of(train: Sequence[Sample], val: Sequence[Sample]) -> list[str]:
    """If the answers are a few short classes that recur, each in its commonest spelling."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for sample in train:
        answer = sample.turns[-1].content
        spellings[scoring.plain(answer)][answer] += 1
        is_more = sample.objects or sample.thoughts or sample.calls or sample.answers
        if len(spellings) > MOST_LABELS or len(answer) > 60 or "</think>" in answer or is_more:
            return []

    covers_val = all(scoring.plain(sample.turns[-1].content) in spellings for sample in val)
    if not (covers_val and 2 <= len(spellings) <= len(train) / 4):
        return []
    return sorted(own.most_common(1)[0][0] for own in spellings.values())


def settle_prompts(opts: Options, train: Sequence[Sample]) -> None:
    if (system := shared_system(train)) is not None:
        opts.system = system
    if "prompt" in opts.given:
        return
    question = shared_question(train)
    if "prompt_needed" not in opts.given:
        opts.prompt_needed = question is None
    if question is not None:
        as_list: Any = [question] if question else []
        opts.prompt = question if isinstance(opts.prompt, str) else as_list


def settle_length(opts: Options, rows: Sequence[Sample], prompter: Prompter) -> None:
    """A run that was given less than the usual room keeps that, wherever it is used."""
    usual = type(opts)().max_new_tokens
    was_chosen = "max_new_tokens" in opts.inherited and opts.max_new_tokens < usual
    if "max_new_tokens" in opts.given or (was_chosen and opts.mode == "eval"):
        return
    opts.max_new_tokens = max(usual, opts.max_new_tokens, room_for_answers(rows, prompter))


def settle_training(opts: Options, data: Data, prompter: Prompter) -> None:
    rows = [*data.train, *data.val.samples]
    settle_prompts(opts, data.train)
    if "answers_locate" not in opts.given:
        opts.answers_locate |= any(own.objects and own.objects.in_last_answer for own in rows)
    if opts.epochs is None:
        opts.epochs = epochs_for(len(data.train))
    if "labels" not in opts.given and opts.objective == "supervised" and opts.max_new_tokens:
        opts.labels = classes_of(data.train, data.val.samples) if data.val.samples else []
    opts.settle_on(data.train)
    settle_length(opts, rows, prompter)


def settle_speed(opts: Options, amount: int) -> None:
    """`amount` is the steps of a run, or the rows to answer."""
    is_long = amount >= LONG_ENOUGH["train" if opts.mode == "train" else "predict"]
    opts.fast = bool(opts.compile) or (is_long and graphs.is_default(opts))
