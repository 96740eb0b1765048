"""Detection metrics (IoU and mAP) for the boxes and points in predictions.jsonl."""

import math
from typing import Any

import numpy as np

from vltune.data import coordinates
from vltune.data.coordinates import Detection
from vltune.scores import metrics

NEAR = 0.05  # a point scores 0.5 when it is off by this fraction of the image diagonal
THRESHOLDS = np.linspace(0.5, 0.95, 10)  # the IoU thresholds of mAP
RECALLS = np.linspace(0, 1, 101)
FEWEST_IMAGES = 10  # that the median label needs for mAP to get a confidence interval


def plain_label(label: str | None) -> str | None:
    return label and " ".join(metrics.composed(label).lower().split())


def things_of(record: dict[str, Any], prefix: str = "") -> list[Detection]:
    """Return a record's predicted boxes and points, or with prefix `reference_` the true ones."""
    in_text = coordinates.things_in(record.get("reference" if prefix else "prediction") or "")
    detections: list[Detection] = []
    for key, labels_key, size in (("boxes", "box_labels", 4), ("points", "point_labels", 2)):
        shapes = record.get(prefix + key) or []
        labels = record.get(prefix + labels_key)
        labels = labels or [d.label for d in in_text if len(d.box) == size]
        if len(labels) != len(shapes):
            labels = [None] * len(shapes)
        detections += map(Detection, map(plain_label, labels), shapes)
    return detections


def overlaps(ours: np.ndarray, theirs: np.ndarray, are_crowds: bool = False) -> np.ndarray:
    """Return the (ours, theirs) IoU matrix. For crowds, divide by our box's area, as COCO does."""
    a, b = ours.reshape(-1, 1, 4), theirs.reshape(1, -1, 4)
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    intersection = sides.clip(0).prod(-1)
    union = (a[..., 2:] - a[..., :2]).prod(-1)
    if not are_crowds:
        union = union + (b[..., 2:] - b[..., :2]).prod(-1) - intersection
    return intersection / union.clip(1e-9)


def in_a_crowd(thing: Detection, record: dict[str, Any]) -> float:
    """Return the largest fraction of a box in a crowd region of its label, where it is ignored."""
    crowds = [box for label, box in record.get("crowds", ()) if plain_label(label) == thing.label]
    if len(thing.box) != 4 or not crowds:
        return 0.0
    return overlaps(np.array(thing.box), np.array(crowds), are_crowds=True).max()


def iou(record: dict[str, Any]) -> float:
    """Return the mean IoU of greedily matched boxes. An unmatched box counts as 0.

    A ground-truth box that has a label can only match a prediction with that label.
    """
    predicted, truth = things_of(record), things_of(record, "reference_")
    total = 0.0
    matched = set()
    for size in (4, 2):
        ours = [d for d in predicted if len(d.box) == size]
        theirs = [d for d in truth if len(d.box) == size]
        if not (ours and theirs):
            continue
        a, b = (np.array([d.box for d in side], dtype=float) for side in (ours, theirs))
        if size == 4:
            scores = overlaps(a, b)
        else:
            radius = NEAR * math.hypot(*record.get("image_size", (1000, 1000)))
            scores = (1 - np.linalg.norm(a[:, None] - b[None], axis=-1) / (2 * radius)).clip(0)

        names = np.array([d.label or "" for d in ours])
        true_names = np.array([d.label or "" for d in theirs])
        scores = scores * ((names[:, None] == true_names) | (true_names == ""))
        for pair in metrics.paired(scores):
            total += scores[pair]
            if scores[pair] > 0:
                matched.add(id(ours[pair[0]]))

    predicted = [d for d in predicted if id(d) in matched or in_a_crowd(d, record) < 0.5]
    return float(total / max(len(predicted), len(truth))) if predicted or truth else 1.0


def matches(ours: list[Detection], theirs: list[Detection], record: dict[str, Any]) -> np.ndarray:
    """Count true positives, false positives and true boxes, as (3, thresholds), for one label.

    As in COCO, each prediction in turn matches the unmatched true box with the highest IoU.
    """
    counts = np.zeros((3, len(THRESHOLDS)))
    counts[2] = len(theirs)
    a, b = (np.array([thing.box for thing in side], dtype=float) for side in (ours, theirs))
    ious = overlaps(a, b)
    is_free = np.ones((len(THRESHOLDS), len(theirs)), dtype=bool)
    for thing, row in zip(ours, ious, strict=True):
        free_ious = row * is_free  # (thresholds, theirs)
        is_match = free_ious.max(1, initial=0) >= THRESHOLDS
        if is_match.any():
            is_free[is_match, free_ious.argmax(1)[is_match]] = False
        counts[0] += is_match
        counts[1] += ~is_match & (in_a_crowd(thing, record) < THRESHOLDS)
    return counts


class MeanAveragePrecision:
    """COCO's mAP for generated boxes, which have no confidence scores to rank them by.

    A label's precision-recall curve is then a single step: its precision, up to its recall.
    """

    def __init__(self, records: dict[int, dict[str, Any]]) -> None:
        label_ids: dict[str | None, int] = {}
        places, labels, counts = [], [], []
        for place, record in records.items():
            ours = [thing for thing in things_of(record) if len(thing.box) == 4]
            theirs = [thing for thing in things_of(record, "reference_") if len(thing.box) == 4]
            if theirs and not any(thing.label for thing in theirs):
                ours = [thing._replace(label=None) for thing in ours]
            for label in {thing.label for thing in ours + theirs}:
                pair = [[d for d in side if d.label == label] for side in (ours, theirs)]
                places.append(place)
                labels.append(label_ids.setdefault(label, len(label_ids)))
                counts.append(matches(pair[0], pair[1], record))
        self.places = np.array(places, dtype=int)
        self.counts = np.array(counts).reshape(-1, 3 * len(THRESHOLDS))
        self.of_label = np.arange(len(label_ids))[:, None] == np.array(labels)  # (labels, entries)

        # With few images per label, mAP is biased and a confidence interval would undercover.
        images = self.of_label @ (self.counts[:, -1] > 0).astype(int)
        self.is_biased = not images.any() or np.median(images[images > 0]) < FEWEST_IMAGES

    def __call__(self, weights: np.ndarray) -> float:
        sums = (self.of_label * weights[self.places]) @ self.counts
        sums = sums.reshape(-1, 3, len(THRESHOLDS))
        tp, fp, positives = sums[sums[:, 2, 0] > 0].transpose(1, 0, 2)
        reached = RECALLS.searchsorted(tp / positives, "right") / len(RECALLS)
        return float((reached * tp / (tp + fp).clip(1)).mean()) if len(tp) else 0.0
