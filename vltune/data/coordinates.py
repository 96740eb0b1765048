"""Boxes and points in text: those that a model writes, and those that a user has typed."""

import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

from vltune.data import boxes
from vltune.data.boxes import Scale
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
SPEAKS_OF_BOXES = re.compile(r"<\|box_start\|>|<box>|<point>|bbox_2d|point_2d")

# Coordinates in JSON of the user's own layout, which in a call may be inside a string.
UNDER_A_KEY = re.compile(
    r'(?:box(?:es)?|points?|coordinates?|coords?|polygons?|quad|position)\\?"\s*+:\s*+'
    r"(\[[-\d\s.,\[\]]*+)",
    re.IGNORECASE,
)
X_AND_Y = re.compile(rf'"x\\?"\s*+:({NUMBER}),\s*+\\?"y\\?"\s*+:({NUMBER})')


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
        """Its keys in a line of predictions.jsonl."""
        record: dict[str, Any] = {}
        if self.boxes:
            record |= {"boxes": self.boxes, "box_labels": self.box_labels}
        if self.points:
            record |= {"points": self.points, "point_labels": self.point_labels}
        return {prefix + key: value for key, value in record.items()}


def things_in(text: str) -> list[Detection]:
    """In any model's form, and in the text's own scale."""
    things = []
    name = None
    for part in re.split(r"(?=\{)|(?<=\})", text):  # a JSON object's label is that of its boxes
        label = None
        if part.startswith("{") and (stated := LABEL.search(part)):
            with suppress(ValueError):
                label = json.loads(stated[1])

        for match in MENTION.finditer(part):
            if numbers := match[3] or match[4]:
                things.append(Detection(label or name, numbers_in(numbers)))
            else:
                name = match[1] or match[2]
    return things


def numbers_in(text: str) -> list[float]:
    return [float(number) for number in re.findall(r"-?\d+(?:\.\d+)?", text)]


def find(text: str, sample: Sample, scale: Scale, is_expected: bool) -> Detections:
    """What a model's answer locates, in the pixels of the image that it is about."""
    objects = sample.objects
    if not (sample.images and (objects or is_expected or SPEAKS_OF_BOXES.search(text))):
        return Detections()

    # Among several images, the k-th box is on that of the right answer's k-th, or else the last.
    on_images = [len(sample.images) - 1]
    if objects and objects.images:
        on_images = list(objects.images[-max(1, objects.in_last_answer) :])

    # With shuffled images, these are still the sizes that the right boxes count in.
    sizes = objects.sizes if objects else [upright_size(path) for path in sample.images]

    things = []
    for place, (label, box) in enumerate(things_in(text)):
        size = sizes[on_images[min(place, len(on_images) - 1)]]
        box = [round(number, 2) for number in boxes.rescaled(box, scale(*size), size)]
        if len(box) == 4:
            (left, right), (top, bottom) = sorted(box[0::2]), sorted(box[1::2])
            box = [left, top, right, bottom]
        things.append(Detection(label, box))
    return Detections(tuple(things))


def right_answer(sample: Sample) -> Detections | None:
    """What a filled sample's last answer locates, or None if it is not about locating."""
    objects = sample.objects
    if not objects or (objects.boxes and not objects.in_last_answer):
        return None
    exact = [list(box) for box in objects.boxes[len(objects.boxes) - objects.in_last_answer :]]
    labels = [thing.label for thing in things_in(sample.turns[-1].content)]
    if 0 < len(labels) < len(exact):  # the others were in its thoughts
        exact = exact[-len(labels) :]
    if len(labels) != len(exact):
        labels = [None] * len(exact)
    return Detections(tuple(map(Detection, labels, exact)))


# -------------------------------------------------------------------------------- typed coordinates


def coordinates_in(text: str, is_a_call: bool) -> list[list[float]]:
    """Each box or point. A flat polygon is taken as its points."""
    if SPEAKS_OF_BOXES.search(text):
        return [thing.box for thing in things_in(text)]
    lists = [own for found in UNDER_A_KEY.findall(text) for own in found.split("]")]
    lists += map(",".join, X_AND_Y.findall(text) if is_a_call or '"coordinates"' in text else [])

    found = []
    for numbers in map(numbers_in, lists):
        size = 4 if len(numbers) == 4 else 2
        if len(numbers) % 2 == 0:
            found += [numbers[start : start + size] for start in range(0, len(numbers), size)]
    return found


def typed_in(samples: Iterable[Sample]) -> Iterator[tuple[Sample, list[float], tuple[int, int]]]:
    """Each box that is typed into a row whose images have one size, with that size."""
    for sample in samples:
        texts = [turn.content for turn in sample.turns if turn.role != "tool"]
        found = [box for text in texts if "," in text for box in coordinates_in(text, False)]
        found += [box for calls in sample.calls for box in coordinates_in(calls, True)]
        with suppress(BadRow):
            sizes = set(map(upright_size, sample.images)) if found else set()
            if len(sizes) == 1:
                yield from ((sample, box, min(sizes)) for box in found)


def with_typed_boxes(sample: Sample, scale: Scale) -> Sample:
    """With the boxes that are typed into its last answer as `objects`, so that they are scored."""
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
    """Typed coordinates are never changed, so they have to be in the model's scale already."""
    typed = list(itertools.islice(typed_in(samples), 2000))
    if not typed:
        return

    def reach(box: list[float], size: tuple[int, int]) -> float:
        return max(boxes.rescaled(box, size, (1, 1)))

    def refuse(sample: Sample, box: list[float], size: tuple[int, int], why: str) -> NoReturn:
        width, height = scale(*size)
        fail(
            f"{sample.file}, row {sample.row}: the typed coordinates {box} {why}, but on this "
            f"image the model counts up to {width} and {height}.\nWrite <bbox>, with the pixels "
            "under `objects`; or if they are right, give --no-check-coordinates"
        )

    for sample, box, size in typed:
        if reach(box, scale(*size)) > 1 + boxes.OVERSHOOT:
            refuse(sample, box, size, "are too large")
    if all(max(box) <= 1 for _, box, _ in typed) and any(n % 1 for _, b, _ in typed for n in b):
        refuse(*typed[0], "are fractions")

    # In a larger scale than the pixels', it would be a rare chance if all stayed within those.
    chance = 1.0
    for _, _, size in typed:
        chance *= math.prod(
            min(1, fraction) for fraction in boxes.rescaled(size, scale(*size), (1, 1))
        )
    furthest = max(reach(box, size) for _, box, size in typed)
    if chance < 0.05 and 0.5 < furthest <= 1 + boxes.OVERSHOOT:
        refuse(*typed[0], "and all others look like pixels")

    if any(scale(*size) not in (size, (1000, 1000)) for _, _, size in typed):
        warn_once(
            "an image with coordinates in its text is resized, and this model counts in pixels "
            "of the resized image; give the boxes as `objects`, which are scaled with it"
        )
