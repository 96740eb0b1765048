"""A generated picture task: one coloured shape, and questions that only the picture can answer."""

import json
import random
from collections.abc import Iterable
from pathlib import Path

from PIL import Image, ImageDraw

SIZE = 56
COLOURS = {"red": (220, 40, 40), "green": (40, 170, 60), "blue": (40, 70, 220), "yellow": (230, 200, 30)}
SHAPES = ("circle", "square", "triangle")
QUESTIONS = {  # each with its answer, to be filled in
    "english": {"What colour is it?": "{colour}", "What shape is it?": "{shape}", "What is it?": "a {colour} {shape}"},
    "chinese": {"它是什么颜色?": "{colour}", "它是什么形状?": "{shape}", "图里有什么?": "{colour}的{shape}"},
    "captions": {"": "a {colour} {shape}"},
}
CHINESE = {"red": "红色", "green": "绿色", "blue": "蓝色", "yellow": "黄色"}
CHINESE |= {"circle": "圆形", "square": "正方形", "triangle": "三角形"}


def draw(colour: str, shape: str, rng: random.Random) -> Image.Image:
    image = Image.new("RGB", (SIZE, SIZE), (rng.randint(225, 255),) * 3)
    x, y, radius = SIZE // 2 + rng.randint(-3, 3), SIZE // 2 + rng.randint(-3, 3), rng.randint(18, 24)
    fill = tuple(channel + rng.randint(-20, 20) for channel in COLOURS[colour])
    left, top, right, bottom = x - radius, y - radius, x + radius, y + radius
    pen = ImageDraw.Draw(image)
    if shape == "triangle":
        pen.polygon([(x, top), (left, bottom), (right, bottom)], fill)
    else:
        (pen.ellipse if shape == "circle" else pen.rectangle)((left, top, right, bottom), fill)
    return image


def write_rows(path: Path, rows: Iterable[dict[str, str]]) -> Path:
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def write_task(path: Path, images: int, questions: dict[str, str], names: dict[str, str] | None = None) -> Path:
    """Write a JSONL file and its pictures, which its name seeds. `names` renames colours and shapes in the answers."""
    rng, rows, names = random.Random(path.name), [], names or {}
    (path.parent / "images").mkdir(parents=True, exist_ok=True)
    for index in range(images):
        colour, shape = list(COLOURS)[index % len(COLOURS)], SHAPES[index % len(SHAPES)]
        image = f"images/{path.stem}-{index}.png"
        draw(colour, shape, rng).save(path.parent / image)
        for question, template in questions.items():
            answer = template.format(colour=names.get(colour, colour), shape=names.get(shape, shape))
            rows.append(
                {"image": image} | ({"question": question, "answer": answer} if question else {"caption": answer})
            )
    return write_rows(path, rows)
