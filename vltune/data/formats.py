"""From a CSV or JSON file to its records, each with the number of its row."""

import csv
import io
import itertools
import json
import os
import re
import shlex
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import vltune
from vltune.data import coco
from vltune.data.columns import match_columns
from vltune.data.images import is_image_name
from vltune.data.values import DECODER, is_list_of_objects, is_list_of_turns
from vltune.errors import BadRow, fail
from vltune.files import open_text

MAX_ROW_CHARS = 64_000_000
SEPARATORS = ",\t;|"
SPLIT_WORDS = "training|train|testing|test|validation|valid|val|dev|evaluation|eval|h[oe]ld.?out"

Rows = Iterator[tuple[int, Any]]  # a record is a dict, or a BadRow in its place


def needs_converting(path: Path, kind: str) -> NoReturn:
    tool = os.path.relpath(Path(vltune.__path__[-1], "tools", "convert.py"))
    command = ["python", tool, str(path), "--out", f"{path.stem}.converted.jsonl"]
    fail(
        f"{path} is {kind}; convert it first, and give the result as --data:\n{shlex.join(command)}"
    )


def read_lines(file: io.TextIOWrapper) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARS), ""), 1):
        if len(line) == MAX_ROW_CHARS:
            limit = f"the limit of {MAX_ROW_CHARS:,} characters in a row"
            fail(f"{file.name}, line {number}: over {limit}; shorten it")
        yield line


# ------------------------------------------------------------------------------------------- tables


def find_header(
    path: Path, top: list[str], chosen: tuple[str, ...], answered: bool
) -> tuple[int, str, list[str]]:
    """The first line that names known columns under some separator: its place, that, its cells."""
    lone_column = None
    for place, separator in itertools.product(range(len(top)), SEPARATORS):
        header = next(csv.reader([top[place]], delimiter=separator, skipinitialspace=True))
        found = match_columns(tuple(header), chosen).keys()
        has_answer = found & {"answer", "caption", "messages", "chosen", "objects", "question"}
        if len(found) > 1 and (has_answer or not answered):
            return place, separator, header
        if found & {"image", "video", "question"}:
            lone_column = lone_column or (place, separator, header)
    if lone_column and not answered:
        return lone_column

    first = "".join(top).strip().partition("\n")[0][:200]
    if re.match(r"\S+#\d+\s|.+\.jsonl?(\s+[\d.]+)?$", first):
        needs_converting(path, "a Flickr8k token file or an XComposer list")
    fail(
        f"{path} starts with {first!r}, and has no known header; "
        "try --columns image=NAME caption=NAME"
    )


def swallows_a_row(cells: list[str], separator: str, width: int, has_images: bool) -> bool:
    """Whether a quoted cell runs over what was meant as the next row, after a stray quote."""
    for line in [line for cell in cells for line in cell.split("\n")[1:]]:
        parts = line.split(separator)
        if has_images and len(parts) > 1 and any(is_image_name(part.strip()) for part in parts):
            return True
        if not has_images and separator == "\t" and len(parts) == width > 1:
            return True
    return False


def read_table(path: Path, chosen: tuple[str, ...], answered: bool = True) -> Rows:
    """A CSV or TSV file. `answered` says that its header has to name an answer."""
    csv.field_size_limit(MAX_ROW_CHARS)
    with open_text(path) as file:
        lines = read_lines(file)
        top = list(itertools.islice(lines, 50))
        place, separator, header = find_header(path, top, chosen, answered)
        named = max(i + 1 for i, name in enumerate(header) if name.strip())
        has_images = "image" in match_columns(tuple(header), chosen)

        rest = itertools.chain(top[place + 1 :], lines)
        reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
        number = place + 2
        try:
            for cells in reader:
                next_number = place + 2 + reader.line_num
                has_line_breaks = next_number > number + 1
                if has_line_breaks and swallows_a_row(cells, separator, named, has_images):
                    raise csv.Error("it runs over the next row")

                too_many = len(cells) > len(header) and "".join(cells[named:]).strip()
                if not "".join(cells).strip():
                    pass  # a blank line
                elif too_many or len(cells) < named:
                    problem = f"{len(cells)} cells under {named} columns"
                    yield number, BadRow(f"{problem}; is a {separator!r} missing or unquoted?")
                else:
                    yield number, dict(zip(header, cells, strict=False))
                number = next_number
        except csv.Error as error:
            fail(
                f"{path}, line {number}: a quote is left open or not doubled ({error}); "
                'write "a ""quoted"" word"'
            )


# --------------------------------------------------------------------------------------------- JSON


def unwrap(path: Path, document: Any, chosen: tuple[str, ...] = ()) -> list[Any]:
    """The rows of a JSON document."""
    if isinstance(document, list):
        return [document] if is_list_of_turns(document) else document
    if not isinstance(document, dict):
        return [document]
    if any(isinstance(value, dict) and "annotation" in value for value in document.values()):
        needs_converting(path, "an InternVL meta file")
    if coco.is_instances(document):
        return coco.rows_of(document)
    tables = {name: value for name, value in document.items() if is_list_of_objects(value)}
    fields = match_columns(tuple(document), chosen).keys()

    # COCO's two tables of captions.
    if "annotations" in tables:
        images = {str(image.get("id")): image for image in tables.get("images", [])}
        return [images.get(str(row.get("image_id")), {}) | row for row in tables["annotations"]]

    # One row.
    if fields & {"messages", "answer", "question"}:
        return [document]

    # Rows or captions under the name of their image.
    if all(map(is_image_name, document)):
        rows = []
        for image, value in document.items():
            for row in tables.get(image, [value]):
                rows.append({"image": image} | (row if isinstance(row, dict) else {"caption": row}))
        return rows

    # A list under the name of each split, or under one key as in Karpathy's files.
    if any(re.fullmatch(SPLIT_WORDS, name.lower()) for name in tables):
        return [{"split": split} | row for split, rows in tables.items() for row in rows]
    if len(tables) == 1:
        return next(iter(tables.values()))

    # Rows under their ids. A stray value among them is a bad row.
    objects = sum(isinstance(value, dict) for value in document.values())
    if not fields and objects >= len(document) / 2:
        return [
            {"id": key} | row if isinstance(row, dict) else row for key, row in document.items()
        ]
    return [document]


def read_json(path: Path, chosen: tuple[str, ...] = ()) -> Rows:
    """One document, or one to a line, whatever the file is called."""
    with open_text(path) as file:
        is_document = path.suffix.lower() == ".json" or file.read(100).lstrip().startswith("[")
        file.seek(0)
        if is_document:
            try:
                yield from enumerate(unwrap(path, DECODER.decode(file.read()), chosen), 1)
                return
            except RecursionError:
                fail(f"{path} is nested too deeply (the limit is about 900 levels); flatten it")
            except json.JSONDecodeError as error:
                if error.msg != "Extra data":  # which means that it has one to a line
                    where = f"line {error.lineno}, column {error.colno}"
                    fail(f"{path}, {where} is not valid JSON: {error.msg}")

        file.seek(0)
        for number, line in enumerate(read_lines(file), 1):
            if not line.strip():
                continue
            try:
                yield number, DECODER.decode(line.lstrip("\ufeff"))
            except json.JSONDecodeError as error:
                yield number, BadRow(f"not one line of valid JSON: {error.msg}")
            except RecursionError:
                yield number, BadRow("not one line of valid JSON: nested too deeply")


def read_file(path: Path, chosen: tuple[str, ...], answered: bool = True) -> Rows:
    with open_text(path) as file:
        starts_like_json = re.match(r'\s*(\[\s*)?\{\s*"', file.read(100))
    if starts_like_json or "json" in path.suffix.lower():
        return read_json(path, chosen)
    return read_table(path, chosen, answered)
