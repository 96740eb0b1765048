"""Scores of boxes and points, from lines of predictions.jsonl."""

import math
from typing import Any

import numpy as np

from vltune.data import coordinates
from vltune.data.coordinates import Detection
from vltune.scores import metrics

NEAR = 0.05  # a point scores a half when it is off by this fraction of its image's diagonal
THRESHOLDS = np.linspace(0.5, 0.95, 10)  # of the overlap, in mAP
RECALLS = np.linspace(0, 1, 101)
FEWEST_IMAGES = 10  # of a typical label, for a confidence interval


def plain_label(label: str | None) -> str | None:
    return label and " ".join(metrics.composed(label).lower().split())


def things_of(record: dict[str, Any], prefix: str = "") -> list[Detection]:
    """The boxes and points of a line's answer, or with the prefix `reference_` the right ones."""
    in_text = coordinates.things_in(record.get("reference" if prefix else "prediction") or "")
    things: list[Detection] = []
    for key, labels_key, size in (("boxes", "box_labels", 4), ("points", "point_labels", 2)):
        own = record.get(prefix + key) or []
        labels = record.get(prefix + labels_key)
        labels = labels or [thing.label for thing in in_text if len(thing.box) == size]
        if len(labels) != len(own):
            labels = [None] * len(own)
        things += map(Detection, map(plain_label, labels), own)
    return things


def overlaps(ours: np.ndarray, theirs: np.ndarray, are_crowds: bool = False) -> np.ndarray:
    """(ours, theirs): the intersection of two boxes over their union, or in a crowd over ours."""
    a, b = ours.reshape(-1, 1, 4), theirs.reshape(1, -1, 4)
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    both = sides.clip(0).prod(-1)
    whole = (a[..., 2:] - a[..., :2]).prod(-1)
    if not are_crowds:
        whole = whole + (b[..., 2:] - b[..., :2]).prod(-1) - both
    return both / whole.clip(1e-9)


def in_a_crowd(thing: Detection, record: dict[str, Any]) -> float:
    """How much of a box lies in one crowd of its label. There it is neither right nor wrong."""
    crowds = [box for label, box in record.get("crowds", ()) if plain_label(label) == thing.label]
    if len(thing.box) != 4 or not crowds:
        return 0.0
    return overlaps(np.array(thing.box), np.array(crowds), are_crowds=True).max()


def iou(record: dict[str, Any]) -> float:
    """The mean overlap of boxes that are paired best first. One without a partner counts as 0.

    Where the right box has a label, only one with that label can be its partner.
    """
    found, wanted = things_of(record), things_of(record, "reference_")
    total = 0.0
    partnered = set()
    for size in (4, 2):
        ours = [thing for thing in found if len(thing.box) == size]
        theirs = [thing for thing in wanted if len(thing.box) == size]
        if not (ours and theirs):
            continue
        a, b = (np.array([thing.box for thing in own], dtype=float) for own in (ours, theirs))
        if size == 4:
            scores = overlaps(a, b)
        else:
            radius = NEAR * math.hypot(*record.get("image_size", (1000, 1000)))
            scores = (1 - np.linalg.norm(a[:, None] - b[None], axis=-1) / (2 * radius)).clip(0)

        names = np.array([thing.label or "" for thing in ours])
        right_names = np.array([thing.label or "" for thing in theirs])
        scores = scores * ((names[:, None] == right_names) | (right_names == ""))
        for pair in metrics.paired(scores):
            total += scores[pair]
            if scores[pair] > 0:
                partnered.add(id(ours[pair[0]]))

    found = [own for own in found if id(own) in partnered or in_a_crowd(own, record) < 0.5]
    return float(total / max(len(found), len(wanted))) if found or wanted else 1.0


def matches(ours: list[Detection], theirs: list[Detection], record: dict[str, Any]) -> np.ndarray:
    """(3, thresholds), for one label on one image: the right, the wrong and the wanted boxes.

    As in COCO, each box in turn takes the free one that it overlaps most.
    """
    counts = np.zeros((3, len(THRESHOLDS)))
    counts[2] = len(theirs)
    a, b = (np.array([own.box for own in some], dtype=float) for some in (ours, theirs))
    table = overlaps(a, b)
    is_free = np.ones((len(THRESHOLDS), len(theirs)), dtype=bool)
    for thing, row in zip(ours, table, strict=True):
        offers = row * is_free  # (thresholds, theirs)
        is_right = offers.max(1, initial=0) >= THRESHOLDS
        if is_right.any():
            is_free[is_right, offers.argmax(1)[is_right]] = False
        counts[0] += is_right
        counts[1] += ~is_right & (in_a_crowd(thing, record) < THRESHOLDS)
    return counts


class MeanAveragePrecision:
    """COCO's mAP for boxes that all have one confidence, so that no order ranks them.

    The precision-recall curve of a label is then one step: its precision, up to its recall.
    """

    def __init__(self, records: dict[int, dict[str, Any]]) -> None:
        numbers: dict[str | None, int] = {}  # of the labels
        places, labels, found = [], [], []
        for place, record in records.items():
            ours = [thing for thing in things_of(record) if len(thing.box) == 4]
            theirs = [thing for thing in things_of(record, "reference_") if len(thing.box) == 4]
            if theirs and not any(thing.label for thing in theirs):
                ours = [thing._replace(label=None) for thing in ours]
            for label in {thing.label for thing in ours + theirs}:
                own = [[thing for thing in some if thing.label == label] for some in (ours, theirs)]
                places.append(place)
                labels.append(numbers.setdefault(label, len(numbers)))
                found.append(matches(own[0], own[1], record))
        self.places = np.array(places, dtype=int)
        self.counts = np.array(found).reshape(-1, 3 * len(THRESHOLDS))
        self.of_label = np.arange(len(numbers))[:, None] == np.array(labels)  # (labels, entries)

        # A mean over labels that have few images is biased, so that no interval around it covers.
        images = self.of_label @ (self.counts[:, -1] > 0).astype(int)
        self.is_biased = not images.any() or np.median(images[images > 0]) < FEWEST_IMAGES

    def __call__(self, times: np.ndarray) -> float:
        sums = ((self.of_label * times[self.places]) @ self.counts).reshape(-1, 3, len(THRESHOLDS))
        right, wrong, wanted = sums[sums[:, 2, 0] > 0].transpose(1, 0, 2)
        reached = RECALLS.searchsorted(right / wanted, "right") / len(RECALLS)
        return float((reached * right / (right + wrong).clip(1)).mean()) if len(right) else 0.0
