"""A row's boxes and points, from the pixels of its upright image to a model's own words.

Wherever this says box, two numbers in place of four are a point.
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

Scale = Callable[[int, int], tuple[int, int]]  # from an image's size to the range of its boxes
Group = tuple[str | None, list[list[int]]]  # a name, if there is one, and the boxes that follow it

RUN = "(?:<ref-object>|<bbox>)++"  # of placeholders
IN_JSON = re.compile(rf'"<bbox>"|{RUN}|\\[^<]|["{{}}\[\]]')  # and all that JSON is made of
OPENS_JSON = re.compile(r'[{\[]\s*+"')
SHAPE = '`objects` must be {"ref": [names], "bbox": [[x1, y1, x2, y2], ...]}'
OVERSHOOT = 0.02  # a box may pass an edge by this fraction of the side, as exported floats do


def thousandths(width: int, height: int) -> tuple[int, int]:
    """The scale of most models: 0 to 1000 on each axis, whatever the image's size."""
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
    """Of names and of boxes. A <bbox> that is closed again is a tag that the user typed."""
    return text.count("<ref-object>"), 0 if "</bbox>" in text else text.count("<bbox>")


def texts_of(sample: Sample) -> list[str]:
    """All that may hold placeholders, in the order in which they are filled."""
    nothing = [""] * len(sample.turns)
    turns = zip(sample.thoughts or nothing, sample.turns, sample.calls or nothing, strict=True)
    return [text for thought, turn, calls in turns for text in (thought, turn.content, calls)]


def has_placeholders(sample: Sample) -> bool:
    return any(text and count_placeholders(text) != (0, 0) for text in texts_of(sample))


def inside(box: Box, size: tuple[int, int]) -> Box:
    """A box, clipped if it passes an edge only slightly."""
    if len(box) not in (2, 4) or not all(map(math.isfinite, box)):
        raise BadRow(SHAPE)
    sides = [size[axis % 2] for axis in range(len(box))]
    clipped = tuple(float(min(max(n, 0), side)) for n, side in zip(box, sides, strict=True))

    excess = zip(box, clipped, sides, strict=True)
    is_outside = any(abs(old - new) > max(1, OVERSHOOT * side) for old, new, side in excess)
    is_empty = len(box) == 4 and not (clipped[0] < clipped[2] and clipped[1] < clipped[3])
    if is_outside or is_empty:
        raise BadRow(
            f"a box of `objects` is empty or outside its image: {list(box)} in {size[0]} x "
            f"{size[1]}; give left, top, right and bottom in pixels, or see --box-format"
        )
    return clipped


def in_pixels(box: Box, stated: Any, size: tuple[int, int]) -> Box:
    """From the size that its file states for an image, which may have been resized since."""
    if not stated:
        return box
    if stated == "fractions":
        return tuple(round(number, 2) for number in rescaled(box, (1, 1), size))
    width, height = (round(float(side)) for side in stated)
    if not math.isclose(width / height, size[0] / size[1], rel_tol=0.02):
        raise BadRow(
            f"its boxes are for an image of {width} x {height}, and upright this one is "
            f"{size[0]} x {size[1]}; label it as it is shown"
        )
    return box if (width, height) == size else tuple(rescaled(box, (width, height), size))


def read_objects(value: Any, sample: Sample, box_format: str | None = None) -> Objects:
    """Check a row's `objects` against its placeholders and its images."""
    if not isinstance(value, dict):
        raise BadRow(f"{SHAPE}, to fill <ref-object> and <bbox>")
    if value.get("bbox_type", "real") != "real":
        raise BadRow("`objects` has a bbox_type; give its boxes in pixels, and remove that")
    names = value.get("ref") or []
    names = (names,) if isinstance(names, str) else tuple(map(str, names))
    try:
        boxes = [tuple(float(number) for number in box) for box in value.get("bbox") or []]
        images = tuple(int(number) for number in value.get("image_id") or [0] * len(boxes))
    except (TypeError, ValueError):
        raise BadRow(SHAPE) from None

    # A row that is yet to be answered may have some to spare: those of the right answer.
    counts = [count_placeholders(text) for text in texts_of(sample)]
    name_places, box_places = map(sum, zip(*counts, strict=True))
    too_few = len(names) < name_places or len(boxes) < box_places
    too_many = len(names) > name_places or len(boxes) > box_places
    if too_few or (too_many and any(texts_of(sample)[-2:])):
        raise BadRow(
            f"`objects` has {len(names)} names and {len(boxes)} boxes, "
            f"for {name_places} <ref-object> and {box_places} <bbox>"
        )
    if len(sample.images) > 1 and boxes and not value.get("image_id"):
        raise BadRow("`objects` must say which image each box is on; add image_id, counted from 0")
    if len(images) != len(boxes) or not set(images) <= set(range(len(sample.images))):
        raise BadRow("`objects` has a box on an image that the row does not have; see its image_id")

    # They count in the upright image's pixels, unless the file gives another size or fractions.
    box_format = value.get("format") or box_format
    stated = value.get("size")
    numbers = [number for box in boxes for number in box]
    if not stated and numbers and max(numbers) <= 1 and any(number % 1 for number in numbers):
        if not box_format:
            cure = "give its boxes in pixels, or say what they are with --box-format"
            raise BadRow(f"`objects` has fractions of the image, from 0 to 1; {cure}")
        stated = "fractions"

    sizes = tuple(upright_size(path) for path in sample.images)
    kept = tuple(
        inside(in_pixels(as_corners(box, box_format), stated, sizes[image]), sizes[image])
        for box, image in zip(boxes, images, strict=True)
    )
    before_last_answer = sum(of_boxes for _, of_boxes in counts[:-2])
    return Objects(names, kept, images, sizes, len(boxes) - before_last_answer)


def read_crowds(value: dict[str, Any], sample: Sample) -> tuple[tuple[str, Box], ...]:
    """The `crowds` of a row's `objects`, each a label and a box on its last image."""
    size = upright_size(sample.images[-1])
    crowds = []
    for label, box in value["crowds"]:
        corners = as_corners([float(number) for number in box], value.get("format"))
        crowds.append((str(label), tuple(in_pixels(corners, value.get("size"), size))))
    return tuple(crowds)


# ------------------------------------------------------------------------------------- writing them


def as_qwen_json(groups: list[Group]) -> str:
    """The form that Qwen2.5-VL and its successors were trained on."""
    if not any(own_boxes for _, own_boxes in groups):
        return ", ".join(str(name) for name, _ in groups)  # names alone, as in a question
    objects = []
    for name, own_boxes in groups:
        label = {} if name is None else {"label": name}
        objects += [{"bbox_2d" if len(box) == 4 else "point_2d": box, **label} for box in own_boxes]
    return json.dumps(objects, ensure_ascii=False)


def fill_text(
    text: str, take: Callable[[str], list[Group]], write: Callable[[list[Group]], str]
) -> str:
    """Inside JSON that the user laid out, one placeholder stands for the bare value."""
    has_own_tags = "</bbox>" in text
    depth, is_quoted = 0, False

    def spell(match: re.Match[str]) -> str:
        nonlocal depth, is_quoted
        found = match[0]
        if "<" not in found:
            if depth and found == '"':
                is_quoted = not is_quoted
            elif found in "{[" and not is_quoted:
                depth += bool(depth or OPENS_JSON.match(text, match.start()))
            elif found in "}]" and not is_quoted:
                depth = max(0, depth - 1)
            return found
        if has_own_tags and "<bbox>" in found:
            return found

        groups = take(found)
        name, boxes = groups[0]
        is_a_value = depth or text[max(0, match.start() - 9) : match.start()].rstrip().endswith(
            '":'
        )
        if is_a_value and found.strip('"') == "<bbox>":
            return json.dumps(boxes[0])
        words = name if depth and found == "<ref-object>" else write(groups)
        if is_quoted:
            return json.dumps(words, ensure_ascii=False)[1:-1]
        return f'"{words}"' if found.startswith('"') else str(words)

    return IN_JSON.sub(spell, text) if any(count_placeholders(text)) else text


def fill(sample: Sample, write: Callable[[list[Group]], str], scale: Scale) -> Sample:
    """Put a sample's objects into its text. `write` spells a run of them the model's way."""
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
    turns = [
        turn._replace(content=own) for turn, own in zip(sample.turns, texts[1::3], strict=True)
    ]
    thoughts = tuple(texts[0::3]) if sample.thoughts else ()
    calls = tuple(texts[2::3]) if sample.calls else ()
    return replace(sample, turns=tuple(turns), thoughts=thoughts, calls=calls)
