"""The experiments behind the figures in the docs, on generated pictures. Each takes a few minutes on a CPU.

python tools/experiments.py forgetting --out runs/forgetting   # LoRA, MoE-LoRA and replay on three tasks in turn
python tools/experiments.py grouping --out runs/grouping       # does keeping an image's rows together cost accuracy?
python tools/experiments.py arithmetic --out runs/arithmetic   # red circle + blue square - red square = ?
"""

import argparse
import io
import random
import statistics
import sys
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from itertools import pairwise, product
from pathlib import Path
from types import ModuleType

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common
import train_internvl
import train_qwen2vl
from tools import demo, random_model, shapes

SEEDS = (0, 1, 2)
LORA = "--tune lora --no-train-vision --no-train-projector --lora-rank 16 --lr 3e-3 --max-new-tokens 8 "
LORA += "--lora-targets q_proj k_proj v_proj o_proj gate_proj up_proj down_proj"


def run(script: ModuleType, *flags: object) -> str:
    """Run a script in this process, and return what it printed. A run that was finished before is not repeated."""
    with redirect_stdout(io.StringIO()) as printed, redirect_stderr(io.StringIO()):
        script.main(["--resume", *map(str, flags)])
    return printed.getvalue()


def spread(values: list[float]) -> str:
    return f"{100 * statistics.mean(values):.1f} ± {100 * statistics.stdev(values):.1f}"


def forgetting(out: Path) -> None:
    """The demo's model learns in turn to answer each of its three questions with another renaming of the colours."""
    colours, data = list(shapes.COLOURS), {"train": list[Path](), "test": list[Path]()}
    for shift, question in enumerate(shapes.QUESTIONS["english"], 1):
        code = dict(zip(colours, colours[shift:] + colours[:shift], strict=True))
        for split, images in (("train", 480), ("test", 60)):
            data[split].append(
                shapes.write_task(out / f"data/{split}{shift}.jsonl", images, {question: "{colour}"}, code)
            )
    plain = shapes.write_task(out / "data/plain.jsonl", 600, shapes.QUESTIONS["english"])
    model = random_model.write("qwen2vl", out / "model", [plain, *data["train"]])
    run(train_qwen2vl, "--model", model, "--data", plain, "--out", out / "base", *demo.RECIPES["qwen2vl"].split())
    recipe = ["--init", out / "base", *LORA.split(), "--epochs", 12, "--continual"]
    recipe += ["--data", *data["train"], "--val-data", *data["test"]]
    methods = {
        "LoRA": "--tune lora",
        "MoE-LoRA, task gate": "--tune moelora --gate task",
        "MoE-LoRA, token gate": "--tune moelora --gate token",
        "LoRA with 10% replay": "--tune lora --replay 0.1",
    }
    print("| Exact match, % | Just after its task | Final average | Forgetting |\n|---|---|---|---|")
    for number, (method, flags) in enumerate(methods.items()):
        folders = [out / f"method{number}-seed{seed}" for seed in SEEDS]
        for seed, folder in zip(SEEDS, folders, strict=True):
            run(train_qwen2vl, *recipe, *flags.split(), "--seed", seed, "--out", folder)
        scores = [common.read_mapping(folder / "continual.json") for folder in folders]
        columns = [[statistics.mean(s["exact_match"][i][i] for i in range(3)) for s in scores]]
        columns += [[s[key]["exact_match"] for s in scores] for key in ("final_average", "forgetting")]
        print(f"| {method} | {' | '.join(map(spread, columns))} |", flush=True)


def grouping(out: Path) -> None:
    """Eight questions an image, 16 rows a step: from scratch, and as LoRA that learns new names over a frozen tower."""
    questions = shapes.QUESTIONS["english"] | {"Name the colour.": "{colour}", "Name the shape.": "{shape}"}
    questions |= {"Describe it.": "a {colour} {shape}", "Its outline?": "{shape}", "Its paint?": "{colour}"}
    renamed = {old: new for kind in ([*shapes.COLOURS], shapes.SHAPES) for old, new in pairwise([*kind, kind[0]])}

    def data(folder: str, names: dict[str, str]) -> list[object]:
        train = shapes.write_task(out / folder / "train.jsonl", 600, questions, names)
        return ["--data", train, "--val-data", shapes.write_task(out / folder / "test.jsonl", 60, questions, names)]

    scratch = [*data("data", {}), *demo.RECIPES["qwen2vl"].split(), "--batch-size", 16]
    scratch += ["--model", random_model.write("qwen2vl", out / "model", [out / "data/train.jsonl"])]
    run(train_qwen2vl, *scratch, "--max-steps", 1500, "--group-size", 2, "--out", out / "base")
    recipes = {"trained": scratch, "frozen": [*data("renamed", renamed), *LORA.split(), "--init", out / "base"]}
    print("| Tower | --group-size | Exact match, % | Loss x 100 |\n|---|---|---|---|")
    for (tower, recipe), size in product(recipes.items(), (1, 2, 4, 8)):
        folders = [out / f"{tower}{size}-seed{seed}" for seed in SEEDS]
        for seed, folder in zip(SEEDS, folders, strict=True):
            run(train_qwen2vl, *recipe, "--eval-every", 0, "--group-size", size, "--seed", seed, "--out", folder)
        metrics = [common.read_mapping(folder / "metrics.json") for folder in folders]
        columns = [spread([own[key] for own in metrics]) for key in ("exact_match", "loss")]
        print(f"| {tower} | {size} | {' | '.join(columns)} |", flush=True)


def arithmetic(out: Path) -> None:
    train = shapes.write_task(out / "data/train.jsonl", 1200, shapes.QUESTIONS["english"])
    recipe = ["--model", random_model.write("internvl", out / "model", [train]), "--data", train]
    for pool in ("--no-pool", "--pool"):
        run(train_internvl, *recipe, *demo.RECIPES["internvl"].split(), pool, "--out", out / pool[2:])
        ask = ["--mode", "ask", "--init", out / pool[2:], "--prompt", "What is it?", "--max-new-tokens", 8]
        rng, answers, paths = random.Random(0), Counter[str](), [out / f"{name}.png" for name in "abc"]
        for _ in range(50):
            for path, thing in zip(paths, ("red circle", "blue square", "red square"), strict=True):
                colour, shape = thing.split()
                shapes.draw(colour, shape, rng).save(path)
            answers[run(train_internvl, *ask, "--image", *paths, "--weights", 1, 1, -1).strip()] += 1
        print(f"{pool}: a blue circle {answers['a blue circle']} times in 50, where chance is 1 in 12; {dict(answers)}")


def main() -> None:
    experiments = {experiment.__name__: experiment for experiment in (forgetting, grouping, arithmetic)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("--out", type=Path, required=True, help="the folder for its data, models and runs")
    args = parser.parse_args()
    experiments[args.experiment](args.out)


if __name__ == "__main__":
    main()
