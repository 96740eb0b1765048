"""Bounding boxes, and their conversion from pixels to a model's text format.

Pixels are those of the image after EXIF rotation. A "box" with two numbers is a point.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from vltune.data.samples import Box, Sample

Scale = Callable[[int, int], tuple[int, int]]  # maps an image's size to the coordinate range
Group = tuple[str | None, list[list[int]]]  # a name, if there is one, and the boxes that follow it

RUN = "(?:<ref-object>|<bbox>)++"  # consecutive placeholders
IN_JSON = re.compile(rf'"<bbox>"|{RUN}|\\[^<]|["{{}}\[\]]')  # placeholders and JSON syntax
OPENS_JSON = re.compile(r'[{\[]\s*+"')
OVERSHOOT = 0.02  # the fraction of a side by which a box may cross the edge, as in rounded exports


SPEAKS_OF_BOXES = re.compile(r"<\|box_start\|>|<box>|<point>|bbox_2d|point_2d")


class Detection(NamedTuple):
    label: str | None
    box: list[float]  # two numbers are a point


class Detections(NamedTuple):
    """Boxes and points, each with its label or None."""

    things: tuple[Detection, ...] = ()

    @property
    def boxes(self) -> list[list[float]]:
        return [thing.box for thing in self.things if len(thing.box) == 4]

    @property
    def points(self) -> list[list[float]]:
        return [thing.box for thing in self.things if len(thing.box) == 2]

    @property
    def box_labels(self) -> list[str | None]:
        return [thing.label for thing in self.things if len(thing.box) == 4]

    @property
    def point_labels(self) -> list[str | None]:
        return [thing.label for thing in self.things if len(thing.box) == 2]

    def as_record(self, prefix: str = "") -> dict[str, Any]:
        """The boxes and points as fields for a line of predictions.jsonl."""
        record: dict[str, Any] = {}
        if self.boxes:
            record |= {"boxes": self.boxes, "box_labels": self.box_labels}
        if self.points:
            record |= {"points": self.points, "point_labels": self.point_labels}
        return {prefix + key: value for key, value in record.items()}


def thousandths(width: int, height: int) -> tuple[int, int]:
    """The coordinate range of most models: 0 to 1000 on each axis, for any image size."""
    return 1000, 1000


def rescaled(box: Sequence[float], old: tuple[int, int], new: tuple[int, int]) -> list[float]:
    return [number / old[axis % 2] * new[axis % 2] for axis, number in enumerate(box)]


def to_model(box: Sequence[float], size: tuple[int, int], scale: Scale) -> list[int]:
    return [round(number) for number in rescaled(box, size, scale(*size))]


def as_corners(box: Sequence[float], box_format: str | None) -> Box:
    if len(box) != 4 or box_format in (None, "xyxy"):
        return tuple(box)
    x, y, width, height = box
    if box_format == "cxcywh":
        x, y = x - width / 2, y - height / 2
    return x, y, x + width, y + height


# ------------------------------------------------------------------------------------- placeholders


def count_placeholders(text: str) -> tuple[int, int]:
    """Count <ref-object> and <bbox>. If the text has a </bbox>, its <bbox> tags are literal."""
    return text.count("<ref-object>"), 0 if "</bbox>" in text else text.count("<bbox>")


def texts_of(sample: Sample) -> list[str]:
    """All texts that may contain placeholders, in the order in which they are filled."""
    blanks = [""] * len(sample.turns)
    turns = zip(sample.thoughts or blanks, sample.turns, sample.calls or blanks, strict=True)
    return [text for thought, turn, calls in turns for text in (thought, turn.content, calls)]


def has_placeholders(sample: Sample) -> bool:
    return any(text and count_placeholders(text) != (0, 0) for text in texts_of(sample))


# ------------------------------------------------------------------------------------ writing boxes


def as_qwen_json(groups: list[Group]) -> str:
    """The JSON format that Qwen2.5-VL and later models were trained on."""
    if not any(boxes for _, boxes in groups):
        return ", ".join(str(name) for name, _ in groups)  # names alone, as in a question
    objects = []
    for name, boxes in groups:
        label = {} if name is None else {"label": name}
        objects += [{"bbox_2d" if len(box) == 4 else "point_2d": box, **label} for box in boxes]
    return json.dumps(objects, ensure_ascii=False)


def fill_text(
    text: str, take: Callable[[str], list[Group]], write: Callable[[list[Group]], str]
) -> str:
    """Fill the placeholders in a text. Inside JSON, a single one becomes a bare JSON value."""
    has_literal_tags = "</bbox>" in text
    depth, is_quoted = 0, False

    def spell(match: re.Match[str]) -> str:
        nonlocal depth, is_quoted
        token = match[0]
        if "<" not in token:
            if depth and token == '"':
                is_quoted = not is_quoted
            elif token in "{[" and not is_quoted:
                depth += bool(depth or OPENS_JSON.match(text, match.start()))
            elif token in "}]" and not is_quoted:
                depth = max(0, depth - 1)
            return token
        if has_literal_tags and "<bbox>" in token:
            return token

        groups = take(token)
        name, boxes = groups[0]
        preceding = text[max(0, match.start() - 9) : match.start()]
        is_a_value = depth or preceding.rstrip().endswith('":')
        if is_a_value and token.strip('"') == "<bbox>":
            return json.dumps(boxes[0])
        written = name if depth and token == "<ref-object>" else write(groups)
        if is_quoted:
            return json.dumps(written, ensure_ascii=False)[1:-1]
        return f'"{written}"' if token.startswith('"') else str(written)

    return IN_JSON.sub(spell, text) if any(count_placeholders(text)) else text


def fill(sample: Sample, write: Callable[[list[Group]], str], scale: Scale) -> Sample:
    """Fill a sample's placeholders. `write` formats consecutive ones in the model's syntax."""
    if not sample.objects:
        return sample
    objects = sample.objects
    names = iter(objects.names)
    placed = zip(objects.boxes, objects.images, strict=True)
    boxes = (to_model(box, objects.sizes[image], scale) for box, image in placed)

    def take(run: str) -> list[Group]:
        groups: list[Group] = []
        for placeholder in re.findall("<[^>]+>", run):
            if placeholder == "<ref-object>":
                groups.append((next(names), []))
            elif groups:
                groups[-1][1].append(next(boxes))
            else:
                groups.append((None, [next(boxes)]))
        return groups

    texts = [fill_text(text, take, write) for text in texts_of(sample)]
    contents = zip(sample.turns, texts[1::3], strict=True)
    turns = [turn._replace(content=content) for turn, content in contents]
    thoughts = tuple(texts[0::3]) if sample.thoughts else ()
    calls = tuple(texts[2::3]) if sample.calls else ()
    return replace(sample, turns=tuple(turns), thoughts=thoughts, calls=calls)
