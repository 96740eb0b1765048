"""Writes predictions.csv, which has the answers of predictions.jsonl for a spreadsheet."""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any

from vltune import files
from vltune.data.samples import MARKER

Record = dict[str, Any]
Column = tuple[str, str]  # what kind of thing it holds, and its name

# A spreadsheet computes a cell that starts with one of these signs, even in their full-width form.
FORMULA = re.compile(r"[\t\r\n]|[\s\0]*[-=+@\uff0d\uff1d\uff0b\uff20]")
NEGATIVE_NUMBER = re.compile(r"-\d+([.,]\d+)*")
KINDS = ("row", "input", "field", "answer")  # in the order of their columns


def as_cell(value: Any) -> str | float:
    """Numbers stay numbers. Text that would be a formula gets an apostrophe, which marks text."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return f"'{text}" if FORMULA.match(text) and not NEGATIVE_NUMBER.fullmatch(text) else text


def cells_of(record: Record) -> dict[Column, Any]:
    cells: dict[Column, Any] = {}
    cells["row", "image"] = "\n".join([*record["images"], *record.get("videos", ())])
    cells["row", "question"] = MARKER.sub("", record["prompt"]).strip()
    for name, value in record.get("input", {}).items():
        cells["input", name] = value

    for name, field in record.get("fields", {}).items():
        cells["field", name] = field["value"]
        cells["confidence", name] = field["confidence"]
    if "fields" not in record:  # so an answer that is not valid JSON is still there to be read
        cells["answer", "answer"] = record["prediction"]
        cells["answer", "confidence"] = record.get("confidence")
    if record["truncated"]:
        cells["answer", "truncated"] = True
    return cells


def columns_of(path: Path) -> dict[Column, str]:
    """Return the columns that any record has, in their order, each with a distinct heading."""
    found = dict.fromkeys(column for line in files.stream_log(path) for column in cells_of(line))

    # Keep the items of a list together, although a later row may be the first to have a third one.
    tops = list(dict.fromkeys(name.split(".")[0] for kind, name in found if kind == "field"))
    ranks = {top: rank for rank, top in enumerate(tops)}

    def place(column: Column) -> tuple[int, int]:
        kind, name = column
        if kind in ("field", "confidence"):
            return KINDS.index("field"), ranks[name.split(".")[0]]
        return KINDS.index(kind), 0

    # If names collide, a field keeps its own, so that it still goes with its confidence.
    headings: dict[Column, str] = {}
    taken = set()
    for kind, name in sorted(found, key=lambda column: column[0] in ("row", "input")):
        heading = f"{name}_confidence" if kind == "confidence" else name
        while heading in taken:
            heading = f"{kind}.{heading}"
        headings[kind, name] = heading
        taken.add(heading)
    return {column: headings[column] for column in sorted(found, key=place)}


def write_csv(path: Path, target: Path) -> None:
    """Convert a predictions.jsonl, which is streamed twice and never held in memory."""
    columns = columns_of(path)
    with files.atomic(target) as file:
        # Excel takes a file for UTF-8 only if it has a byte order mark.
        text = io.TextIOWrapper(file, "utf-8-sig", errors="replace", newline="")
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(as_cell, columns.values()))
        for record in files.stream_log(path):
            cells = cells_of(record)
            writer.writerow(as_cell(cells.get(column)) for column in columns)
        text.detach()
