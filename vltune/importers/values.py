"""JSON as a file has it: numbers stay the text that they were written as."""

import json
from typing import Any

from vltune.errors import BadRow

Record = tuple[str, int, Any, str]  # a file, a row's number, its record, and its split if known
A_ROW = '{"image": "a.jpg", "question": "What is it?", "answer": "A cat."}'  # for messages


class Described(dict[str, Any]):
    """A record that a reader has put together, and in words what from."""

    def __init__(self, how: str, *record: Any, **fields: Any) -> None:
        super().__init__(*record, **fields)
        self.how = how


class Number(str):
    """A number in a JSON file. It stays the text it was written as, so 3.50 is not 3.5."""

    __slots__ = ()


def as_json(value: Any) -> str:
    """The JSON text of a value, with its keys in order, and numbers and accents as written."""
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
    return record if len(record) == len(pairs) else BadRow("a key is given twice")


DECODER = json.JSONDecoder(
    parse_int=Number,
    parse_float=Number,
    parse_constant=lambda _: None,
    object_pairs_hook=unique_keys,
    strict=False,
)


def as_whole(value: Any) -> int | None:
    """A whole number, also as a spreadsheet or pandas writes it: 1.0."""
    try:
        number = float(str(value))
    except ValueError:
        return None
    return int(number) if number.is_integer() else None


def filled(value: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives every object all the keys that any has, with nulls where it had none."""
    return {key: item for key, item in value.items() if item is not None}


def is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, dict) for v in value)


def is_list_of_turns(value: Any) -> bool:
    """A chat that has no key, such as `messages`, around it."""
    keys = ({"role", "content"}, {"from", "value"})
    return is_list_of_objects(value) and all(any(own <= v.keys() for own in keys) for v in value)
