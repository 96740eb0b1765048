"""Scores of boxes and points, from lines of predictions.jsonl."""

import io
import math
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np

from vltune.data import coordinates
from vltune.data.coordinates import Detection
from vltune.errors import require
from vltune.scores import metrics

NEAR = 0.05  # a point scores a half when it is off by this fraction of its image's diagonal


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
        plain = [label and " ".join(label.lower().split()) for label in labels]
        things += map(Detection, plain, own)
    return things


def is_about_locating(record: dict[str, Any]) -> bool:
    """Whether a line has right boxes or points, if only an empty list of them."""
    is_empty_list = str(record.get("reference")).strip() == "[]"
    return "reference_boxes" in record or "reference_points" in record or is_empty_list


def overlaps(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """(ours, theirs): the intersection of each two boxes over their union."""
    a, b = ours[:, None], theirs[None]
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    both = sides.clip(0).prod(-1)
    either = (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1) - both
    return both / either.clip(1e-9)


def iou(record: dict[str, Any]) -> float:
    """The mean overlap of boxes that are paired best first. One without a partner counts as 0.

    Where the right box has a label, only one with that label can be its partner.
    """
    found, wanted = things_of(record), things_of(record, "reference_")
    total = 0.0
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
        total += sum(scores[pair] for pair in metrics.paired(scores))
    return float(total / max(len(found), len(wanted))) if found or wanted else 1.0


def mean_average_precision(records: Sequence[dict[str, Any]]) -> float:
    """COCO's mAP, by pycocotools. Each line is an image, and all boxes have one score."""
    coco = require("pycocotools", "pycocotools.coco")
    evaluation = require("pycocotools", "pycocotools.cocoeval")
    categories: dict[object, int] = {}

    def as_coco(prefix: str) -> Any:
        annotations: list[dict[str, Any]] = []
        for image, record in enumerate(records):
            has_labels = any(thing.label for thing in things_of(record, "reference_"))
            for label, box in things_of(record, prefix):
                if len(box) == 4:
                    left, top, width, height = box[0], box[1], box[2] - box[0], box[3] - box[1]
                    name = label if has_labels or not record.get("reference_boxes") else None
                    annotations.append(
                        {
                            "id": len(annotations) + 1,
                            "image_id": image,
                            "category_id": categories.setdefault(name, len(categories)),
                            "bbox": [left, top, width, height],
                            "area": width * height,
                            "iscrowd": 0,
                            "score": 1.0,
                        }
                    )
        made = coco.COCO()
        made.dataset = {
            "images": [{"id": image} for image in range(len(records))],
            "categories": [{"id": number} for number in categories.values()],
            "annotations": annotations,
        }
        made.createIndex()
        return made

    with redirect_stdout(io.StringIO()):  # it reports every step
        judge = evaluation.COCOeval(as_coco("reference_"), as_coco(""), "bbox")
        judge.evaluate()
        judge.accumulate()
        judge.summarize()
    return max(0.0, float(judge.stats[0]))
