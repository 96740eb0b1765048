"""For a confidence threshold: the share of fields or answers that pass, and their accuracy."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vltune.scores import intervals, metrics, scoring
from vltune.scores.scoring import Record

THRESHOLDS = (0.0, 0.5, 0.8, 0.9, 0.95, 0.99)
PER_ANSWER = ("vqa", "anls", "relaxed")  # metrics that may stand in for exact match


class Judged(NamedTuple):
    """A field of a JSON answer, or a whole short answer."""

    confidence: float  # 0 for a field that the answer lacks
    is_right: bool
    group: object  # its image, as the fields of one document are not independent
    is_given: bool = True


def judged(records: Sequence[Record], primary: str) -> tuple[str, list[Judged]]:
    """Return "fields" or "answers", and each of them. Long answers and boxes have none."""
    rows = scoring.one_for_each_row(records).values()
    records = [row for row in rows if "confidence" in row and scoring.references_of(row)]
    kind = scoring.primary_metric(records, []) if records else ""
    is_json = "json" in (kind, primary)
    if not (is_json or kind == "exact_match"):
        return "", []

    groups = scoring.groups_of(records)
    if is_json:
        return "fields", judged_fields(records, groups)

    items = []
    for record, group in zip(records, groups, strict=True):
        verdict = scoring.verdict(record, [primary] if primary in PER_ANSWER else [])
        items.append(Judged(record["confidence"] or 0, bool(verdict and verdict[2]), group))
    return "answers", items


def judged_fields(records: Sequence[Record], groups: Sequence[object]) -> list[Judged]:
    from vltune.scores import fields

    items = []
    for record, group in zip(records, groups, strict=True):
        for field in fields.of_record(record, scoring.references_of(record)):
            is_given = field.value is not fields.ABSENT
            if is_given and field.confidence is None:  # an earlier version wrote these answers
                return []
            if field.is_right is not None:
                items.append(Judged(field.confidence or 0, field.is_right, group, is_given))
    return items


def at_threshold(items: Sequence[Judged], threshold: float) -> dict[str, Any]:
    passing = [item for item in items if item.confidence >= threshold]
    groups = intervals.Groups([item.group for item in passing])
    line: dict[str, Any] = {"threshold": threshold, "share": len(passing) / len(items)}
    line |= {"count": len(passing), "images": groups.count, "accuracy": None, "interval": None}
    if passing:
        scorer = metrics.Mean({i: float(item.is_right) for i, item in enumerate(passing)})
        line["accuracy"] = scoring.value_of(scorer, len(passing))
        line["interval"] = intervals.of_a_score("accuracy", scorer, groups)
    return line


def area_under_curve(items: Sequence[Judged]) -> float | None:
    """How often a right value has a higher confidence than a wrong one."""
    given = [item for item in items if item.is_given]
    is_right = [item.is_right for item in given]
    if len(set(is_right)) < 2:
        return None
    scorer = metrics.area_under_curve([item.confidence for item in given], is_right)
    return scorer(np.ones(len(given)))


def summary_of(kind: str, items: Sequence[Judged]) -> dict[str, Any]:
    table = [at_threshold(items, threshold) for threshold in THRESHOLDS]
    return {"of": kind, "auc": area_under_curve(items), "table": table}


def of_records(records: Sequence[Record], primary: str) -> dict[str, Any]:
    """Return the `thresholds` entry of metrics.json, or {} if the answers have none."""
    kind, items = judged(records, primary)
    return {"thresholds": summary_of(kind, items)} if items else {}


def as_table(thresholds: dict[str, Any]) -> tuple[list[list[str]], str]:
    """Return the lines of a table, the first being its header, and a note on how to read it."""
    kind = thresholds["of"]
    lines = [["confidence", f"{kind} that pass", "from images", "accuracy"]]
    for line in thresholds["table"]:
        name = f"{line['threshold']:g} or more" if line["threshold"] else "any"
        accuracy = intervals.in_digits(line["accuracy"], line["interval"]) if line["count"] else ""
        lines.append([name, f"{line['share']:.0%}", str(line["images"]), accuracy])

    note = "Go by the lower end of an interval, which allows for how few images there are."
    if thresholds["auc"] is not None:
        note += f" The confidence has an AUC of {thresholds['auc']:.2f}."
    return lines, note
