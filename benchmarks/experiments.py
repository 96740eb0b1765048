"""The experiments behind the figures in the docs, on generated images. Each takes a few minutes.

python -m benchmarks.experiments forgetting --out runs/forgetting  # three tasks in turn, four ways
python -m benchmarks.experiments arithmetic --out runs/arithmetic  # adding and subtracting images
python -m benchmarks.experiments pointing --out runs/pointing      # one file of boxes, three models
python -m benchmarks.experiments detecting --out runs/detecting    # a dataset in COCO format
"""

import argparse
import importlib
import io
import random
import statistics
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from types import ModuleType

import train_internvl
import train_qwen2vl
import train_qwen3vl
from tools import demo, random_model, shapes
from vltune.files import read_log, read_mapping

SEEDS = (0, 1, 2)
LORA = (
    "--tune lora --no-train-vision --no-train-projector --lora-rank 16 --lr 3e-3 "
    "--max-new-tokens 8 --lora-targets q_proj k_proj v_proj o_proj gate_proj up_proj down_proj"
)


def run(script: ModuleType, *flags: object) -> str:
    """Run a script in this process, and return what it printed. A finished run is not repeated."""
    if "--mode" not in flags:
        flags = ("--resume", *flags)
    with redirect_stdout(io.StringIO()) as printed, redirect_stderr(io.StringIO()):
        script.main(flags)
    return printed.getvalue()


def spread(values: list[float]) -> str:
    return f"{100 * statistics.mean(values):.1f} ± {100 * statistics.stdev(values):.1f}"


def forgetting(out: Path) -> None:
    """The demo's model learns to answer each question in turn with other names for the colours."""
    colours = list(shapes.COLOURS)
    train, test = [], []
    for shift, question in enumerate(shapes.QUESTIONS["english"], 1):
        task = {question: "{colour}"}
        code = dict(zip(colours, colours[shift:] + colours[:shift], strict=True))
        train.append(shapes.write_task(out / f"data/train{shift}.jsonl", 480, task, code))
        test.append(shapes.write_task(out / f"data/test{shift}.jsonl", 60, task, code))

    plain = shapes.write_task(out / "data/plain.jsonl", 600, shapes.QUESTIONS["english"])
    model = random_model.write("qwen2vl", out / "model", [plain, *train])
    first = ["--model", model, "--data", plain, "--out", out / "base"]
    run(train_qwen2vl, *first, *demo.RECIPES["qwen2vl"].split())

    recipe = ["--init", out / "base", *LORA.split(), "--epochs", 12, "--batch-size", 16]
    recipe += ["--continual", "--data", *train, "--val-data", *test]
    methods = {
        "LoRA": "--tune lora",
        "MoE-LoRA, task gate": "--tune moelora --gate task",
        "MoE-LoRA, token gate": "--tune moelora --gate token",
        "LoRA with 10% replay": "--tune lora --replay 0.1",
    }
    print("| Exact match, % | Just after its task | Final average | Forgetting |")
    print("|---" * 4 + "|")
    for number, (method, flags) in enumerate(methods.items()):
        learnt, final, forgotten = [], [], []
        for seed in SEEDS:
            folder = out / f"method{number}-seed{seed}"
            run(train_qwen2vl, *recipe, *flags.split(), "--seed", seed, "--out", folder)
            scores = read_mapping(folder / "continual.json")
            learnt.append(statistics.mean(row[i] for i, row in enumerate(scores["exact_match"])))
            final.append(scores["final_average"]["exact_match"])
            forgotten.append(scores["forgetting"]["exact_match"])
        print(f"| {method} | {' | '.join(map(spread, (learnt, final, forgotten)))} |", flush=True)


def arithmetic(out: Path) -> None:
    """What is a red circle, plus a blue square, minus a red square?"""
    train = shapes.write_task(out / "data/train.jsonl", 1200, shapes.QUESTIONS["english"])
    recipe = ["--model", random_model.write("internvl", out / "model", [train]), "--data", train]
    terms = {out / "a.png": "red circle", out / "b.png": "blue square", out / "c.png": "red square"}

    for pool in ("--no-pool", "--pool"):
        folder = out / pool[2:]
        run(train_internvl, *recipe, *demo.RECIPES["internvl"].split(), pool, "--out", folder)
        ask = ["--mode", "ask", "--init", folder, "--prompt", "What is it?", "--max-new-tokens", 8]
        rng = random.Random(0)
        answers = Counter[str]()
        for _ in range(50):
            for path, thing in terms.items():
                colour, shape = thing.split()
                shapes.draw(colour, shape, rng).save(path)
            answer = run(train_internvl, *ask, "--image", *terms, "--weights", 1, 1, -1)
            answers[answer.strip()] += 1
        print(f"{pool}: of 50 answers, where chance is 1 in 12, {dict(answers)}")


def pointing(out: Path) -> None:
    """One file of boxes in pixels trains three families, each in its own convention."""
    train = shapes.write_pointing(out / "data/train.jsonl", 2400)
    test = shapes.write_pointing(out / "data/test.jsonl", 120)
    scoring = ["--metrics", "iou", "--max-new-tokens", 64]
    sizes = {"qwen2vl": ["--max-pixels", 4 * 28**2], "qwen3vl": ["--max-pixels", 4 * 32**2]}
    sizes["internvl"] = ["--max-tiles", 1]

    print("| Mean IoU | Before | After | With shuffled images |")
    print("|---" * 4 + "|")
    for family, size in sizes.items():
        script, folder = importlib.import_module(f"train_{family}"), out / family
        model = random_model.write(family, folder / "model", [train])
        recipe = [*demo.FROM_SCRATCH.split(), "--lr", 1e-3, "--max-steps", 1000, *size, *scoring]
        paths = ["--model", model, "--data", train, "--val-data", test, "--out", folder / "run"]
        run(script, *recipe, *paths, "--eval-every", 0)
        print(f"| {family} | {closing_scores(folder / 'run', 'iou')} |", flush=True)


def detecting(out: Path) -> None:
    """Up to two shapes in a picture, or none, as a labelling tool would export them."""
    train = shapes.write_instances(out / "data/train.json", 6000)
    test = shapes.write_instances(out / "data/test.json", 200)
    model = random_model.write("qwen3vl", out / "model", [train])
    paths = ["--model", model, "--data", train, "--val-data", test, "--out", out / "run"]
    recipe = [*demo.FROM_SCRATCH.split(), "--lr", 1e-3, "--max-steps", 2000, "--eval-every", 0]
    scoring = ["--metrics", "map", "iou", "--max-new-tokens", 128]
    run(train_qwen3vl, *paths, *recipe, *scoring, "--max-pixels", 4 * 32**2)

    print("| | Before | After | With shuffled images |")
    print("|---" * 4 + "|")
    for metric in ("map", "iou"):
        print(f"| `{metric}` | {closing_scores(out / 'run', metric)} |")


def closing_scores(folder: Path, metric: str) -> str:
    """Before training, after it, and with shuffled images."""
    log = read_log(folder / "log.jsonl")
    before, after = (line[f"val_{metric}"] for line in log if f"val_{metric}" in line)
    shuffled = read_mapping(folder / "shuffled/metrics.json")[metric]
    return f"{before:.2f} | {after:.2f} | {shuffled:.2f}"


def main() -> None:
    functions = forgetting, arithmetic, pointing, detecting
    experiments = {function.__name__: function for function in functions}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("--out", type=Path, required=True, help="for its data, models and runs")
    args = parser.parse_args()
    experiments[args.experiment](args.out)


if __name__ == "__main__":
    main()
