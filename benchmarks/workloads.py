"""The models and the rows of speed.py. Nothing here needs the network."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import vltune.train_qwen3vl as script
from PIL import Image, ImageDraw
from vltune.tools import real_sizes
from vltune.tools.real_sizes import decoder, qwen3_tower

from benchmarks.jobs import HAS_GPU, WORKS
from vltune import files
from vltune.model import processors

# For a CPU, scaled down so that tower, decoder and head keep about their shares of the work.
SMALL = decoder(768, 2816, 4, 6, key_heads=2, words=10852, tower=qwen3_tower(384, 1536, 4, 6))
RECURRENT = {f"linear_num_{part}_heads": 6 for part in ("key", "value")}
RECURRENT |= {f"linear_{part}_head_dim": 128 for part in ("key", "value")}
MODELS = {name: own for name, own in real_sizes.RELEASES.items() if name.startswith("Qwen3")}
MODELS |= {"small": ("qwen3vl", SMALL), "small-3.5": ("qwen3_5", SMALL | RECURRENT)}
MOST_PIXELS = 1024 * 1024 if HAS_GPU else 448 * 448


def vqa_rows(folder: Path) -> list[dict[str, Any]]:
    """VQA-RAD's, with those about an image together, so that the first ones share images too."""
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


def write_rows(vqa_rad: Path, out: Path) -> None:
    """A file for each work."""
    rows = {"vqa": vqa_rows(vqa_rad)}
    words = [word for row in rows["vqa"] for word in row["question"].split() if word.isalpha()]
    (out / "pages").mkdir(parents=True)
    pages = [out / f"pages/{number}.jpg" for number in range(WORKS["pages"].rows)]
    with ThreadPoolExecutor() as pool:
        rows["pages"] = list(pool.map(lambda file: page_row(file, words), pages))
    for name, work in WORKS.items():
        own = rows[work.data][:: 7 if name == "grpo" else 1]  # its questions share no image
        files.write_json(out / f"{name}.jsonl", *own[: work.rows])


def write_model(name: str, out: Path) -> None:
    """With a template and a limit on pixels, which every trainer then reads from it."""
    data = [out / "vqa.jsonl", out / "pages.jsonl"]
    folder = real_sizes.write(*MODELS[name], out / name, data, "cuda" if HAS_GPU else "cpu")
    processors.write_pixel_limits(folder, 64 * 64, MOST_PIXELS)
    processors.write_template(folder, script.CHATML)
    torch.cuda.empty_cache()
