"""Converts tables with one box per line, or with one column per class."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vltune.tools.converters.rows import (
    Row,
    Rows,
    Thing,
    as_objects,
    finder,
    note,
    reason_for,
    with_images,
)

from vltune.data import boxes
from vltune.data.images import is_image_name, upright_size
from vltune.errors import BadRow, fail
from vltune.importers import dialects, formats, parquet
from vltune.importers.columns import is_blank, is_id, match_columns, plain_name
from vltune.importers.turns import decoded
from vltune.importers.values import as_json

LABELS = (
    *("label", "class", "class_name", "classname", "category", "category_name", "label_name"),
    *("labelname", "name", "class_id", "classid", "category_id"),
)
NO_LABELS = ("split", "source", "width", "height", "score", "confidence", "area")

Reading = tuple[list[str], Callable[[list[Row]], Row]]  # the columns used, and lines -> their row


@dataclass
class Table:
    file: Path
    split: str
    numbered: list[tuple[int, Row]]
    image: str  # the column
    find: Callable[[str], str]

    @property
    def records(self) -> list[Row]:
        return [line for _, line in self.numbered]

    def image_of(self, line: Row) -> str:
        return self.find(str(line[self.image]).strip())


def table_lines(file: Path) -> Iterator[tuple[int, Any]]:
    if parquet.is_parquet(file):
        return formats.read_json(parquet.as_jsonl(file))
    return formats.read_file(file, ())


def read_table(file: Path, root: str | None, split: str = "") -> Table:
    numbered = list(table_lines(file))
    for number, line in numbered:
        if not isinstance(line, dict):  # skipping it would silently drop a box from some image
            fail(f"{file}, row {number}: {line}")
    image = image_column([numbered[0][1]])
    names = [str(line[image]).strip() for _, line in numbered]
    return Table(file, split, numbered, image, finder(file, root, names))


def image_column(records: list[Row]) -> str:
    """The column that holds image file names, or is named like one, or else the first column."""
    known = match_columns(tuple(records[0]), ()).get("image")
    by_value = [key for key, value in records[0].items() if is_image_name(str(value).strip())]
    if known in by_value or known and not by_value:
        return str(known)
    return (by_value or [key for key in records[0] if key.strip()])[0]


def label_column(records: list[Row], taken: list[str]) -> str | None:
    names = {plain_name(key): key for key in records[0] if key.strip() and key not in taken}
    if known := [names[name] for name in LABELS if name in names]:
        return known[0]
    others = [key for name, key in names.items() if name not in NO_LABELS and not is_id(key)]
    words = [key for key in others if any(re.search(r"[^\W\d]", str(a[key])) for a in records)]
    if len(words) > 1:
        fail(f"any of the columns {words} may hold the boxes' labels; rename the right one `label`")
    return words[0] if words else None


def numbers_in(line: Row, columns: list[str]) -> list[float]:
    cells = [line[key] for key in columns] if len(columns) > 1 else decoded(line[columns[0]])
    if isinstance(cells, str):
        cells = re.findall(r"-?[\d.]+", cells)
    for cell in cells:
        if re.fullmatch(r"\s*[1-9]\d{0,2},\d{3}\s*", str(cell)):
            raise BadRow(f"{cell} may be thousands or decimals; write it without a comma")
    return [float(str(cell).replace(",", ".")) for cell in cells]


def readable(table: Table, columns: list[str]) -> list[tuple[Row, list[float]]]:
    """The lines that have numbers in these columns, with those numbers."""
    found = []
    for line in table.records:
        with suppress(ValueError, KeyError, TypeError):
            found.append((line, numbers_in(line, columns)))
    return found


def are_image_sizes(table: Table, columns: list[str]) -> bool:
    """Whether two columns hold the size of the image, in each of the first lines that has one."""
    matches = []
    for line, numbers in readable(table, columns)[:50]:
        with suppress(BadRow):
            matches.append(tuple(numbers) == upright_size(table.image_of(line)))
    return bool(matches) and all(matches)


def are_box_sizes(table: Table, box: list[str], box_format: str | None, size: list[str]) -> bool:
    """Whether the two columns of `size` repeat the width and height of most boxes."""
    matches = []
    for line, numbers in readable(table, box):
        with suppress(ValueError, KeyError, TypeError):
            left, top, right, bottom = boxes.as_corners(numbers, box_format)
            width, height = numbers_in(line, size)
            matches.append(max(abs(right - left - width), abs(bottom - top - height)) <= 2)
    return 2 * sum(matches) > len(matches)


def box_rows(table: Table) -> Reading:
    records = table.records
    columns, box_format = dialects.box_columns(list(records[0]))
    label = label_column(records, [table.image, *columns])
    others = {re.sub(r"^(image|img)_?", "", plain_name(key)): key for key in records[0]}
    size = [others.get(side, "") for side in ("width", "height")]

    # `width` and `height` may be those of the image, or of the box.
    if box_format == "xywh" and are_image_sizes(table, columns[2:]):
        is_at_the_corner = not any(any(numbers) for _, numbers in readable(table, columns[:2]))
        columns = columns if is_at_the_corner else columns[:2]  # points
    if not all(size) or set(size) & set(columns) or are_box_sizes(table, columns, box_format, size):
        size = []

    # Judge fractions over the whole table, as one image's box may be 0, 0, 1, 1.
    numbers = [number for _, box in readable(table, columns) for number in box]
    are_fractions = any(number % 1 for number in numbers) and max(numbers) < 1.5
    if are_fractions and box_format == "xywh" and len(columns) == 4:
        box_format = None  # x and y may be the centre, so training asks for --box-format

    def row(lines: list[Row]) -> Row:
        # An image with nothing in it has one line, with no box.
        things: list[Thing] = []
        for line in lines:
            if not all(is_blank(line.get(key)) for key in columns):
                things.append((label and str(line[label]).strip(), numbers_in(line, columns)))
        objects = as_objects(things, [lines[0][key] for key in size], box_format)
        return {"objects": objects | {"size": "fractions"} if are_fractions else objects}

    return [*columns, *size, *filter(None, [label])], row


def flags_in(table: Table) -> tuple[list[str], list[list[int | None]]]:
    """The columns that are classes, and each line's flags in them."""
    columns = [key for key in dialects.class_columns(table.records) if key != table.image]
    return columns, [[dialects.flag(line.get(key)) for key in columns] for line in table.records]


def class_rows(table: Table, has_one_each: bool) -> Reading:
    """The answer is the class's name. If an image may have several or none, it is their list."""
    columns, marks = flags_in(table)
    has_zeros = any(0 in flags for flags in marks)

    def row(lines: list[Row]) -> Row:
        found = {key: {dialects.flag(line.get(key)) for line in lines} for key in columns}
        for key, values in found.items():
            if len(values) > 1 or None in values or (has_zeros and -1 in values):
                raise BadRow(f"`{key.strip()}` is neither plainly 0 nor 1")
        names = [key.strip() for key, values in found.items() if values == {1}]
        return {"answer": names[0] if has_one_each else as_json(names)}

    return columns, row


def rows_of(table: Table, reading: Reading) -> Iterator[tuple[Path, int, Row | str]]:
    """Yield a row for each image, or the reason why there is none, with its place in the table."""
    used, row_of = reading
    first = table.records[0]
    split_column = match_columns(tuple(first), ()).get("split", "")
    ignored = [key for key in first if key not in (table.image, split_column, *used)]
    columns = f"image from {table.image!r}, answer from {used}"
    note(f"{table.file}: {columns}; ignoring {ignored or 'nothing'}")

    by_image = defaultdict(list)
    for number, line in table.numbered:
        by_image[table.image_of(line), line.get(split_column) or table.split].append((number, line))
    for (image, split), lines in by_image.items():
        try:
            row = {"image": image} | row_of([line for _, line in lines])
            yield table.file, lines[0][0], row | {"split": split} if split else row
        except (ValueError, KeyError, TypeError) as error:
            yield table.file, lines[0][0], reason_for(error)


def require_one_table_each(tables: list[Table]) -> None:
    """A table of all rows beside those of the splits would put the test images into training."""
    described_in: dict[str, str] = {}
    for table in tables:
        split = match_columns(tuple(table.records[0]), ()).get("split", "")
        for line in table.records:
            place = f"{table.file} ({line[split]})" if split else str(table.file)
            other = described_in.setdefault(table.image_of(line), place)
            if other != place:
                fail(f"{other} and {place} both describe {table.image_of(line)}; keep only one")


def from_tables(tables: list[Table], kind: str) -> Rows:
    require_one_table_each(tables)
    if kind == dialects.BOX_TABLE:
        readings = [box_rows(table) for table in tables]
    else:  # all splits need the same form of answer
        marks = [flags for table in tables for flags in flags_in(table)[1] if None not in flags]
        has_one_each = all(flags.count(1) == 1 for flags in marks)
        readings = [class_rows(table, has_one_each) for table in tables]
    pairs = zip(tables, readings, strict=True)
    return with_images(row for table, reading in pairs for row in rows_of(table, reading))
