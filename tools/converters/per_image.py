"""Converts the formats that have one annotation file for each image."""

import base64
import io
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from PIL import Image
from vltune.tools.converters.rows import (
    Images,
    Row,
    Rows,
    Thing,
    as_objects,
    changes,
    clipped,
    note,
    reason_for,
)

from vltune import files
from vltune.data.images import is_image_name
from vltune.data.samples import Skip
from vltune.errors import BadRow
from vltune.importers import dialects, folders, listing, yolo
from vltune.importers.columns import match_columns
from vltune.importers.listing import bare_name, files_under, of_type
from vltune.importers.values import DECODER, as_json

RESERVED = ("__ignore__", "_background_")  # LabelMe's labels for what is no object
CLASS_NAMES = re.compile(r"(classes|labels|names)\.txt|.*\.(names|labels)")


def voc_row(file: Path, images: Images) -> Row:
    root = ElementTree.parse(file).getroot()
    image = images.of(file, root.findtext("filename"))
    things: list[Thing] = []
    for element in root.findall("object"):
        box = [
            element.findtext(f"bndbox/{side}") or "" for side in ("xmin", "ymin", "xmax", "ymax")
        ]
        if not all(box):
            raise BadRow("an object has no `bndbox`")

        # VOC counts pixels from 1, and a box includes both of its ends.
        left, top, right, bottom = map(float, box)
        left, top = (max(side - 1, min(side, 0)) for side in (left, top))
        things.append((element.findtext("name", "").strip(), (left, top, right, bottom)))
        changes["a part of an object was left out"] += len(element.findall("part"))
    size = [root.findtext(f"size/{side}") for side in ("width", "height")]
    return {"image": image, "objects": as_objects(things, size)}


def points_of(shape: Row) -> list[tuple[float, float]]:
    """The points that span a LabelMe shape."""
    points = [(float(x), float(y)) for x, y in shape["points"]]
    if shape.get("shape_type") != "circle":
        return points
    (x, y), radius = points[0], abs(complex(*points[1]) - complex(*points[0]))
    return [(x - radius, y - radius), (x + radius, y + radius)]


def labelme_things(shapes: list[Row]) -> list[Thing]:
    """Shapes with one label and one `group_id` are one object, as in LabelMe's own exporter."""
    objects: dict[tuple[str, bool, object], list[tuple[float, float]]] = defaultdict(list)
    for number, shape in enumerate(shapes):
        if shape["label"] in RESERVED:
            changes[f"a shape labelled {shape['label']} was left out"] += 1
            continue
        points = points_of(shape)
        is_grouped = shape.get("group_id") is not None and len(points) > 1
        label = "" if shape["label"] is None else shape["label"]
        objects[label, is_grouped, shape["group_id"] if is_grouped else number] += points

    things: list[Thing] = []
    for (label, *_), points in objects.items():
        xs, ys = zip(*points, strict=True)
        things.append(
            (label, points[0] if len(points) == 1 else (min(xs), min(ys), max(xs), max(ys)))
        )
    return things


def labelme_image(file: Path, document: Row, images: Images, extracted: Path) -> Path:
    """LabelMe shows the embedded image if there is one, and otherwise that of `imagePath`."""
    stated = document["imagePath"].replace("\\", "/")
    nearby = [Path(os.path.normpath(file.parent / name)) for name in (stated, Path(stated).name)]
    beside = next((path for path in nearby if path.is_file()), None)
    if not document.get("imageData"):
        return images.take(beside, file) if beside else images.of(file, stated)

    images.unused -= {beside, *images.by_name.get(file.stem, ())}
    content = base64.b64decode(document["imageData"])
    if beside and beside.read_bytes() == content:
        return beside
    suffix = f".{Image.open(io.BytesIO(content)).format}".lower().replace("mpo", "jpeg")
    return Path(files.write_by_content(content, extracted, suffix))


def labelme_row(file: Path, images: Images, extracted: Path) -> Row:
    document = json.loads(dialects.text_of(file))
    if not isinstance(document, dict) or not dialects.is_labelme(document):
        raise BadRow("it is not a LabelMe annotation")
    image = labelme_image(file, document, images, extracted)
    flags = [name for name, is_set in (document.get("flags") or {}).items() if is_set]
    if flags and not document["shapes"]:  # the image was classified
        return {"image": image, "answer": flags[0] if len(flags) == 1 else as_json(flags)}

    changes["a flag of an image that also has shapes was left out"] += len(flags)
    size = [document.get("imageWidth"), document.get("imageHeight")]
    return {"image": image, "objects": as_objects(labelme_things(document["shapes"]), size)}


def yolo_names(folder: Path) -> dict[str, str]:
    """Class names from a file such as classes.txt. Without one, a class is named by its index."""
    for name in files_under(folder):
        if CLASS_NAMES.fullmatch(os.path.basename(name)):
            lines = dialects.text_of(folder / name).strip().split("\n")
            return {str(number): line.strip() for number, line in enumerate(lines) if line.strip()}
        if name.endswith((".yaml", ".yml")):
            with suppress(SystemExit):
                return yolo.names_in(folder / name)
    note("the classes are named by their numbers; to name them, list them in a classes.txt")
    return {str(number): str(number) for number in range(100_000)}


def yolo_row(file: Path, images: Images, names: dict[str, str]) -> Row:
    row = yolo.row_of(images.of(file), file, names, has_keypoints=False)
    if isinstance(row, BadRow):
        raise row
    return row


def answer_row(file: Path, images: Images) -> Row:
    """The whole file is the answer, unless it is a row that only lacks its image."""
    image, text = images.of(file), dialects.text_of(file).strip()
    if file.suffix.lower() == ".txt":
        return {"image": image, "caption": text}
    document = DECODER.decode(text)
    fields = match_columns(tuple(document), ()).keys() if isinstance(document, dict) else set()
    if {"question", "answer"} <= fields or "messages" in fields and "image" not in fields:
        return {"image": image} | json.loads(text)
    return {"image": image, "answer": as_json(document)}


def listed_splits(folder: Path) -> dict[str, str]:
    """Each image's split by its name, from lists such as VOC's ImageSets/Main/val.txt."""
    splits: dict[str, str] = {}
    lists = of_type(list(files_under(folder)), ".txt")
    for name in sorted(lists, key=lambda path: "Main" in path):
        if bare_name(name) in yolo.SPLITS:
            lines = dialects.text_of(folder / name).replace("\\", "/").split("\n")
            names = (os.path.basename(line.strip()) for line in lines)
            splits |= {bare_name(a) if is_image_name(a) else a: bare_name(name) for a in names}
    return splits


def without_an_image(path: Path, names: list[str]) -> list[str]:
    """The files that lie beside the annotations and are of their type, but were not matched."""
    kinds = {(os.path.dirname(name), Path(name).suffix) for name in names}
    others = set(folders.could_be_annotations(list(files_under(path)))).difference(names)
    alike = [name for name in others if (os.path.dirname(name), Path(name).suffix) in kinds]
    is_a_list = re.compile(f"{CLASS_NAMES.pattern}|({listing.SPLIT_WORDS})\\.txt").fullmatch
    return sorted(name for name in alike if not is_a_list(os.path.basename(name)))


def from_files(path: Path, kind: str, images: Images, names: list[str], out: Path) -> Rows:
    read: Callable[[Path, Images], Row] = voc_row if kind == dialects.VOC else answer_row
    if kind == dialects.YOLO:
        read = partial(yolo_row, names=yolo_names(images.folder))
    if kind == dialects.LABELME:
        read = partial(labelme_row, extracted=out.with_name(f"{out.stem}.images"))

    splits = listed_splits(images.folder)
    for name in names:
        file = (path / name).absolute()
        try:
            row = clipped(read(file, images))
        except (ValueError, LookupError, TypeError, OSError, ElementTree.ParseError) as error:
            yield Skip(str(file), 1, reason_for(error))
            continue

        image = Path(row["image"])
        is_indexed = image.is_relative_to(images.folder)
        split = listing.split_in(image.parent.relative_to(images.folder)) if is_indexed else ""
        split = split or splits.get(image.stem) or splits.get(file.stem, "")
        split = split or listing.split_in(os.path.dirname(name))
        yield row | {"split": split} if split else row

    for name in without_an_image(path, names):
        yield Skip(
            str((path / name).absolute()), 1, "no image has its name, or it is of another kind"
        )
    for image in sorted(images.unused):
        yield Skip(str(image), 1, "the image has no annotation")
