"""Synthetic tasks: images of coloured shapes, and questions that only the image can answer."""

import json
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

SIZE = 56
COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 170, 60),
    "blue": (40, 70, 220),
    "yellow": (230, 200, 30),
}
SHAPES = ("circle", "square", "triangle")
QUESTIONS = {  # each maps to the template of its answer
    "english": {
        "What colour is it?": "{colour}",
        "What shape is it?": "{shape}",
        "What is it?": "a {colour} {shape}",
    },
    "chinese": {
        "它是什么颜色?": "{colour}",
        "它是什么形状?": "{shape}",
        "图里有什么?": "{colour}的{shape}",
    },
    "captions": {"": "a {colour} {shape}"},
}
CHINESE = {"red": "红色", "green": "绿色", "blue": "蓝色", "yellow": "黄色"}
CHINESE |= {"circle": "圆形", "square": "正方形", "triangle": "三角形"}
TOWNS = {"red": "Paris", "green": "Oslo", "blue": "Cairo", "yellow": "Lima"}

Box = tuple[int, int, int, int]  # left, top, right, bottom


def paint(image: Image.Image, colour: str, shape: str, box: Box, rng: random.Random) -> None:
    fill = tuple(channel + rng.randint(-20, 20) for channel in COLOURS[colour])
    pen = ImageDraw.Draw(image)
    left, top, right, bottom = box
    if shape == "triangle":
        pen.polygon([((left + right) // 2, top), (left, bottom), (right, bottom)], fill)
    elif shape == "circle":
        pen.ellipse(box, fill)
    else:
        pen.rectangle(box, fill)


def draw(colour: str, shape: str, rng: random.Random) -> Image.Image:
    """A large shape near the middle of a pale square."""
    image = Image.new("RGB", (SIZE, SIZE), (rng.randint(225, 255),) * 3)
    x = SIZE // 2 + rng.randint(-3, 3)
    y = SIZE // 2 + rng.randint(-3, 3)
    radius = rng.randint(18, 24)
    paint(image, colour, shape, (x - radius, y - radius, x + radius, y + radius), rng)
    return image


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    lines = [json.dumps(row, ensure_ascii=False) + "\n" for row in rows]
    path.write_text("".join(lines), encoding="utf-8")
    return path


def write_task(
    path: Path, images: int, questions: dict[str, str], names: dict[str, str] | None = None
) -> Path:
    """Write a JSONL file and its images, seeded by the file name. `names` renames the answers."""
    rng = random.Random(path.name)
    names = names or {}
    (path.parent / "images").mkdir(parents=True, exist_ok=True)

    rows = []
    for index in range(images):
        colour, shape = list(COLOURS)[index % len(COLOURS)], SHAPES[index % len(SHAPES)]
        image = f"images/{path.stem}-{index}.png"
        draw(colour, shape, rng).save(path.parent / image)
        for question, template in questions.items():
            text = template.format(colour=names.get(colour, colour), shape=names.get(shape, shape))
            if question:
                rows.append({"image": image, "question": question, "answer": text})
            else:
                rows.append({"image": image, "caption": text})
    return write_rows(path, rows)


def write_parcels(path: Path, images: int) -> Path:
    """Tags with a number. Their colour stands for a town, by a rule that no model can know."""
    rng = random.Random(path.name)
    (path.parent / "images").mkdir(parents=True, exist_ok=True)

    rows = []
    for index in range(images):
        colour, number = list(TOWNS)[index % len(TOWNS)], rng.randint(10, 99)
        picture = Image.new("RGB", (256, 256), (rng.randint(225, 255),) * 3)
        x, y = 128 + rng.randint(-20, 20), 128 + rng.randint(-20, 20)
        paint(picture, colour, rng.choice(SHAPES[:2]), (x - 90, y - 90, x + 90, y + 90), rng)
        ImageDraw.Draw(picture).text((x, y), str(number), "black", anchor="mm", font_size=90)

        image = f"images/{path.stem}-{index}.png"
        picture.save(path.parent / image)
        answer = f"{TOWNS[colour]}, gate {number}"
        rows.append({"image": image, "question": "Where does this parcel go?", "answer": answer})
    return write_rows(path, rows)


def write_pointing(path: Path, images: int) -> Path:
    """A shape somewhere in a picture of one of several sizes, and its box in pixels.

    The box lies on a grid of tenths, and is four tenths wide and high.
    """
    rng = random.Random(path.name)
    (path.parent / "images").mkdir(parents=True, exist_ok=True)

    rows = []
    for index in range(images):
        across, down = rng.choice([(10, 10), (12, 11), (20, 18), (30, 33)])  # pixels in a tenth
        x, y = rng.randint(0, 6), rng.randint(0, 6)
        box = x * across, y * down, (x + 4) * across, (y + 4) * down
        picture = Image.new("RGB", (10 * across, 10 * down), (rng.randint(225, 255),) * 3)
        paint(picture, rng.choice(list(COLOURS)), rng.choice(SHAPES), box, rng)

        image = f"images/{path.stem}-{index}.png"
        picture.save(path.parent / image)
        row = {"image": image, "question": "Where is the <ref-object>?", "answer": "<bbox>"}
        rows.append(row | {"objects": {"ref": ["shape"], "bbox": [box]}})
    return write_rows(path, rows)


def write_instances(path: Path, images: int) -> Path:
    """A COCO dataset. Each image has a shape in its upper half, its lower half, both or neither."""
    rng = random.Random(path.name)
    (path.parent / "images").mkdir(parents=True, exist_ok=True)

    listed = []
    annotations: list[dict[str, Any]] = []
    for index in range(images):
        picture = Image.new("RGB", (100, 100), (rng.randint(225, 255),) * 3)
        for top in (0, 50):
            if rng.random() < 0.3:
                continue
            x, y = 10 * rng.randint(0, 6), top + 10 * rng.randint(0, 1)
            shape = rng.choice(SHAPES)
            paint(picture, rng.choice(list(COLOURS)), shape, (x, y, x + 40, y + 40), rng)
            place = {"image_id": index, "bbox": [x, y, 40, 40]}
            annotations.append({"id": len(annotations), "category_id": SHAPES.index(shape)} | place)

        name = f"images/{path.stem}-{index}.png"
        picture.save(path.parent / name)
        listed.append({"id": index, "file_name": name, "width": 100, "height": 100})

    categories = [{"id": number, "name": shape} for number, shape in enumerate(SHAPES)]
    document = {"images": listed, "annotations": annotations, "categories": categories}
    path.write_text(json.dumps(document), encoding="utf-8")
    return path
