"""Checks the labels of a dataset whose answers are JSON."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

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


def answer_of(sample: Sample) -> str:
    return sample.turns[-1].content


def by_task(samples: Sequence[Sample]) -> list[list[Sample]]:
    """Group the rows by question, as a file may mix JSON answers with those of other tasks."""
    groups = defaultdict(list)
    for sample in samples:
        is_other = sample.objects or sample.calls or BOXES.search(answer_of(sample))
        if answer_of(sample) and not is_other:
            groups[sample.turns[-2].content].append(sample)
    return list(groups.values())


def are_meant_as_json(rows: Sequence[Sample]) -> bool:
    """Whether most answers are JSON or begin like it. Python's syntax throughout is left alone."""
    answers = [answer_of(row) for row in rows[:: len(rows) // 1000 + 1]]
    valid = list(map(documents.is_document, answers))
    alike = sum(ok or bool(BEGINS_AS_JSON.match(a)) for a, ok in zip(answers, valid, strict=True))
    return any(valid) and 2 * alike > len(answers)


def invalid_rows(samples: Sequence[Sample]) -> list[Skip]:
    """Return the rows that should have a JSON answer, and whose answer does not parse."""
    tasks = by_task(samples)
    is_json_file = are_meant_as_json([row for rows in tasks for row in rows])
    skipped = []
    for rows in tasks:
        if not are_meant_as_json(rows):
            rows = [row for row in rows if is_json_file and BEGINS_AS_JSON.match(answer_of(row))]
        for row in rows:
            if documents.parsed(answer_of(row)) is documents.INVALID:
                skipped.append(Skip(row.file, row.row, NOT_JSON))
    return skipped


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
    """Describe the rare keys and the changes of type, which are usually labelling mistakes."""
    rows_with: dict[documents.KeyPath, dict[str, list[Sample]]] = defaultdict(dict)  # by type
    for sample in (row for rows in by_task(samples) for row in rows):
        if documents.is_document(answer_of(sample)):
            for path, value in values_in(documents.parsed(answer_of(sample))):
                rows_with[path].setdefault(documents.type_of(value), []).append(sample)

    findings = []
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
        lines.append(f"  and {len(findings) - MOST_LINES} more rare keys or changed types")
    return lines
