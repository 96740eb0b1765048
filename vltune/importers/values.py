"""JSON parsing that keeps each number exactly as it was written."""

import json
from typing import Any

from vltune.errors import BadRow

Record = tuple[str, int, Any, str]  # a file, a row's number, its record, and its split if known
A_ROW = '{"image": "a.jpg", "question": "What is it?", "answer": "A cat."}'  # for messages
A_BOX = '{"image": "a.jpg", "objects": {"ref": ["cat"], "bbox": [[10, 20, 80, 90]]}}'


class UnknownColumns(BadRow):
    """The row's columns are not understood. The reader adds them to the message."""


class Described(dict[str, Any]):
    """A record that an importer assembled. `how` describes the source format, for messages."""

    def __init__(self, how: str, *record: Any, **fields: Any) -> None:
        super().__init__(*record, **fields)
        self.how = how


class Number(str):
    """A JSON number that is kept as its source text, so that 3.50 does not become 3.5."""

    __slots__ = ()


def as_json(value: Any) -> str:
    """Serialise a value, preserving its key order, number formatting and non-ASCII characters."""
    if isinstance(value, BadRow):
        raise value
    if isinstance(value, dict):
        items = [f"{as_json(key)}: {as_json(item)}" for key, item in value.items()]
        return "{" + ", ".join(items) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_json, value)) + "]"
    return str(value) if isinstance(value, Number) else json.dumps(value, ensure_ascii=False)


def unique_keys(pairs: list[tuple[str, Any]]) -> Any:
    record = dict(pairs)
    return record if len(record) == len(pairs) else BadRow("a JSON key appears twice")


DECODER = json.JSONDecoder(
    parse_int=Number,
    parse_float=Number,
    parse_constant=lambda _: None,
    object_pairs_hook=unique_keys,
    strict=False,
)


def as_whole(value: Any) -> int | None:
    """Parse an integer, including the form 1.0 that spreadsheets and pandas write."""
    try:
        number = float(str(value))
    except ValueError:
        return None
    return int(number) if number.is_integer() else None


def filled(value: dict[str, Any]) -> dict[str, Any]:
    """Drop null values, since Arrow pads every object with the keys that other objects have."""
    return {key: item for key, item in value.items() if item is not None}


def is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, dict) for v in value)


def is_list_of_turns(value: Any) -> bool:
    """Whether the value is a bare list of chat messages, without a key such as `messages`."""
    schemas = ({"role", "content"}, {"from", "value"})
    return is_list_of_objects(value) and all(any(s <= v.keys() for s in schemas) for v in value)
