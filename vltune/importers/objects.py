"""Validates a row's `objects`, and converts its boxes to pixels of the upright image."""

import math
from typing import Any

from vltune.data.boxes import OVERSHOOT, as_corners, count_placeholders, rescaled, texts_of
from vltune.data.images import upright_size
from vltune.data.samples import Box, Objects, Sample
from vltune.errors import BadRow

SHAPE = '`objects` must be {"ref": [names], "bbox": [[x1, y1, x2, y2], ...]}'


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
