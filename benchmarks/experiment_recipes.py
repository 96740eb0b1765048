"""Show on a CPU that DPO and GRPO learn: a small random Qwen2-VL names the colours of shapes.

python -m benchmarks.experiment_recipes --out runs/recipes

Each starts from a model whose supervised data taught it a habit: to say "unsure" before DPO, and
"red" before GRPO. The seed sets the images, the data order and the sampling.
"""

import argparse
import contextlib
import random
from collections.abc import Iterator
from pathlib import Path

import train_qwen2vl
from recipes import dpo, grpo
from tools import random_model, shapes
from vltune.errors import fail
from vltune.files import read_log, read_mapping

QUESTION = {"What colour is it?": "{colour}"}
HABITS = {"dpo": "unsure", "grpo": "red"}
HABIT_FRACTION = 0.6  # the share of supervised answers that the habit replaces
SUPERVISED = "--tune full --train-vision --train-projector --batch-size 24 --val-fraction 0"
LORA = "--lora-rank 64 --lora-targets q_proj k_proj v_proj o_proj --val-fraction 0"

# For each recipe: the flags of the supervised run that it starts from, and the recipe's flags.
RUNS = {
    "dpo": ("--max-steps 500 --lr 1e-3", "--max-steps 120 --lr 1e-4 --beta 2"),
    "grpo": ("--max-steps 200 --lr 1e-3", "--max-steps 200 --lr 1e-4 --reward exact_match"),
}


def write_data(folder: Path, seed: int) -> dict[str, Path]:
    """Write three datasets: for the supervised run, for the recipe, and for testing."""
    files = {}
    for name, images in (("supervised", 600), ("questions", 600), ("test", 120)):
        files[name] = shapes.write_task(folder / f"{name}-{seed}.jsonl", images, QUESTION)

    for recipe, habit in HABITS.items():
        rng = random.Random(seed)
        rows = read_log(files["supervised"])
        for row in rows:
            if rng.random() < HABIT_FRACTION:
                row["answer"] = habit
        files[f"before {recipe}"] = shapes.write_rows(folder / f"{habit}-{seed}.jsonl", rows)

    # If only the habit were rejected, any colour would win. So half the pairs reject a wrong one.
    pairs = read_log(files["questions"])
    for row in pairs:
        row["chosen"] = row.pop("answer")
        wrong = rng.choice([colour for colour in shapes.COLOURS if colour != row["chosen"]])
        row["rejected"] = rng.choice([HABITS["dpo"], wrong])
    files["pairs"] = shapes.write_rows(folder / f"pairs-{seed}.jsonl", pairs)
    return files


def words(*parts: object) -> list[str]:
    return [*map(str, parts), "--device", "cpu", "--max-new-tokens", "4"]


def exact_match(run: Path, test: Path, *flags: str) -> float:
    paths = "--init", run, "--data", test, "--out", run / "test"
    out = train_qwen2vl.main(words("--mode", "eval", *paths, *flags))
    return read_mapping(out / "metrics.json")["exact_match"]


def experiment(
    recipe: str, files: dict[str, Path], model: Path, out: Path, seed: int
) -> list[float]:
    """Held-out exact match before the recipe, after it, and after it with shuffled images."""
    start, run = out / f"{recipe}-{seed}-start", out / f"{recipe}-{seed}"
    first, second = (flags.split() for flags in RUNS[recipe])
    paths = "--model", model, "--data", files[f"before {recipe}"], "--out", start
    train_qwen2vl.main(words(*paths, "--seed", seed, *SUPERVISED.split(), *first))

    module, data = (dpo, files["pairs"]) if recipe == "dpo" else (grpo, files["questions"])
    paths = "--init", start, "--data", data, "--out", run
    module.main(words("qwen2vl", *paths, "--seed", seed, *LORA.split(), *second))

    test = files["test"]
    shuffled = exact_match(run, test, "--shuffle-images")
    return [exact_match(start, test), exact_match(run, test), shuffled]


@contextlib.contextmanager
def quiet(out: Path) -> Iterator[None]:
    with (out / "output.txt").open("a") as file, contextlib.redirect_stdout(file):
        yield


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--recipes", nargs="+", choices=RUNS, default=list(RUNS))
    args = parser.parse_args()
    if args.out.exists():
        fail(f"{args.out} exists; choose a new folder as --out")

    data = {seed: write_data(args.out / "data", seed) for seed in args.seeds}
    texts = [data[args.seeds[0]]["before dpo"]]
    with quiet(args.out):
        model = random_model.write("qwen2vl", args.out / "model", texts)
    print("| Recipe | Seed | Before | After | After, with shuffled images |")
    print("|---" * 5 + "|")
    for recipe in args.recipes:
        for seed, files in data.items():
            with quiet(args.out):
                scores = experiment(recipe, files, model, args.out, seed)
            cells = " | ".join(f"{score:.0%}" for score in scores)
            print(f"| {recipe.upper()} | {seed} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
