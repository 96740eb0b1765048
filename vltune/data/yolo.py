"""YOLO's data.yaml: folders of images, each with a text file of classes and fractional boxes."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vltune.data import boxes
from vltune.data.images import is_image_name
from vltune.errors import BadRow, fail
from vltune.files import open_text, read_settings

# No repeat gives back what it has taken, or a long line of numbers could be split in endless ways.
LABEL_LINES = re.compile(r"(\d++([ \t]++(?>[01]?\.\d++|\d++)(e-\d++)?+){4,}+\s*+)++")


def is_description(settings: Any) -> bool:
    return isinstance(settings, dict) and "names" in settings


def images_at(entry: str, starts: list[Path], file: Path) -> list[Path]:
    """A folder of images, or a list of them. Exports differ in where their paths start."""
    entry = entry.replace("\\", "/")
    places = [start / name for name in (entry, entry.removeprefix("../")) for start in starts]
    place = next((place for place in places if place.exists()), None)
    if place is None:
        fail(f"{file} names {entry}, which is not at {places[0]}; correct its `path`")
    if place.is_dir():
        return sorted(own for own in place.rglob("[!.]*") if is_image_name(own.name))
    with open_text(place) as listed:
        return [place.parent / line.strip().replace("\\", "/") for line in listed if line.strip()]


def label_file(image: Path) -> Path:
    """In labels/ beside the last images/ of its path, or else beside the image."""
    before, found, after = image.as_posix().rpartition("/images/")
    apart = Path(f"{before}/labels/{after}").with_suffix(".txt")
    return apart if found and apart.exists() else image.with_suffix(".txt")


def row_of(image: Path, names: dict[str, str], has_keypoints: bool) -> Any:
    """An image without a file of labels has nothing in it."""
    file = label_file(image)
    lines = []
    if file.exists():
        with open_text(file) as opened:
            lines = [line.split() for line in opened if line.strip()]

    labels, found = [], []
    for number, *values in lines:
        try:
            labels.append(names[str(int(float(number)))])
            x, y, *rest = box = [float(value) for value in values]
        except (KeyError, ValueError):
            return BadRow(f"{file} has a line that is not a class of `names` and its numbers")
        if len(rest) > 2 and len(rest) % 2 == 0 and not has_keypoints:  # an outline
            found.append([min(box[0::2]), min(box[1::2]), max(box[0::2]), max(box[1::2])])
        else:
            found.append(list(boxes.as_corners([x, y, *rest[:2]], "cxcywh")))
    objects = {"label": labels, "bbox": found, "format": "xyxy", "size": "fractions"}
    return {"image": str(image.absolute()), "objects": objects}


def read_records(file: Path) -> Iterator[tuple[str, int, Any, str]]:
    settings = read_settings(file)
    names = settings["names"]
    if isinstance(names, list):
        names = {str(number): name for number, name in enumerate(names)}
    if not isinstance(names, dict):
        fail(f"the `names` in {file} must list the classes")
    names = {number: name for number, name in names.items() if name}
    starts = [file.parent / (settings.get("path") or ""), file.parent]

    number = 0
    for split in ("train", "val", "test"):
        entries = settings.get(split) or []
        for entry in [entries] if isinstance(entries, str) else entries:
            is_absent = not any((own / entry.removeprefix("../")).exists() for own in starts)
            if split == "test" and is_absent:
                continue  # exports name it whether or not they have one
            images = images_at(entry, starts, file)
            if split == "train" and not any(label_file(image).exists() for image in images):
                fail(f"no image of {entry} has labels; they belong in labels/ beside images/")
            for image in images:
                number += 1
                yield str(file), number, row_of(image, names, "kpt_shape" in settings), split
