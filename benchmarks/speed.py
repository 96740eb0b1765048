"""Time train_qwen3vl.py beside other trainers, on random weights and with no network.

python -m benchmarks.speed --vqa-rad vqa-rad --out runs/speed
python -m benchmarks.speed --vqa-rad vqa-rad --out runs/speed --model Qwen3.5-4B --works vqa

On a GPU the model has its real size, and on a CPU it is scaled down. The peers need torchvision,
trl and unsloth, so give them an environment of their own and run this with its Python.
A second command may use the same --out, and then finds the rows and the models there.
"""

import argparse
import importlib.util
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import vltune.train_qwen3vl as script

from benchmarks import workloads
from benchmarks.jobs import HAS_GPU, WORKS
from vltune import files
from vltune.data import dataset
from vltune.run import recalling
from vltune.tree.packing import IGNORE

PEERS = {
    "vqa": ["trl", "unsloth"],
    "pages": ["trl", "unsloth"],
    "answers": ["generate"],
    "tokens": [],
    "grpo": ["trl"],
}


def operations_in_a_row(model: Path, data: Path) -> float:
    """Of the linear layers, on pages. A frozen weight has one product forward, and one backward."""
    given = {"mode": "ask", "model": str(model), "device": "cpu"}
    prompter = script.SCRIPT.prompter_for(recalling.resolve(script.Options, given))
    sizes = script.sizes(prompter.opts)
    samples, _ = dataset.read_samples(str(data), prompter.opts, ["train"])

    counts = []
    for row in map(prompter.row, samples):
        supervised = sum(label != IGNORE for label in row.labels)
        count = 4 * sizes.decoder.weights * len(row.ids)
        count += 4 * sizes.decoder.width * sizes.vocabulary * supervised
        count += 2 * sizes.tower.weights * sizes.patches * row.pictures[0].tokens
        counts.append(count)
    return statistics.mean(counts)


def describe(name: str, figures: dict[str, Any], model: Path) -> str:
    """What a work's steps come to. The first ones compile, and are in the whole time."""
    work, steps = WORKS[name], figures["steps"]
    if name == "answers":
        return f"{work.rows / steps[0]:.1f} rows a second"
    if name == "tokens":
        short, long = statistics.mean(steps[1 : work.tokens // 10]), statistics.mean(steps[1:])
        return f"{1e3 * short:.1f} ms a round, and {1e3 * long:.1f} in answers ten times as long"
    if name == "grpo":
        return f"{statistics.median(steps[1:]):.2f} s a step"

    later = steps[len(steps) // (work.epochs if name == "vqa" else 2) :]
    speed = work.batch / statistics.mean(later)
    said = f"{speed:.1f} rows a second, {1e3 * statistics.median(later):.0f} ms the median step"
    if name == "pages":
        operations = operations_in_a_row(model, model.parent / "pages.jsonl")
        said += f", {speed * operations / 1e12:.3g} TFLOP/s"
    return said


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    usual = "Qwen3-VL-2B" if HAS_GPU else "small"
    installed = [name for name in ("trl", "unsloth") if importlib.util.find_spec(name)]
    parser.add_argument("--vqa-rad", type=Path, required=True, help="the folder of VQA-RAD")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", choices=workloads.MODELS, default=usual)
    parser.add_argument("--works", nargs="*", choices=WORKS, default=list(WORKS))
    parser.add_argument("--trainers", nargs="+", default=["vltune", "generate", *installed])
    parser.add_argument("--flags", default="--compile" if HAS_GPU else "", help="for vltune")
    args = parser.parse_args()

    model = args.out / args.model
    if not (args.out / "pages").exists():
        workloads.write_rows(args.vqa_rad, args.out)
    if not model.exists():
        workloads.write_model(args.model, args.out)

    # The jobs import side by side, and then take turns.
    folder = Path(tempfile.mkdtemp(prefix="jobs-", dir=args.out))
    jobs = {}
    for work in args.works:
        for trainer in ["vltune", *PEERS[work]]:
            if trainer in args.trainers:
                out = folder / f"{work}-{trainer}"
                command = [sys.executable, "-m", "benchmarks.jobs", trainer, work, model, out]
                with out.with_suffix(".txt").open("w") as printed:
                    words = [*map(str, command), *args.flags.split()]
                    jobs[work, trainer] = subprocess.Popen(words, stdout=printed, stderr=printed)
    for job in jobs.values():
        job.wait()

    print(f"| {args.model} | Trainer | Speed | Whole job, s | Peak GB |\n" + "|---" * 5 + "|")
    for work, trainer in jobs:
        out = folder / f"{work}-{trainer}.json"
        cells = f"failed; see {out.with_suffix('.txt')} | |"
        if figures := files.read_optional(out):
            cells = describe(work, figures, model)
            cells += f" | {figures['seconds']:.1f} | {figures['peak_gb']:.1f}"
        print(f"| {work} | {trainer} | {cells} |")


if __name__ == "__main__":
    main()
