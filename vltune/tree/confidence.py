"""The confidence of each field of a JSON answer: the probability of that field's own tokens.

A string's tokens include its quotes, and a number's include the token that follows it. Those are
where the model decides that the value is complete, as in 3 against 35.
"""

import bisect
import json
import math
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from vltune.data import documents
from vltune.data.documents import KeyPath

Span = tuple[int, int]  # the offset of the first character, and of the one after the last
Decode = Callable[[list[int]], str]

JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"|\{\s*\}|\[\s*\]|[{}\[\],:]|[^\s{}\[\],:]+')


def value_spans(text: str, start: int, end: int) -> dict[KeyPath, Span]:
    """Return where each field's value stands in the valid JSON of `text[start:end]`."""
    spans = {}
    path: list[Any] = []  # its last key is None while an object waits for its next key
    for match in JSON_TOKEN.finditer(text, start, end):
        token = match[0]
        if token in ("{", "["):
            path.append(None if token == "{" else 0)
        elif token in ("}", "]"):
            path.pop()
        elif token == ",":
            path[-1] = path[-1] + 1 if isinstance(path[-1], int) else None
        elif path and path[-1] is None:
            path[-1] = json.loads(token)
        elif token != ":":
            is_number = token[-1].isdigit()
            spans[tuple(path)] = match.start(), match.end() + 1 if is_number else match.end()
    return spans


def token_ends(ids: Sequence[int], text: str, decode: Decode) -> list[int]:
    """Return the offset after the last character that each token helps to write, or [] if unknown.

    A token cannot be decoded alone: it may be part of a character, or lose its leading space. So
    each is decoded after the last complete piece of text, and what it adds is matched to `text`.
    """
    ends = []
    context = done = 0  # ids[context:done] is that last complete piece
    offset = 0  # the length of the text of ids[:done]
    known = 0  # the length of that piece when it is decoded alone
    for index in range(len(ids)):
        added = decode(list(ids[context : index + 1]))[known:]
        matched = len(os.path.commonprefix([added, text[offset : offset + len(added)]]))
        end = offset + matched
        is_complete = 0 < matched == len(added)
        ends.append(end if is_complete else end + 1)

        if is_complete:
            context, done, offset = done, index + 1, end
            known = len(decode(list(ids[context:done])))
    return ends if offset == len(text) else []


def of_fields(
    text: str, ids: Sequence[int], logprobs: Sequence[float], decode: Decode
) -> dict[str, dict[str, Any]]:
    """Map each field's name to its value and confidence. `text` is `decode(ids)`, and is JSON."""
    document, start, end = documents.located(text)
    places = value_spans(text, start, end)
    names = documents.field_names(document)
    ends = token_ends(ids, text, decode)

    fields = {}
    for path, value in documents.leaves(document):
        if path in names:
            start, end = places[path]
            first, last = bisect.bisect_right(ends, start), bisect.bisect_left(ends, end)

            # If a tokenizer's pieces do not add up to its text, all tokens count for each field.
            confidence = math.exp(sum(logprobs[first : last + 1] if ends else logprobs))
            fields[names[path]] = {"value": value, "confidence": confidence}
    return fields
