"""Multiple choice: the options go under the question, and no letter trains without them."""

import re
from typing import Any

from vltune.data.columns import is_id
from vltune.data.turns import as_text, decoded
from vltune.data.values import is_list_of_objects
from vltune.errors import BadRow

BARE = re.compile(r"\(?[A-J]\)?\.?|\d")


def lettered(choices: Any) -> list[tuple[str, str]]:
    """Multiple-choice options, each with its letter."""
    if isinstance(choices, dict) and choices.keys() == {"text", "label"}:  # ARC's layout
        choices = dict(zip(choices["label"], choices["text"], strict=True))
    if is_list_of_objects(choices) and all(own.keys() == {"text", "label"} for own in choices):
        choices = {own["label"]: own["text"] for own in choices}
    if isinstance(choices, list) and len(choices) <= 26:
        choices = dict(zip("ABCDEFGHIJKLMNOPQRSTUVWXYZ", choices, strict=False))
    if not isinstance(choices, dict) or any(len(letter) > 2 for letter in choices):
        raise BadRow(
            "the `choices` or `options` are not a list; write them as a JSON list, "
            "or if they are no multiple choice, give --columns choices=none"
        )

    options = []
    for letter, choice in choices.items():
        text = as_text(choice).strip()
        text = re.sub(rf"^(\({re.escape(letter)}\)|{re.escape(letter)}[.):])\s+", "", text)
        if text:
            options.append((letter, text))
    return options


def with_choices(question: str, choices: Any, answer: str) -> str:
    """The question, and under it a lettered line for each option."""
    options = lettered(decoded(choices))
    if answer.isdigit() and not any(answer in option for option in options):
        raise BadRow(
            f"the answer {answer[:20]} may count the `choices` from 0 or from 1; "
            "give the letter or the text of the right one"
        )
    listed = [rf"{re.escape(letter)}[.):]\s*{re.escape(text)}" for letter, text in options]
    if all(re.search(pattern, question) for pattern in listed):
        return question
    return "\n".join([question, *(f"{letter}. {text}" for letter, text in options)])


def possible_options(question: str, answer: str, unused: dict[str, Any]) -> list[str]:
    """The unused columns that may hold what a bare letter or index points to."""
    if not BARE.fullmatch(answer) or re.search(r"\bA[.):].*\bB[.):]", question, re.DOTALL):
        return []
    lists = [key for key, value in unused.items() if is_list_of_texts(decoded(value))]
    texts = [
        key for key, value in unused.items() if type(value) is str and value and not is_id(key)
    ]

    # Columns of options have a common start or end, as in left_text and right_text.
    alike = [
        a for a in texts if any(a != b and (a[:3] == b[:3] or a[-4:] == b[-4:]) for b in texts)
    ]
    return lists or alike or (texts if len(texts) > 1 and not answer.isdigit() else [])


def is_list_of_texts(value: Any) -> bool:
    items = list(value.values()) if isinstance(value, dict) else value
    return isinstance(items, list) and len(items) > 1 and all(type(item) is str for item in items)
