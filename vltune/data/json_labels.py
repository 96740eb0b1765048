"""Checks the labels of a dataset whose answers are JSON."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from vltune.data import documents
from vltune.data.samples import Sample, Skip

RARE = 0.2  # a key is listed if fewer than this fraction of the objects in its place have it
MOST_LINES = 20
MOST_ROWS = 10  # in one line

NOT_JSON = (
    "the answer is not valid JSON, though it should be; check its quotes, commas and brackets"
)
BEGINS_AS_JSON = re.compile(r"""\s*(```json|\{\s*(["']|\w+:|$)|\[\s*[{"'])""")

# Typed boxes are JSON too, but an image without the object may have a sentence for its answer.
BOXES = re.compile(r'"(bbox|point)_2d"|\A[\[\s]+[\d.]+,')


class Label(NamedTuple):
    """One of a sample's supervised answers."""

    text: str
    sample: Sample


def by_task(samples: Sequence[Sample]) -> list[list[Label]]:
    """Group the answers by question, as a file may mix JSON answers with those of other tasks."""
    groups = defaultdict(list)
    for sample in samples:
        if sample.objects or sample.calls:
            continue
        for question, (role, text, supervised) in pairwise(sample.turns):
            if role == "assistant" and supervised and text and not BOXES.search(text):
                groups[question.content].append(Label(text, sample))
    return list(groups.values())


def are_meant_as_json(labels: Sequence[Label]) -> bool:
    """Whether most answers are JSON or begin like it. Python's syntax throughout is left alone."""
    answers = [label.text for label in labels[:: len(labels) // 1000 + 1]]
    valid = list(map(documents.is_document, answers))
    alike = sum(ok or bool(BEGINS_AS_JSON.match(a)) for a, ok in zip(answers, valid, strict=True))
    return any(valid) and 2 * alike > len(answers)


def invalid_rows(samples: Sequence[Sample]) -> list[Skip]:
    """Return the rows that should have a JSON answer, and whose answer does not parse."""
    tasks = by_task(samples)
    is_json_file = are_meant_as_json([label for labels in tasks for label in labels])
    skipped = []
    for labels in tasks:
        if not are_meant_as_json(labels):
            labels = [
                label for label in labels if is_json_file and BEGINS_AS_JSON.match(label.text)
            ]
        for text, sample in labels:
            if documents.parsed(text) is documents.INVALID:
                skipped.append(Skip(sample.file, sample.row, NOT_JSON))
    return skipped


def repeated_keys(json_text: str) -> set[str]:
    """Return the keys that stand twice in one object. A parser keeps only the last value."""
    repeated: set[str] = set()

    def note(pairs: list[tuple[str, Any]]) -> None:
        counts = Counter(key for key, _ in pairs)
        repeated.update(key for key in counts if counts[key] > 1)

    json.loads(json_text, object_pairs_hook=note)
    return repeated


def values_in(value: Any, path: documents.KeyPath = ()) -> Iterator[tuple[documents.KeyPath, Any]]:
    """Yield every value in a document with its path, in which each list index is a 0."""
    yield path, value
    for key, item in documents.children(value):
        yield from values_in(item, (*path, key if isinstance(key, str) else 0))


def name_of(path: documents.KeyPath) -> str:
    name = ".".join(key if isinstance(key, str) else "*" for key in path)
    return repr(name[:80]) if path else "the answer"


def rows_in_words(rows: Sequence[Sample]) -> str:
    places = list(dict.fromkeys((row.file, row.row) for row in rows))
    words = [f"{Path(file).name}, row {row}" for file, row in places[:MOST_ROWS]]
    if len({file for file, _ in places}) == 1:
        words = [f"row {row}" for _, row in places[:MOST_ROWS]]
    if len(places) > MOST_ROWS:
        words.append(f"and {len(places) - MOST_ROWS} more")
    return "; ".join(words)


def irregularities(samples: Sequence[Sample]) -> list[str]:
    """Describe rare or repeated keys and changes of type, which are usually labelling mistakes."""
    rows_with: dict[documents.KeyPath, dict[str, list[Sample]]] = defaultdict(dict)  # by type
    rows_repeating = defaultdict(list)
    for text, sample in (label for labels in by_task(samples) for label in labels):
        document, start, end = documents.located(text)
        if isinstance(document, dict | list):
            for path, value in values_in(document):
                rows_with[path].setdefault(documents.type_of(value), []).append(sample)
            for key in sorted(repeated_keys(text[start:end])):
                rows_repeating[key].append(sample)

    findings = [
        (f"the key {name_of((key,))} is given twice in", rows)
        for key, rows in rows_repeating.items()
    ]
    for path, by_type in rows_with.items():
        rows = [row for of_type in by_type.values() for row in of_type]
        objects = len(rows_with[path[:-1]].get("object", ()))
        if path and isinstance(path[-1], str) and len(rows) < RARE * objects:
            share = f"only {len(rows)} of {objects} objects"
            findings.append((f"the key {name_of(path)} is in {share}", rows))

        # null is how a missing value is usually written, so it is no change of type.
        counts = Counter({kind: len(by_type[kind]) for kind in by_type if kind != "null"})
        for kind, _ in counts.most_common()[1:]:
            usual = counts.most_common(1)[0][0]
            change = f"{name_of(path)} is usually of type {usual}, but of type {kind} in"
            findings.append((change, by_type[kind]))

    findings.sort(key=lambda finding: len(finding[1]))
    lines = [f"  {text}: {rows_in_words(rows)}" for text, rows in findings[:MOST_LINES]]
    if len(findings) > MOST_LINES:
        lines.append(f"  and {len(findings) - MOST_LINES} more findings of these kinds")
    return lines
