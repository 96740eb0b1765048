"""Watch a small model learn to see, on a CPU and with no download.

python tools/demo.py [qwen2vl|qwen3vl|qwen3_5|internvl|blip2|visualglm|xcomposer]

It writes a picture task and a random checkpoint in the release's layout, and runs the real script.
"""

import argparse
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

if not __package__:  # in a checkout, which need not be installed
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from vltune.tools import random_model, report, shapes

from vltune import files
from vltune.errors import fail

FROM_SCRATCH = (
    "--tune full --train-vision --train-projector "
    "--batch-size 24 --group-size 3 --warmup 0.1 --max-new-tokens 8"
)
RECIPES = {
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


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("family", nargs="?", choices=RECIPES, default="qwen2vl")
    parser.add_argument("--out", type=Path, help="by default runs/demo-FAMILY")
    args = parser.parse_args()
    out = args.out or Path("runs", f"demo-{args.family}")
    if out.exists() and any(out.iterdir()):  # an earlier demo stays
        out = Path(tempfile.mkdtemp(prefix=f"{out.name}-", dir=out.parent))

    # The task, and a model that has seen nothing.
    kind = {"visualglm": "chinese", "blip2": "captions"}.get(args.family, "english")
    names = shapes.CHINESE if kind == "chinese" else None
    train = shapes.write_task(out / "data/train.jsonl", 1200, shapes.QUESTIONS[kind], names)
    test = shapes.write_task(out / "data/test.jsonl", 60, shapes.QUESTIONS[kind], names)
    model = random_model.write(args.family, out / "model", [train])

    # Train it. A run ends by asking again with the wrong pictures, where the text is no help.
    places = ["--model", model, "--data", train, "--val-data", test, "--out", out / "run"]
    run(args.family, *places, *RECIPES[args.family].split(), "--eval-every", 200)
    report.main([str(out / "run"), "--out", str(out / "report.html")])

    log = files.read_log(out / "run/log.jsonl")
    before, *_, after = (line["val_exact_match"] for line in log if "val_exact_match" in line)
    shuffled = files.read_mapping(out / "run/shuffled/metrics.json")["exact_match"]
    print(
        f"\nHeld-out answers right: {before:.0%} before, {after:.0%} after, "
        f"{shuffled:.0%} with shuffled images."
    )
    if after < 0.9:
        fail("the demo should reach 90%")


if __name__ == "__main__":
    main()
