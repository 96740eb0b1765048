"""The trials behind the default of --epochs, on real weights. They take an hour on a CPU.

python -m benchmarks.epochs --vqa-rad vqa-rad --ucm ucm-captions --out runs/epochs

DINOv2-small is joined to SmolLM2-135M, which gets the default LoRA. Every trial is scored on
images that it never saw.
"""

import argparse
import json
import random
from collections import defaultdict
from pathlib import Path
from typing import Any

import train_internvl

RECIPE = (
    "--vision-model facebook/dinov2-small --text-model HuggingFaceTB/SmolLM2-135M-Instruct "
    "--image-size 112 --lr 1e-4 --projector-lr 5e-4 --dtype bf16 --max-new-tokens 24 "
    "--eval-every 0 --resume"
)
TRIALS = [("VQA-RAD", 500, [1, 3, 5, 10]), ("UCM", 5000, [1, 2])]
HELD_OUT = 300


def read(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_text("utf-8").splitlines()]


def write_split(source: Path, rows: int, out: Path) -> tuple[Path, Path]:
    """So many training rows, and validation rows about other images."""
    by_image = defaultdict(list)
    for row in read(source / "train.jsonl"):
        by_image[row["image"]].append(row | {"image": str((source / row["image"]).resolve())})
    groups = random.Random(0).sample(list(by_image.values()), len(by_image))

    out.mkdir(parents=True, exist_ok=True)
    for name, count in (("val.jsonl", HELD_OUT), ("train.jsonl", rows)):
        taken: list[dict[str, Any]] = []
        while len(taken) < count:
            taken += groups.pop()
        (out / name).write_text("".join(json.dumps(row) + "\n" for row in taken[:count]))
    return out / "train.jsonl", out / "val.jsonl"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vqa-rad", type=Path, required=True, help="the folder of VQA-RAD")
    parser.add_argument("--ucm", type=Path, required=True, help="the folder of UCM-Captions")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    table = ["| Set | Rows | Epochs | Steps | Loss | ROUGE-L |", "|---" * 6 + "|"]
    for name, rows, choices in TRIALS:
        folder = args.out / f"{name}-{rows}"
        train, val = write_split(args.ucm if name == "UCM" else args.vqa_rad, rows, folder)
        for epochs in choices:
            run = folder / f"epochs-{epochs}"
            flags = ["--data", train, "--val-data", val, "--epochs", epochs, "--out", run]
            flags += ["--cache-dir", args.out / "cache"]
            train_internvl.main([*RECIPE.split(), *map(str, flags)])

            scores = json.loads((run / "metrics.json").read_text())
            cells = f"{scores['step']} | {scores['loss']:.3f} | {scores['rougeL']:.3f}"
            table.append(f"| {name} | {rows:,} | {epochs} | {cells} |")
    print("\n".join(table))


if __name__ == "__main__":
    main()
