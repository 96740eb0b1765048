"""Parses bounding boxes and points from text, whether a model generated it or the data has it."""

import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

from vltune.data import boxes
from vltune.data.boxes import SPEAKS_OF_BOXES, Detection, Detections, Scale
from vltune.data.images import upright_size
from vltune.data.samples import Objects, Sample
from vltune.errors import BadRow, fail
from vltune.ranks import warn_once

NUMBER = r"\s*+-?\d{1,9}(?:\.\d++)?\s*+"
PAIR = f"{NUMBER},{NUMBER}"
BOX = rf"\({PAIR}\),\s*\({PAIR}\)|\[{PAIR},{PAIR}\]"
POINT = rf"\({PAIR}\)|\[{PAIR}\]"
NAME = r"<\|object_ref_start\|>(.{0,300}?)<\|object_ref_end\|>|<ref>(.{0,300}?)</ref>"
MENTION = re.compile(f"{NAME}|({BOX})|({POINT})")
LABEL = re.compile(r'"(?:label|name|class|category)"\s*:\s*("(?:[^"\\]|\\.)*")')

# Coordinates in the user's own JSON schema. In a tool call, that JSON may be inside a string.
UNDER_A_KEY = re.compile(
    r'(?:box(?:es)?|points?|coordinates?|coords?|polygons?|quad|position)\\?"\s*+:\s*+'
    r"(\[[-\d\s.,\[\]]*+)",
    re.IGNORECASE,
)
X_AND_Y = re.compile(rf'"x\\?"\s*+:({NUMBER}),\s*+\\?"y\\?"\s*+:({NUMBER})')


def things_in(text: str) -> list[Detection]:
    """Parse the boxes and points in a text, in any model's syntax, without rescaling them."""
    detections = []
    name = None
    for part in re.split(r"(?=\{)|(?<=\})", text):  # a JSON object's label applies to its boxes
        label = None
        if part.startswith("{") and (stated := LABEL.search(part)):
            with suppress(ValueError):
                label = json.loads(stated[1])

        for match in MENTION.finditer(part):
            if numbers := match[3] or match[4]:
                detections.append(Detection(label or name, numbers_in(numbers)))
            else:
                name = match[1] or match[2]
    return detections


def numbers_in(text: str) -> list[float]:
    return [float(number) for number in re.findall(r"-?\d+(?:\.\d+)?", text)]


def find(text: str, sample: Sample, scale: Scale, is_expected: bool) -> Detections:
    """The boxes and points in a model's answer, converted to pixels of the original image."""
    objects = sample.objects
    if not (sample.images and (objects or is_expected or SPEAKS_OF_BOXES.search(text))):
        return Detections()

    # With several images, box k is on the same image as ground-truth box k, or else on the last.
    on_images = [len(sample.images) - 1]
    if objects and objects.images:
        on_images = list(objects.images[-max(1, objects.in_last_answer) :])

    # Even if the images were shuffled, these are the sizes that the ground-truth boxes refer to.
    sizes = objects.sizes if objects else [upright_size(path) for path in sample.images]

    detections = []
    for index, (label, box) in enumerate(things_in(text)):
        size = sizes[on_images[min(index, len(on_images) - 1)]]
        box = [round(number, 2) for number in boxes.rescaled(box, scale(*size), size)]
        if len(box) == 4:
            (left, right), (top, bottom) = sorted(box[0::2]), sorted(box[1::2])
            box = [left, top, right, bottom]
        detections.append(Detection(label, box))
    return Detections(tuple(detections))


def right_answer(sample: Sample) -> Detections | None:
    """The ground-truth boxes of a filled sample's last answer, or None if it is no box task."""
    objects = sample.objects
    if not objects or (objects.boxes and not objects.in_last_answer):
        return None
    exact = [list(box) for box in objects.boxes[len(objects.boxes) - objects.in_last_answer :]]
    labels = [thing.label for thing in things_in(sample.turns[-1].content)]
    if 0 < len(labels) < len(exact):  # the other boxes are in the reasoning
        exact = exact[-len(labels) :]
    if len(labels) != len(exact):
        labels = [None] * len(exact)
    return Detections(tuple(map(Detection, labels, exact)))


# ------------------------------------------------------------------------------ literal coordinates


def coordinates_in(text: str, is_a_call: bool) -> list[list[float]]:
    """The boxes and points in a text. A flat list of polygon vertices is split into points."""
    if SPEAKS_OF_BOXES.search(text):
        return [thing.box for thing in things_in(text)]
    lists = [part for found in UNDER_A_KEY.findall(text) for part in found.split("]")]
    lists += map(",".join, X_AND_Y.findall(text) if is_a_call or '"coordinates"' in text else [])

    found = []
    for numbers in map(numbers_in, lists):
        size = 4 if len(numbers) == 4 else 2
        if len(numbers) % 2 == 0:
            found += [numbers[start : start + size] for start in range(0, len(numbers), size)]
    return found


def typed_in(samples: Iterable[Sample]) -> Iterator[tuple[Sample, list[float], tuple[int, int]]]:
    """Yield each literal box in a row's text, with the image size, if the row has only one size."""
    for sample in samples:
        texts = [turn.content for turn in sample.turns if turn.role != "tool"]
        found = [box for text in texts if "," in text for box in coordinates_in(text, False)]
        found += [box for calls in sample.calls for box in coordinates_in(calls, True)]
        with suppress(BadRow):
            sizes = set(map(upright_size, sample.images)) if found else set()
            if len(sizes) == 1:
                yield from ((sample, box, min(sizes)) for box in found)


def with_typed_boxes(sample: Sample, scale: Scale) -> Sample:
    """Copy the literal boxes in the last answer into `objects`, so that they are scored."""
    if sample.objects:
        return sample
    with suppress(BadRow):  # its row will be skipped
        if typed := find(sample.turns[-1].content, sample, scale, is_expected=False).things:
            found = tuple(tuple(thing.box) for thing in typed)
            on_images = (len(sample.images) - 1,) * len(found)
            sizes = tuple(map(upright_size, sample.images))
            return replace(sample, objects=Objects((), found, on_images, sizes, len(found)))
    return sample


def require_scale(samples: Iterable[Sample], scale: Scale) -> None:
    """Literal coordinates are never rescaled, so check that they fit the model's range."""
    typed = list(itertools.islice(typed_in(samples), 2000))
    if not typed:
        return

    def reach(box: list[float], size: tuple[int, int]) -> float:
        return max(boxes.rescaled(box, size, (1, 1)))

    def refuse(sample: Sample, box: list[float], size: tuple[int, int], problem: str) -> NoReturn:
        width, height = scale(*size)
        fail(
            f"{sample.file}, row {sample.row}: the coordinates {box} in the text {problem}. For "
            f"this image, the model uses x up to {width} and y up to {height}.\nWrite <bbox>, "
            "with pixel values in `objects`; or if they are correct, pass --no-check-coordinates"
        )

    for sample, box, size in typed:
        if reach(box, scale(*size)) > 1 + boxes.OVERSHOOT:
            refuse(sample, box, size, "are too large")
    if all(max(box) <= 1 for _, box, _ in typed) and any(n % 1 for _, b, _ in typed for n in b):
        refuse(*typed[0], "are normalised to [0, 1]")

    # If the model's range exceeds the image size, correct boxes are unlikely to all fit that size.
    probability = 1.0
    for _, _, size in typed:
        probability *= math.prod(
            min(1, fraction) for fraction in boxes.rescaled(size, scale(*size), (1, 1))
        )
    furthest = max(reach(box, size) for _, box, size in typed)
    if probability < 0.05 and 0.5 < furthest <= 1 + boxes.OVERSHOOT:
        refuse(*typed[0], "look like pixels, as do all the others")

    if any(scale(*size) not in (size, (1000, 1000)) for _, _, size in typed):
        warn_once(
            "a row has coordinates in its text, but this model uses pixels of the resized image; "
            "put the boxes in `objects`, so that they are rescaled with the image"
        )
