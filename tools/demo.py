"""Watch a small model learn to see, on a CPU and with no download.

python tools/demo.py [qwen2vl|internvl|blip2|visualglm|xcomposer]

Writes a picture task and a random checkpoint in the release's layout, and runs the real script on them.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tools import random_model, report, shapes

FROM_SCRATCH = (
    "--tune full --train-vision --train-projector --batch-size 24 --group-size 3 --warmup 0.1 --max-new-tokens 8"
)
RECIPES = {
    "qwen2vl": f"{FROM_SCRATCH} --lr 1e-3 --max-steps 600",
    "internvl": f"{FROM_SCRATCH} --lr 1e-3 --max-steps 600",
    "blip2": "--train-vision --batch-size 24 --max-new-tokens 8 --dropout 0 --lr 5e-4 --max-steps 500",
    "visualglm": f"{FROM_SCRATCH} --lr 5e-4 --grad-clip 1 --max-steps 1500",
    "xcomposer": f"{FROM_SCRATCH} --lr 1e-3 --max-steps 600",
}


def run(family: str, *flags: object) -> None:
    command = [str(Path(__file__).resolve().parents[1] / f"train_{family}.py"), *map(str, flags)]
    print(f"\n$ python {shlex.join(command)}", flush=True)
    if status := subprocess.run([sys.executable, *command], check=False).returncode:
        raise SystemExit(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("family", nargs="?", choices=RECIPES, default="qwen2vl")
    parser.add_argument("--out", type=Path, help="by default runs/demo-FAMILY, or a new name if that is taken")
    args = parser.parse_args()
    out = args.out or Path("runs", f"demo-{args.family}")
    if out.exists() and any(out.iterdir()):
        out = Path(tempfile.mkdtemp(prefix=f"{out.name}-", dir=out.parent))

    kind = {"visualglm": "chinese", "blip2": "captions"}.get(args.family, "english")
    questions, names = shapes.QUESTIONS[kind], shapes.CHINESE if kind == "chinese" else None
    train = shapes.write_task(out / "data/train.jsonl", 1200, questions, names)
    test = shapes.write_task(out / "data/test.jsonl", 60, questions, names)
    model = random_model.write(args.family, out / "model", [train])

    recipe = [*RECIPES[args.family].split(), "--eval-every", 200]
    run(args.family, "--model", model, "--data", train, "--val-data", test, "--out", out / "run", *recipe)
    control = ["--mode", "eval", "--shuffle-images", "--max-new-tokens", 8]
    run(args.family, *control, "--init", out / "run", "--data", test, "--out", out / "shuffled")

    report.main([str(out / "run"), "--out", str(out / "report.html")])
    lines = map(json.loads, (out / "run/log.jsonl").read_text(encoding="utf-8").splitlines())
    before, *_, after = (line["val_exact_match"] for line in lines if "val_exact_match" in line)
    shuffled = json.loads((out / "shuffled/metrics.json").read_text())["exact_match"]
    print(f"\nHeld-out answers right: {before:.0%} before, {after:.0%} after, {shuffled:.0%} with shuffled images.")
    if after < 0.9:
        raise SystemExit("error: the demo should reach 90%")


if __name__ == "__main__":
    main()
