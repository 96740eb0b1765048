"""Validates a row's bounding boxes, and converts them from pixels to a model's text format.

Pixels are those of the image after EXIF rotation. A "box" with two numbers is a point.
"""

import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from vltune.data.images import upright_size
from vltune.data.samples import Box, Objects, Sample
from vltune.errors import BadRow

Scale = Callable[[int, int], tuple[int, int]]  # maps an image's size to the coordinate range
Group = tuple[str | None, list[list[int]]]  # a name, if there is one, and the boxes that follow it

RUN = "(?:<ref-object>|<bbox>)++"  # consecutive placeholders
IN_JSON = re.compile(rf'"<bbox>"|{RUN}|\\[^<]|["{{}}\[\]]')  # placeholders and JSON syntax
OPENS_JSON = re.compile(r'[{\[]\s*+"')
SHAPE = '`objects` must be {"ref": [names], "bbox": [[x1, y1, x2, y2], ...]}'
OVERSHOOT = 0.02  # the fraction of a side by which a box may cross the edge, as in rounded exports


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


# -------------------------------------------------------------------------------- reading `objects`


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


def inside(box: Box, size: tuple[int, int], box_format: str | None = None) -> Box:
    """Validate a box, and clip it to the image if it crosses an edge only slightly."""
    if len(box) not in (2, 4) or not all(map(math.isfinite, box)):
        raise BadRow(SHAPE)
    sides = [size[axis % 2] for axis in range(len(box))]
    clipped = tuple(float(min(max(n, 0), side)) for n, side in zip(box, sides, strict=True))

    excess = zip(box, clipped, sides, strict=True)
    is_outside = any(abs(old - new) > max(1, OVERSHOOT * side) for old, new, side in excess)
    is_empty = len(box) == 4 and not (clipped[0] < clipped[2] and clipped[1] < clipped[3])
    if is_outside or is_empty:
        fix = "use [left, top, right, bottom] in pixels, or set --box-format"
        if box_format:
            fix = f"it was read as {box_format}, so correct that or the box"
        raise BadRow(
            f"a box in `objects` is empty or outside its image: {list(box)} in {size[0]} x "
            f"{size[1]}; {fix}"
        )
    return clipped


def in_pixels(box: Box, stated: Any, size: tuple[int, int]) -> Box:
    """Rescale a box from the image size that the annotations state to the actual image size."""
    if not stated:
        return box
    if stated == "fractions":
        return tuple(round(number, 2) for number in rescaled(box, (1, 1), size))
    width, height = (round(float(side)) for side in stated)
    if not math.isclose(width / height, size[0] / size[1], rel_tol=0.02):
        raise BadRow(
            f"the boxes are for a {width} x {height} image, but after EXIF rotation this one is "
            f"{size[0]} x {size[1]}; annotate the image as it is displayed"
        )
    return box if (width, height) == size else tuple(rescaled(box, (width, height), size))


def read_objects(value: Any, sample: Sample, box_format: str | None = None) -> Objects:
    """Check a row's `objects` against its placeholders and its images."""
    if not isinstance(value, dict):
        raise BadRow(f"{SHAPE}, to fill <ref-object> and <bbox>")
    if value.get("bbox_type", "real") != "real":
        raise BadRow("`objects` has an unsupported bbox_type; remove it and write boxes in pixels")
    names = value.get("ref") or []
    names = (names,) if isinstance(names, str) else tuple(map(str, names))
    try:
        boxes = [tuple(float(number) for number in box) for box in value.get("bbox") or []]
        images = tuple(int(number) for number in value.get("image_id") or [0] * len(boxes))
    except (TypeError, ValueError):
        raise BadRow(SHAPE) from None

    # A row with no answer yet may have extra names and boxes, which are its ground truth.
    counts = [count_placeholders(text) for text in texts_of(sample)]
    name_slots, box_slots = map(sum, zip(*counts, strict=True))
    too_few = len(names) < name_slots or len(boxes) < box_slots
    too_many = len(names) > name_slots or len(boxes) > box_slots
    if too_few or (too_many and any(texts_of(sample)[-2:])):
        raise BadRow(
            f"`objects` has {len(names)} names and {len(boxes)} boxes, "
            f"for {name_slots} <ref-object> and {box_slots} <bbox>"
        )
    if len(sample.images) > 1 and boxes and not value.get("image_id"):
        raise BadRow("`objects` must say which image each box is on; add image_id, counted from 0")
    if len(images) != len(boxes) or not set(images) <= set(range(len(sample.images))):
        raise BadRow("a box in `objects` refers to an image that the row lacks; check its image_id")

    # Coordinates are in the image's pixels, unless they are normalised or `size` is stated.
    box_format = value.get("format") or box_format
    stated = value.get("size")
    numbers = [number for box in boxes for number in box]
    if not stated and numbers and max(numbers) <= 1 and any(number % 1 for number in numbers):
        if not box_format:
            fix = "write the boxes in pixels, or state their format with --box-format"
            raise BadRow(f"`objects` has coordinates that are normalised to [0, 1]; {fix}")
        stated = "fractions"

    sizes = tuple(upright_size(path) for path in sample.images)
    kept = tuple(
        inside(
            in_pixels(as_corners(box, box_format), stated, sizes[image]), sizes[image], box_format
        )
        for box, image in zip(boxes, images, strict=True)
    )
    before_last_answer = sum(count for _, count in counts[:-2])
    return Objects(names, kept, images, sizes, len(boxes) - before_last_answer)


def read_crowds(value: dict[str, Any], sample: Sample) -> tuple[tuple[str, Box], ...]:
    """The `crowds` in a row's `objects`, each a label and a box on the row's last image."""
    size = upright_size(sample.images[-1])
    crowds = []
    for label, box in value["crowds"]:
        corners = as_corners([float(number) for number in box], value.get("format"))
        crowds.append((str(label), tuple(in_pixels(corners, value.get("size"), size))))
    return tuple(crowds)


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
