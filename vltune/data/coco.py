"""COCO's instances: tables of images, categories and boxes."""

from collections import defaultdict
from typing import Any

from vltune.errors import BadRow


def is_instances(document: dict[str, Any]) -> bool:
    tables = [document.get(name) for name in ("images", "annotations", "categories")]
    if not all(isinstance(table, list) for table in tables):
        return False
    return all("bbox" in row and "caption" not in row for row in document["annotations"][:1])


def rows_of(document: dict[str, Any]) -> list[Any]:
    """A row for each image, also for one with nothing in it. A crowd is no object to find."""
    names = {str(row.get("id")): row.get("name") or None for row in document["categories"]}
    on_image, crowds = defaultdict(list), defaultdict(list)
    for annotation in document["annotations"]:
        image_id = str(annotation.get("image_id"))
        if str(annotation.get("iscrowd")) not in ("1", "True"):
            on_image[image_id].append(annotation)
        elif (name := names.get(str(annotation.get("category_id")))) and annotation.get("bbox"):
            crowds[image_id].append([name, annotation["bbox"]])

    rows: list[Any] = []
    for image in document["images"]:
        own = on_image.pop(str(image.get("id")), [])
        labels = [names.get(str(annotation.get("category_id"))) for annotation in own]
        objects = {"label": labels, "bbox": [annotation.get("bbox") for annotation in own]}
        objects["format"] = "xywh"  # type: ignore[assignment]
        objects["crowds"] = crowds[str(image.get("id"))]
        if image.get("width") and image.get("height"):
            objects["size"] = [image["width"], image["height"]]
        row = {"image": image.get("file_name"), "image_id": image.get("id"), "objects": objects}
        rows.append(BadRow("a box has no name in `categories`") if None in labels else row)

    for name in on_image:
        rows.append(BadRow(f"image_id {name} has boxes, and is not in `images`"))
    return rows
