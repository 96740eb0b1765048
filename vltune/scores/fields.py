"""Scores JSON answers field by field."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from vltune.data import documents
from vltune.data.documents import INVALID, KeyPath, children, leaves, parsed
from vltune.scores.metrics import composed, paired

PREFIX = "field."  # of the score of a top-level field, as in `field.total`
MOST_SCORED = 30  # top-level fields; the commonest are taken
ABSENT = object()

# ----------------------------------------------------------------------------- comparing two values


def field_count(value: Any) -> int:
    return sum(1 for _ in leaves(value))


def is_same(ours: Any, theirs: Any) -> bool:
    """Compare two fields. The types must agree, so 3 equals 3.0, but neither "3" nor true."""
    if ABSENT in (ours, theirs) or documents.type_of(ours) != documents.type_of(theirs):
        return False
    if isinstance(ours, str):
        return composed(ours).strip() == composed(theirs).strip()
    return ours == theirs


def partners(ours: Any, theirs: Any) -> list[tuple[Any, Any]]:
    """Pair the keys of two objects, or the indices of the most similar items of two lists."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        their_keys = {composed(key): key for key in theirs}
        return [(key, their_keys[composed(key)]) for key in ours if composed(key) in their_keys]
    if not (isinstance(ours, list) and isinstance(theirs, list) and ours and theirs):
        return []

    if all(isinstance(item, int | float) for item in theirs):  # as in a box, their order counts
        return [(index, index) for index in range(min(len(ours), len(theirs)))]
    shared = np.array([[equal_fields(a, b) for b in theirs] for a in ours])
    sizes = np.add.outer(list(map(field_count, ours)), list(map(field_count, theirs)))
    return paired(shared / sizes)


def equal_fields(ours: Any, theirs: Any) -> int:
    """Count the fields that two documents share, under the same keys and list items."""
    if not (ours and isinstance(ours, dict | list)):
        return int(is_same(ours, theirs))
    return sum(equal_fields(ours[a], theirs[b]) for a, b in partners(ours, theirs))


def f1(ours: Any, theirs: Any) -> float:
    if INVALID in (ours, theirs):
        return 0.0
    return 2 * equal_fields(ours, theirs) / (field_count(ours) + field_count(theirs))


def aligned(ours: Any, theirs: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any, Any]]:
    """Yield the path and both values of each field. One of the values may be ABSENT."""
    if not (children(ours) or children(theirs)):
        yield path, ours, theirs
        return
    if ours is not ABSENT and not children(ours) and path:  # one value in place of several
        yield path, ours, ABSENT

    partner_of = dict(partners(ours, theirs))
    for key, item in children(ours):
        other = theirs[partner_of[key]] if key in partner_of else ABSENT
        yield from aligned(item, other, (*path, key))
    taken = set(partner_of.values())
    for key, item in children(theirs):
        if key not in taken:
            yield from aligned(ABSENT, item, (*path, key))


# -------------------------------------------------------------------------------- scoring an answer


def closest(answer: Any, references: Sequence[str]) -> Any:
    """Return the parsed reference that is most like the answer, or INVALID if none is JSON."""
    valid = [value for value in map(parsed, dict.fromkeys(references)) if value is not INVALID]
    if len(valid) == 1:
        return valid[0]
    return max(valid, key=lambda reference: f1(answer, reference), default=INVALID)


def json_f1(prediction: str, references: list[str]) -> float:
    """Return the F1 score over the fields of a JSON answer, against the best reference."""
    answer = parsed(prediction)
    return f1(answer, closest(answer, references))


def valid_json(prediction: str, references: list[str]) -> float:
    """Whether the answer parses. Where an object or a list is wanted, a bare number does not."""
    if any(map(documents.is_document, references)):
        return float(documents.is_document(prediction))
    return float(parsed(prediction) is not INVALID)


def top_level(answers: dict[int, tuple[str, list[str]]]) -> dict[str, dict[int, float]]:
    """For each top-level key of the references, return whether each row has its value right.

    A row counts for a key if its reference or its answer has that key.
    """
    right: dict[str, dict[int, float]] = defaultdict(dict)
    wanted = Counter[str]()
    for index, (prediction, references) in answers.items():
        answer = parsed(prediction)
        reference = closest(answer, references)
        if not isinstance(reference, dict):
            continue
        ours = {composed(key): v for key, v in answer.items()} if isinstance(answer, dict) else {}
        theirs = {composed(key): value for key, value in reference.items()}
        wanted.update(list(theirs))
        for key in theirs | ours:
            right[key][index] = float(f1(ours.get(key, INVALID), theirs.get(key, INVALID)) == 1)

    common = dict(wanted.most_common(MOST_SCORED))
    return {PREFIX + key: right[key] for key in wanted if key in common}


class Field(NamedTuple):
    name: str
    value: Any  # ABSENT if the answer lacks the field
    confidence: float | None
    reference: Any  # ABSENT if the reference lacks it
    is_right: bool | None  # None if the row has no reference


def of_record(record: dict[str, Any], references: Sequence[str]) -> list[Field]:
    """Return the fields of an answer, and those of its reference that it lacks."""
    answer = parsed(record["prediction"])
    reference = closest(answer, references)
    names = documents.field_names(answer)
    is_judged = reference is not INVALID

    fields = []
    for path, ours, theirs in aligned(answer, reference if is_judged else ABSENT):
        if not path:
            continue
        name, confidence = ".".join(map(str, path)), None
        if ours is not ABSENT:
            name = names[path]
            confidence = record.get("fields", {}).get(name, {}).get("confidence")
        is_right = is_same(ours, theirs) if is_judged else None
        fields.append(Field(name, ours, confidence, theirs, is_right))
    return fields
