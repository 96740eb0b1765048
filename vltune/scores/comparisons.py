"""Paired comparisons of two sets of predictions on one metric. The verdict rests on these."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from vltune import files
from vltune.data import splits
from vltune.data.samples import MARKER, Sample
from vltune.scores import intervals, scoring
from vltune.scores.metrics import lower_is_better
from vltune.scores.scoring import Record

Comparison = dict[str, Any]  # its keys are metric, rows, difference, interval and result
Pair = tuple[Record, Record]

COMMON = 0.1  # the fraction of the training rows that a majority answer must have


def paired(ours: Sequence[Record], theirs: Sequence[Record], key: Callable[..., Any]) -> list[Pair]:
    """Pair the records that have equal keys. Repeated keys are paired in order."""

    def numbered(records: Sequence[Record]) -> dict[object, Record]:
        counts = Counter[str]()
        by_key: dict[object, Record] = {}
        for record in records:
            name = repr(key(record))
            by_key[name, counts[name]] = record
            counts[name] += 1
        return by_key

    others = numbered(theirs)
    return [(record, others[name]) for name, record in numbered(ours).items() if name in others]


def paired_by_place(ours: Sequence[Record], theirs: Sequence[Record]) -> list[Pair]:
    """Pair two evaluations of one run by row number, as paths may have moved or been shuffled."""
    names = [name for name in ("row", "group") if all(name in r for r in (*ours, *theirs))]
    return paired(ours, theirs, lambda record: [record[name] for name in names])


def paired_by_content(ours: Sequence[Record], theirs: Sequence[Record]) -> list[Pair]:
    """Pair two runs' records by content, as file names, row numbers and paths may differ."""
    paths = (path for record in (*ours, *theirs) for path in scoring.media_of(record))
    contents = files.of_each_file(splits.identity, paths)

    def key(record: Record) -> object:
        media = [contents[path] for path in scoring.media_of(record)]
        question = MARKER.sub(" ", scoring.composed(str(record.get("prompt", "")))).split()
        targets = record.get("reference_boxes") or record.get("reference_points")
        return media, record.get("start"), question, targets or scoring.references_of(record)

    return paired(ours, theirs, key)


def compare(metric: str, pairs: Sequence[Pair]) -> Comparison | None:
    """Compare the first records of the pairs with the second. None if either lacks the metric."""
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
        result = "better" if (interval[0] > 0) != lower_is_better(metric) else "worse"
    comparison = {"metric": metric, "rows": len(pairs), "difference": after - before}
    return comparison | {"interval": interval, "result": result}


def majority_answer(train: Sequence[Sample]) -> str | None:
    """Return the most frequent training answer, or None if it is too rare to be a baseline."""
    spellings = Counter(sample.turns[-1].content for sample in train if not sample.objects)
    counts = Counter[str]()
    for answer, count in spellings.items():
        counts[scoring.plain(answer)] += count
    for answer, _ in spellings.most_common():
        if counts[scoring.plain(answer)] == max(counts.values()):
            return answer if answer and max(counts.values()) >= COMMON * len(train) else None
    return None


def always(answer: str, record: Record) -> Record:
    """Return the record of a baseline that always gives `answer`, with no loss and no boxes."""
    dropped = ("loss", "scores", "boxes", "points", "probabilities")
    baseline = {key: value for key, value in record.items() if key not in dropped}
    if "probabilities" in record:
        labels = record["probabilities"]
        baseline["probabilities"] = {
            a: float(scoring.plain(a) == scoring.plain(answer)) for a in labels
        }
    return baseline | {"prediction": answer}


def changes(metric: str, pairs: Sequence[Pair]) -> tuple[list[Pair], list[Pair]]:
    """Return the pairs where only the first answer is right, and those where only the second is."""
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
