"""Answers that are JSON: finding the JSON in a text, and naming the values in it."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NoReturn

KeyPath = tuple[str | int, ...]  # the keys and list indices that lead to a value

INVALID = object()
DEEPEST = 100  # levels of nesting. Only a model that is stuck in a loop writes more

# What may stand before and after the JSON: nothing, reasoning, a Markdown fence or a tool call.
WRAPPERS = (
    (r"\A\s*", r"\s*\Z"),
    (r"</think>\s*(?=[{\[])", r"\s*\Z"),
    (r"(?s)\A(?:.*</think>)?+.*?```(?i:json\w*|[a-z]+\n)?\s*", r"\s*(```|\Z)"),
    (r"<tool_call>\s*", r"\s*(</tool_call>|\Z)"),
)


def refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


DECODER = json.JSONDecoder(parse_constant=refuse_constant)


def located(text: str) -> tuple[Any, int, int]:
    """Return the JSON value in a text, or INVALID, and the offsets of its start and end."""
    for before, after in WRAPPERS:
        if opening := re.search(before, text):
            with suppress(ValueError, RecursionError):
                value, end = DECODER.raw_decode(text, opening.end())
                is_shallow = all(len(path) <= DEEPEST for path, _ in leaves(value))
                if is_shallow and re.compile(after).match(text, end):
                    return value, opening.end(), end
    return INVALID, 0, 0


def parsed(text: str) -> Any:
    return located(text)[0]


def is_document(text: str) -> bool:
    """Whether a text holds a JSON object or list. A bare `3` or `true` is an ordinary answer."""
    return ("{" in text or "[" in text) and isinstance(parsed(text), dict | list)


def are_documents(texts: Sequence[str]) -> bool:
    """Whether most of the texts are JSON objects or lists, judged from up to 1,000 of them."""
    some = texts[:: len(texts) // 1000 + 1]
    return 2 * sum(map(is_document, some)) > len(some)


def children(value: Any) -> list[tuple[Any, Any]]:
    """Return the keys and values of an object, or the indices and items of a list."""
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list) else []


def leaves(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield each field with its path. An empty object or list counts as a field."""
    items = children(value)
    if not items:
        yield path, value
    for key, item in items:
        yield from leaves(item, (*path, key))


def field_names(value: Any) -> dict[KeyPath, str]:
    """Name each field by its path, as in `items.0.name`."""
    names: dict[str, KeyPath] = {}
    for path, _ in leaves(value):
        name = ".".join(map(str, path))
        while name in names:  # as in {"a.b": 1, "a": {"b": 2}}
            name += "'"
        names[name] = path
    return {path: name for name, path in names.items() if path}


def type_of(value: Any) -> str:
    """Return the name of a value's JSON type."""
    names = {dict: "object", list: "list", str: "string", bool: "boolean", type(None): "null"}
    return names.get(type(value), "number")
