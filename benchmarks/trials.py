"""One hyperparameter trial on the pretrained SmolVLM. docs/results.md has those for the defaults.

python -m benchmarks.trials classes 105 --sets data --out runs/trials --batch-size 4 --epochs 10

--sets is the folder that holds ucm-captions and vqa-rad. Other flags go to the training script.
The trial is scored on the validation split, or with --test on the test split. No image is in two
splits. The scores are appended to OUT/trials.jsonl.
"""

import argparse
import itertools
import json
import random
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import train_smolvlm
from vltune import files

Row = dict[str, Any]

# UCM's image number N is of class (N - 1) // 100.
CLASSES = [
    *("agricultural", "airplane", "baseball diamond", "beach", "buildings", "chaparral"),
    *("dense residential", "forest", "freeway", "golf course", "harbor", "intersection"),
    *("medium residential", "mobile home park", "overpass", "parking lot", "river", "runway"),
    *("sparse residential", "storage tanks", "tennis court"),
]
SCORED_ROWS = {"captions": 525, "classes": 105, "questions": 250}


def by_image(file: Path) -> list[list[Row]]:
    """The rows of each image, with the images in a fixed random order."""
    groups = defaultdict(list)
    for row in files.read_log(file):
        groups[row["image"]].append(row | {"image": str((file.parent / row["image"]).resolve())})
    return random.Random(0).sample(list(groups.values()), len(groups))


def class_of(row: Row) -> str:
    return CLASSES[(int(Path(row["image"]).stem) - 1) // 100]


def ucm(file: Path) -> Iterable[list[Row]]:
    """Interleave the classes, so that any prefix of the images is balanced."""
    by_class = defaultdict(list)
    for rows in by_image(file):
        by_class[class_of(rows[0])].append(rows)
    return itertools.chain(*zip(*by_class.values(), strict=False))


def vqa_rad(folder: Path, split: str) -> list[Row]:
    """SmolVLM was pretrained on the training file, so val and test are halves of the test file.

    The two files share images, so test rows about an image that the trials train on are left out.
    """
    train = by_image(folder / "train.jsonl")[100:200]
    used = {rows[0]["image"] for rows in train}
    others = [rows for rows in by_image(folder / "test.jsonl") if rows[0]["image"] not in used]
    return list(itertools.chain(*{"train": train, "val": others[::2], "test": others[1::2]}[split]))


def rows_of(task: str, split: str, sets: Path) -> list[Row]:
    if task == "questions":
        return vqa_rad(sets / "vqa-rad", split)

    groups = ucm(sets / f"ucm-captions/{split}.jsonl")
    if task == "captions":
        return list(itertools.chain(*groups))
    return [{"image": first["image"], "label": class_of(first)} for first, *_ in groups]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("task", choices=SCORED_ROWS)
    parser.add_argument("rows", type=int)
    parser.add_argument("--sets", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--test", action="store_true", help="score on the test rows")
    args, flags = parser.parse_known_args()

    run = args.out / "_".join([args.task, str(args.rows), *flags]).replace("--", "")
    scored = "test" if args.test else "val"
    trains_encoder = "--train-vision" in flags or "--lora-vision" in flags
    cache = [] if trains_encoder else ["--cache-dir", args.out / "cache"]

    def write(split: str, count: int) -> Path:
        file = args.out / f"{args.task}-{split}-{count}.jsonl"
        rows = rows_of(args.task, split, args.sets)[:count]
        if not file.exists():
            file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return file

    args.out.mkdir(parents=True, exist_ok=True)
    began = time.process_time()
    train = ["--data", write("train", args.rows), "--val-fraction", 0, "--resume"]
    train_smolvlm.main([*train, "--out", run, *cache, *flags])
    minutes = (time.process_time() - began) / 60

    score = ["--mode", "eval", "--init", run, "--data", write(scored, SCORED_ROWS[args.task])]
    score += ["--metrics", "cider"] if args.task == "captions" else []
    folder = train_smolvlm.main([*score, "--out", run / scored, *cache])

    scores = json.loads((folder / "metrics.json").read_text())
    with (args.out / "trials.jsonl").open("a") as log:
        print(json.dumps({"trial": run.name, "cpu_minutes": minutes} | scores), file=log)


if __name__ == "__main__":
    main()
