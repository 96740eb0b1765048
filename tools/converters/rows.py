"""What all conversions share: finding images, building boxes, and counting what was changed."""

import math
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from vltune.data import boxes
from vltune.data.images import is_image_name, upright_size
from vltune.data.samples import Skip
from vltune.errors import BadRow, fail, printable
from vltune.importers import listing
from vltune.importers.listing import bare_name, files_under
from vltune.importers.locate import find_image, image_folders

Row = dict[str, Any]
Rows = Iterator[Row | Skip]
Thing = tuple[str | None, Sequence[Any]]  # a label, and a box or a point in pixels

FOR_IMAGES = re.compile(f"imag|img|jpe?g|png|photo|pic|scan|{listing.SPLIT_WORDS}", re.IGNORECASE)

changes = Counter[str]()  # what was changed or left out within rows, which is printed at the end


def note(text: str) -> None:
    print(printable(text), file=sys.stderr)


def reason_for(error: Exception) -> str:
    return str(error) if isinstance(error, BadRow) else f"malformed annotation: {error!r}"


# -------------------------------------------------------------------------------------------- boxes


def as_objects(things: list[Thing], size: Sequence[Any] = (), box_format: Any = "xyxy") -> Row:
    """Build a row's `objects`. `size` is the size of the image when it was annotated."""
    labels = [label for label, _ in things if label is not None]
    if not all(labels):
        raise BadRow("an object has no label")
    bboxes = [[float(number) for number in box] for _, box in things]
    is_stated = size and all(side and float(side) for side in size)
    sides = [float(side) for side in size] if is_stated else []
    if not all(math.isfinite(number) for numbers in (*bboxes, sides) for number in numbers):
        raise BadRow("a coordinate is not a finite number")
    return {"label": labels, "bbox": bboxes, "format": box_format, "size": sides or None}


def clipped(row: Row) -> Row:
    """Clip a row's boxes to its image. A box with no part inside the image raises BadRow."""
    objects = row.get("objects")
    if not (objects and objects.get("format") and os.path.isabs(row["image"])):
        return row
    corners = [boxes.as_corners(box, objects["format"]) for box in objects["bbox"]]
    size = objects.get("size") or upright_size(str(row["image"]))
    if size == "fractions":
        size = 1, 1

    inside = []
    for box in corners:
        kept = tuple(min(max(number, 0.0), size[axis % 2]) for axis, number in enumerate(box))
        is_empty = len(box) == 4 and not (kept[0] < kept[2] and kept[1] < kept[3])
        if is_empty or (len(box) == 2 and math.dist(kept, box) > 1):
            raise BadRow(f"a box is empty or wholly outside its image: {list(box)}")
        inside.append(kept)

    count = sum(math.dist(old, new) > 1e-6 for old, new in zip(corners, inside, strict=True))
    if not count:
        return row
    changes["a box that passes the edge of its image was clipped"] += count
    return row | {"objects": objects | {"bbox": inside, "format": "xyxy"}}


# ------------------------------------------------------------------------------------------- images


class Images:
    """An index of the images under a folder, by file name without the suffix."""

    def __init__(self, folder: Path, is_guessed: bool = False) -> None:
        """If `folder` is a guess, only those of its subfolders count that are named for images."""
        self.folder = folder.absolute()
        self.by_name = defaultdict(list)
        self.suffixes = defaultdict(set)  # the folders that have images with each suffix
        self.unused = set()
        self.taken: set[Path] = set()
        for name in filter(is_image_name, files_under(folder)):
            above = Path(name).parts[:-1]
            is_foreign = is_guessed and above and not FOR_IMAGES.search(above[0])
            if not (is_foreign or any(map(listing.MASKS.fullmatch, above))):
                self.suffixes[Path(name).suffix.lower()].add(self.folder.joinpath(*above))
                self.by_name[bare_name(name)].append(self.folder / name)
                self.unused.add(self.folder / name)

    def of(self, file: Path, stated: str | None = None) -> Path:
        """The image with the annotation file's stem, or else with the name `stated` in it."""
        name = os.path.basename((stated or "").replace("\\", "/"))
        found = self.by_name.get(file.stem) or self.by_name.get(bare_name(name))
        if not found:
            raise BadRow("no image has its name; see --image-root")

        def nearness(image: Path) -> tuple[int, bool]:
            return len(set(image.parent.parts) & set(file.parent.parts)), image.name == name

        best, *others = sorted(found, key=nearness, reverse=True)
        if others and nearness(others[0]) == nearness(best):
            raise BadRow(f"two images have its name: {best} and {others[0]}; see --image-root")

        # The stated suffix is often out of date, but a depth map or a mask may have the stem too.
        holders = self.suffixes.get(Path(name).suffix.lower())
        if holders and best.parent not in holders:
            raise BadRow(f"its image {name} was not found, only {best}")
        return self.take(best, file)

    def take(self, image: Path, file: Path) -> Path:
        if image in self.taken:
            fail(
                f"{file} and another file both describe {image}; give the folder of the right ones"
            )
        self.taken.add(image)
        self.unused.discard(image)
        return image


def finder(file: Path, root: str | None, names: Iterable[str]) -> Callable[[str], str]:
    """A function that finds the image of any of `names`, and returns the name if there is none.

    It looks where a script would. Only if none of them is there, it searches the subfolders.
    """
    folders = image_folders(file, root)
    found = {}
    for name in dict.fromkeys(names):
        with suppress(BadRow):
            found[name] = find_image(name, folders, "", {})
    if found:
        return lambda name: found.get(name, name)

    by_name = Images(Path(root or file.parent)).by_name

    def search(name: str) -> str:
        paths = by_name.get(name, [])
        if is_image_name(name):  # photo.png is not photo.jpg
            paths = [path for path in by_name.get(bare_name(name), []) if path.name == name]
        return str(paths[0]) if len(paths) == 1 else name

    return search


def with_images(numbered: Iterable[tuple[Path, int, Row | str]]) -> Rows:
    """Yield each row, or a Skip for a reason in its place or for an image that was not found.

    If no image at all was found, they are elsewhere, and the rows are kept for --image-root.
    """
    numbered = list(numbered)
    has_some = any(isinstance(row, dict) and os.path.isabs(row["image"]) for *_, row in numbered)
    for file, number, row in numbered:
        try:
            if isinstance(row, str):
                raise BadRow(row)
            if has_some and not os.path.isfile(row["image"]):
                raise BadRow(f"image {row['image']} not found")
            yield clipped(row)
        except BadRow as error:
            yield Skip(str(file), number, str(error))
