"""Paired comparisons of two sets of answers in one metric. Every claim about a run is one."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from vltune import files
from vltune.data import splits
from vltune.data.samples import MARKER, Sample
from vltune.scores import intervals, scoring
from vltune.scores.scoring import Record

Comparison = dict[str, Any]  # its keys are metric, rows, difference, interval and result
Pair = tuple[Record, Record]

COMMON = 0.1  # an answer that fewer training rows have is no majority answer


def paired(ours: Sequence[Record], theirs: Sequence[Record], key: Callable[..., Any]) -> list[Pair]:
    """The rows that both have. Rows with equal keys are paired in their order."""

    def numbered(records: Sequence[Record]) -> dict[object, Record]:
        counts = Counter[str]()
        found: dict[object, Record] = {}
        for record in records:
            name = repr(key(record))
            found[name, counts[name]] = record
            counts[name] += 1
        return found

    others = numbered(theirs)
    return [(record, others[name]) for name, record in numbered(ours).items() if name in others]


def paired_by_place(ours: Sequence[Record], theirs: Sequence[Record]) -> list[Pair]:
    """For two evaluations within a run, where the data may have moved and images be shuffled."""
    names = [name for name in ("row", "group") if all(name in r for r in (*ours, *theirs))]
    return paired(ours, theirs, lambda record: [record[name] for name in names])


def paired_by_content(ours: Sequence[Record], theirs: Sequence[Record]) -> list[Pair]:
    """For two runs, in which a row may have another file or number, and an image another path."""
    paths = (path for record in (*ours, *theirs) for path in scoring.media_of(record))
    contents = files.of_each_file(splits.identity, paths)

    def key(record: Record) -> object:
        media = [contents[path] for path in scoring.media_of(record)]
        question = MARKER.sub(" ", scoring.composed(str(record.get("prompt", "")))).split()
        right = record.get("reference_boxes") or record.get("reference_points")
        return media, record.get("start"), question, right or scoring.references_of(record)

    return paired(ours, theirs, key)


def compare(metric: str, pairs: Sequence[Pair]) -> Comparison | None:
    """The first of each pair against the second. None if either side lacks the metric."""
    if not pairs:
        return None
    ours, theirs = ([pair[side] for pair in pairs] for side in (0, 1))
    scorers = [scoring.of_records(side, [metric]).get(metric) for side in (ours, theirs)]
    if scorers[0] is None or scorers[1] is None:
        return None
    after, before = (scoring.value_of(scorer, len(pairs)) for scorer in scorers if scorer)
    if not math.isfinite(after - before):
        return None

    groups = intervals.Groups(scoring.groups_of(ours))
    interval = intervals.of_a_difference(metric, scorers[0], scorers[1], groups)
    result = "inconclusive"
    if interval and not interval[0] <= 0 <= interval[1]:
        result = "better" if (interval[0] > 0) != scoring.lower_is_better(metric) else "worse"
    found = {"metric": metric, "rows": len(pairs), "difference": after - before}
    return found | {"interval": interval, "result": result}


def majority_answer(train: Sequence[Sample]) -> str | None:
    """The commonest answer of the training rows, if it is common."""
    spellings = Counter(sample.turns[-1].content for sample in train if not sample.objects)
    counts = Counter[str]()
    for answer, count in spellings.items():
        counts[scoring.plain(answer)] += count
    for answer, _ in spellings.most_common():
        if counts[scoring.plain(answer)] == max(counts.values()):
            return answer if answer and max(counts.values()) >= COMMON * len(train) else None
    return None


def always(answer: str, record: Record) -> Record:
    """The record of a model that gives this answer to everything. It has no loss and no boxes."""
    dropped = ("loss", "scores", "boxes", "points", "probabilities")
    found = {key: value for key, value in record.items() if key not in dropped}
    if "probabilities" in record:
        labels = record["probabilities"]
        found["probabilities"] = {
            a: float(scoring.plain(a) == scoring.plain(answer)) for a in labels
        }
    return found | {"prediction": answer}


def changes(metric: str, pairs: Sequence[Pair]) -> tuple[list[Pair], list[Pair]]:
    """The pairs whose first answer is right where the second is wrong, and the other way round."""
    fixed: list[Pair] = []
    broken: list[Pair] = []
    for pair in pairs:
        ours, theirs = (scoring.verdict(record, [metric]) for record in pair)
        if ours and theirs and ours[2] != theirs[2]:
            (fixed if ours[2] else broken).append(pair)
    return fixed, broken


def in_words(comparison: Comparison) -> str:
    difference = intervals.in_digits(comparison["difference"], comparison["interval"], sign="+")
    return f"{difference}: {comparison['result']}"
