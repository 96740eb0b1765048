"""Rows of which a part would be lost. Each refusal names the column, and the cure."""

import re
import shlex
from collections.abc import Collection
from typing import Any

from vltune.data import boxes, choices
from vltune.data.columns import Fields, is_blank, is_pair, plain_name
from vltune.data.images import VIDEO_TYPES, is_base64, is_image_name
from vltune.data.samples import NO_PLACE_FOR_REASONING, Sample
from vltune.data.turns import decoded
from vltune.errors import BadRow, fail

SOUND_TYPES = (".wav", ".mp3", ".flac", ".ogg", ".m4a", ".aac", ".opus")


ABOUT_A_FILE = re.compile(r"(^|_)(id|url|path|file|filename|date|time|license|split)s?$")


def refuse_the_unseen(row: Fields, sample: Sample, reads: Collection[str]) -> None:
    """Refuse a row that speaks of something which the model would not get."""
    asked = "".join(turn.content for turn in sample.turns if turn.role == "user")
    has_marker = {
        kind: f"<{kind}>" in asked and f"</{kind}>" not in asked for kind in ("video", "audio")
    }
    if has_marker["audio"] or not is_blank(row.peek("audio")):
        raise BadRow(
            "the row has a sound (`audio`), which no script takes; "
            "leave it out, or if the answer does not need it, give --columns audio=none"
        )
    if (has_marker["video"] or sample.videos) and "videos" not in reads:
        raise BadRow("the row has a `video`, which this script does not take; use train_qwen3vl.py")
    if has_marker["video"] and not sample.videos:
        raise BadRow("a <video> marker has no file; list it under `videos`")
    if (sample.tools or sample.calls) and "tools" not in reads:
        raise BadRow(
            "the row has `tools` or tool calls, which this script does not take; use "
            "train_qwen3vl.py, or if the answer does not need them, give --columns tools=none"
        )
    if sample.thoughts and "reasoning" not in reads:
        raise BadRow(NO_PLACE_FOR_REASONING)
    if boxes.has_placeholders(sample) and "objects" not in reads:
        raise BadRow(
            "the row has boxes or points (`objects`), which this script does not take; "
            "use a Qwen script or InternVL's"
        )
    if not sample.media:
        for key in row.unused():
            if names_a_file(row.record[key]):
                raise BadRow(f"{key!r} names a file that would go unseen; try --columns image=NAME")


def names_a_file(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return any(map(names_a_file, value))
    text = str(value).rstrip("'\"]} ").lower()  # a table's cell may hold a list
    if text.startswith("data:image/") or is_base64(str(value)):
        return True
    return is_image_name(text) or text.endswith(VIDEO_TYPES + SOUND_TYPES)


def refuse_a_bad_answer(row: Fields, is_caption: bool) -> None:
    """KTO's files mark the answers to avoid. A `label` of 0 is a class."""
    mark = str(row.peek("good")).strip().lower()
    bad_marks = ["false"] if is_caption else ["false", "bad", "undesirable", "rejected"]
    if row.name("good") != "label":
        bad_marks += ["bad", "no", "0", "0.0", "-1"]
    if mark in bad_marks:
        raise BadRow(marked_as_bad(row.columns["good"]))
    if mark == "true":
        row.take("good")

    for what, bad in (("chosen", "false"), ("rejected", "true")):
        if what in row and not is_pair(row) and str(row.peek(what)).strip().lower() == bad:
            raise BadRow(marked_as_bad(row.columns[what], what))


def marked_as_bad(column: str, what: str = "good") -> str:
    return (
        f"`{column}` marks the answer as one to avoid, as in KTO data; "
        f"if it means something else, give --columns {what}=none"
    )


def why_no_answer(row: Fields) -> str:
    has_one = any(what in row for what in ("answer", "caption", "chosen", "messages"))
    others = [key for key in row.unused() if key not in row.columns.values()]
    if has_one or not others:
        return "empty answer"
    return f"no answer is known among the unused {others[:20]}; give --columns answer=NAME"


def refuse_a_lost_question(row: Fields, sample: Sample, answered: bool) -> None:
    """An unused column may hold the question, or the options that its answer points to."""
    unused = {key: row.record[key] for key in row.unused() if key not in row.columns.values()}
    question, answer = sample.turns[-2].content, sample.turns[-1].content
    is_open = "question" in row and "choices" not in {*row.used.values(), *row.turned_off}
    if is_open and (keys := choices.possible_options(question, answer, unused)):
        template = "".join(f"\\n{a}. {{{key}}}" for a, key in zip("ABCDEFGHIJ", keys, strict=False))
        cure = f"question='{{{row.columns['question']}}}{template}'"
        if not isinstance(decoded(unused[keys[0]]), str):
            cure = f"choices={shlex.quote(keys[0])}"
        raise BadRow(
            f"the answer {answer} may point to options in the unused {keys}; "
            f"give --columns {cure}, or if it does not, --columns choices=none"
        )

    if "question" in row or row.is_prompted:
        return
    for key, value in unused.items():
        is_text = type(value) is str and re.search(r"[^\W\d_]", value) and not names_a_file(value)
        if not is_text or ABOUT_A_FILE.search(plain_name(key)):
            continue
        # A row that is only to be answered often has notes to pass on.
        if answer or answered or len(value.split()) > 2 or re.search("[?？]", value):
            fail(
                f"a row has no question, and the unused column {key!r} (of {list(unused)[:20]}).\n"
                f"If that is its question, give --columns question={shlex.quote(key)}; "
                'else say what to ask, with --prompt "..."'
            )
