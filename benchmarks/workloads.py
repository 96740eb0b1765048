"""The rows of speed.py, and its Qwens with random weights. Nothing here needs the network."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import vltune.train_qwen3vl as script
from PIL import Image, ImageDraw
from vltune.tools import real_sizes

from benchmarks.jobs import HAS_GPU, Work
from vltune import files
from vltune.model import processors

QWENS = {name: spec for name, spec in real_sizes.RELEASES.items() if name.startswith("Qwen3")}


def vqa_rows(folder: Path) -> list[dict[str, Any]]:
    """VQA-RAD's training rows, sorted by image so that any prefix of them shares images too."""
    rows = sorted(files.read_log(folder / "train.jsonl"), key=lambda row: row["image"])
    fields = ("question", "answer")
    return [
        {"image": str((folder / row["image"]).resolve())} | {key: row[key] for key in fields}
        for row in rows
    ]


def page_row(file: Path, words: list[str]) -> dict[str, Any]:
    """A page of 0.5 to 1 megapixel, whose fields are to be read into JSON."""
    rng = random.Random(file.name)
    fields = {rng.choice(words): " ".join(rng.sample(words, 4)) for _ in range(rng.randint(8, 20))}
    page = Image.new("RGB", (32 * rng.randint(22, 32), 32 * rng.randint(24, 32)), "white")
    lines = [f"{name}: {value}" for name, value in fields.items()]
    ImageDraw.Draw(page).multiline_text((40, 40), "\n".join(lines), "black", font_size=30)
    page.save(file, quality=90)
    question = "Read the page into JSON."
    return {"image": str(file.resolve()), "question": question, "answer": json.dumps(fields)}


def write_rows(work: Work, vqa_rad: Path, file: Path) -> Path:
    rows = vqa_rows(vqa_rad)
    if work.data == "distinct":
        rows = list({row["image"]: row for row in rows}.values())
    if work.data == "pages":
        words = [word for row in rows for word in row["question"].split() if word.isalpha()]
        (file.parent / "pages").mkdir(parents=True, exist_ok=True)
        pages = [file.parent / f"pages/{number}.jpg" for number in range(work.rows)]
        with ThreadPoolExecutor() as pool:
            rows = list(pool.map(lambda page: page_row(page, words), pages))
    files.write_json(file, *rows[: work.rows])
    return file


def write_qwen(name: str, folder: Path, data: list[Path]) -> None:
    """Write a random Qwen with a chat template and pixel limits, which every trainer then uses."""
    real_sizes.write(*QWENS[name], folder, data, "cuda" if HAS_GPU else "cpu")
    processors.write_pixel_limits(folder, 64 * 64, 1024 * 1024)
    processors.write_template(folder, script.CHATML)
    torch.cuda.empty_cache()
