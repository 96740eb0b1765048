"""A demo of fine-tuning on generated images, which runs on a CPU.

python tools/demo.py
python tools/demo.py qwen2vl

The first fine-tunes the pretrained SmolVLM to route parcels by their tags. Any other family trains
a small random model of that architecture to name shapes and colours, and downloads nothing.
"""

import argparse
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

if not __package__:  # in a checkout, which need not be installed
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import vltune.train_smolvlm as train_smolvlm
from vltune.tools import random_model, report, shapes

from vltune import files
from vltune.errors import fail
from vltune.model import pretrained

FROM_SCRATCH = (
    "--tune full --train-vision --train-projector "
    "--batch-size 24 --group-size 3 --warmup 0.1 --max-new-tokens 8"
)
RECIPES = {
    "smolvlm": "--batch-size 4 --max-steps 48 --max-new-tokens 16",
    "qwen2vl": f"{FROM_SCRATCH} --lr 1e-3 --max-steps 600",
    "qwen3vl": f"{FROM_SCRATCH} --lr 1e-3 --max-steps 600",
    "qwen3_5": f"{FROM_SCRATCH} --lr 1e-3 --max-steps 600",
    "internvl": f"{FROM_SCRATCH} --lr 1e-3 --max-steps 600",
    "blip2": (
        "--train-vision --batch-size 24 --max-new-tokens 8 --dropout 0 --lr 5e-4 --max-steps 500"
    ),
    "visualglm": f"{FROM_SCRATCH} --lr 5e-4 --grad-clip 1 --max-steps 1500",
    "xcomposer": f"{FROM_SCRATCH} --lr 1e-3 --max-steps 600",
}


def run(family: str, *flags: object) -> None:
    script = Path(__file__).resolve().parents[1] / f"{random_model.script_of(family)}.py"
    command = [str(script), *map(str, flags)]
    print(f"\n$ python {shlex.join(command)}", flush=True)
    if status := subprocess.run([sys.executable, *command], check=False).returncode:
        raise SystemExit(status)


def parcels(out: Path) -> tuple[object, Path, Path]:
    """The pretrained SmolVLM, and the training and test files of a task that it cannot know."""
    model = train_smolvlm.Options.model
    try:
        pretrained.model_folder(model, weights=True)
    except SystemExit:
        fail(f"{model} could not be downloaded; `make demo FAMILY=qwen2vl` needs no network")
    train = shapes.write_parcels(out / "data/train.jsonl", 48)
    test = shapes.write_parcels(out / "data/test.jsonl", 20)
    return model, train, test


def coloured_shapes(family: str, out: Path) -> tuple[object, Path, Path]:
    """A small randomly initialized model, and the training and test files of the shapes task."""
    kind = {"visualglm": "chinese", "blip2": "captions"}.get(family, "english")
    names = shapes.CHINESE if kind == "chinese" else None
    train = shapes.write_task(out / "data/train.jsonl", 1200, shapes.QUESTIONS[kind], names)
    test = shapes.write_task(out / "data/test.jsonl", 60, shapes.QUESTIONS[kind], names)
    return random_model.write(family, out / "model", [train]), train, test


def show_answers(trained: Path, test: Path) -> None:
    """Print a few of the run's final answers next to those of the pretrained model."""
    edge = files.read_mapping(trained / "config.json")["longest_edge"]
    untuned = train_smolvlm.load(None, longest_edge=edge, max_new_tokens=24)
    answers = files.read_log(trained / "predictions.jsonl")
    for row, after in list(zip(files.read_log(test), answers, strict=True))[:4]:
        image = test.parent / row["image"]
        print(f"\n{image}: {row['question']}")
        print(f"  right   {row['answer']}")
        print(f"  before  {untuned(image, row['question'])}")
        print(f"  after   {after['prediction']}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("family", nargs="?", choices=RECIPES, default="smolvlm")
    parser.add_argument("--out", type=Path, help="by default runs/demo-FAMILY")
    args = parser.parse_args(argv)
    out = args.out or Path("runs", f"demo-{args.family}")
    if out.exists() and any(out.iterdir()):  # do not overwrite an earlier demo
        out = Path(tempfile.mkdtemp(prefix=f"{out.name}-", dir=out.parent))

    is_pretrained = args.family == "smolvlm"
    model, train, test = parcels(out) if is_pretrained else coloured_shapes(args.family, out)

    # The run ends with a control on shuffled images, where the text alone cannot give the answer.
    paths = ["--model", model, "--data", train, "--val-data", test, "--out", out / "run"]
    run(args.family, *paths, *RECIPES[args.family].split(), "--eval-every", 200)
    report.main([str(out / "run"), "--out", str(out / "report.html")])
    if is_pretrained:
        show_answers(out / "run", test)

    log = files.read_log(out / "run/log.jsonl")
    before, *_, after = (line["val_exact_match"] for line in log if "val_exact_match" in line)
    shuffled = files.read_mapping(out / "run/shuffled/metrics.json")["exact_match"]
    print(
        f"\nHeld-out exact match: {before:.0%} before, {after:.0%} after, "
        f"{shuffled:.0%} with shuffled images."
    )
    if after < 0.9:
        fail("the demo should reach 90%")


if __name__ == "__main__":
    main()
