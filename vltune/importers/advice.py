"""The message for a file whose columns are not understood. Any advice in it has been tried."""

import shlex
from collections.abc import Callable
from typing import Any

from vltune.importers.columns import Fields, is_id, lookup, paths_in
from vltune.importers.values import A_ROW


def only_mapping(row: Fields, is_an_image: Callable[[Any], bool]) -> list[str]:
    """Return the values of --columns that complete a row, if its columns leave no choice."""
    free = [path for path in paths_in(row.record) if path not in row.columns.values()]
    images = [path for path in free if is_an_image(lookup(row.record, path))]
    texts = [path for path in free if path not in images and not is_id(path)]

    mapping = []
    if "image" not in row and "video" not in row:
        if len(images) != 1:
            return []
        mapping.append(f"image={images[0]}")
    if "caption" in row and "answer" in row and "question" not in row:
        mapping += [f"question={row.columns['caption']}", f"answer={row.columns['answer']}"]
    elif not any(what in row for what in ("answer", "caption", "messages")):
        if len(texts) != 1:
            return []
        mapping.append(f"answer={texts[0]}")
    return mapping


def about_columns(row: Fields, mapping: list[str]) -> str:
    """Show a row's columns and the row to write. `mapping` is empty unless it reads the rows."""
    message = f"the columns are {paths_in(row.record)[:20]}. Write rows such as {A_ROW}"
    if mapping:
        return f"{message}, or pass --columns {shlex.join(mapping)}"
    return f"{message}; docs/data.md shows how to map columns and to join tables"
