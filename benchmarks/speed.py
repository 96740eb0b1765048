"""Time whole commands beside other trainers, and give each part's share of the device's rate.

python -m benchmarks.speed --vqa-rad vqa-rad --out runs/speed
python -m benchmarks.speed --vqa-rad vqa-rad --out runs/speed --model Qwen3.5-4B --flags=--compile

The model is the released SmolVLM, or for a GPU a Qwen of its real size with random weights.
The peers need trl, and on a GPU perhaps unsloth. Run this with the Python that has them.
"""

import argparse
import importlib
import importlib.util
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import vltune.train_smolvlm as train_smolvlm

from benchmarks import workloads
from benchmarks.jobs import DTYPE, HAS_GPU, ONE_TILE, WORKS, now
from vltune import files
from vltune.model import memory, pretrained
from vltune.options import DTYPES
from vltune.run import config_merge

PEERS = {
    "shared": ["trl", "unsloth"],
    "distinct": ["trl", "unsloth"],
    "answers": ["generate"],
    "grpo": ["trl"],
}
HEADER = "Work", "Trainer", "Whole process, s", "Times ours", "Peak GB", "Tower's share", "Steps'"


def product_rate() -> float:
    """The device's FLOP a second in a large product: the median at its best size."""
    rates = []
    for side in (4096, 8192) if HAS_GPU else (1024, 2048, 4096):
        matrix = torch.randn(side, side, device="cuda" if HAS_GPU else "cpu").to(DTYPES[DTYPE])
        seconds = []
        for _ in range(9):
            began = now()
            torch.nn.functional.linear(matrix, matrix)
            seconds.append(now() - began)
        rates.append(2 * side**3 / statistics.median(seconds))
    return max(rates)


def sizes_of(family: str, model: str) -> memory.Sizes:
    script = importlib.import_module(f"vltune.train_{family}").SCRIPT
    given: dict[str, Any] = {"mode": "ask", "model": model, "device": "cpu"}
    if family == "smolvlm":
        given["longest_edge"] = ONE_TILE
    return script.Model.sizes(script.prompter_for(config_merge.resolve(script.Options, given)))


def fractions(figures: dict[str, Any], sizes: memory.Sizes) -> tuple[float, float]:
    """Of the device's rate, in the tower and in the steps. Only products that are needed count.

    A frozen weight has one product forward, and in the decoder one more backward. The tower's
    attention counts too, over an image of the largest size. The adapters and the head do not.
    """
    tower, steps = figures["tower"], figures["steps"]
    in_an_image = sizes.patches * (sizes.row_tokens - memory.TEXT_TOKENS)
    a_patch = 2 * sizes.tower.weights + 4 * sizes.tower.depth * sizes.tower.width * in_an_image
    in_tower = a_patch * sizes.patches * tower["tokens"] / tower["seconds"]

    a_token = statistics.median(step["seconds"] / max(step["tokens"], 1) for step in steps)
    return in_tower / figures["rate"], 4 * sizes.decoder.weights / a_token / figures["rate"]


def run_job(trainer: str, work: str, arguments: list[object], folder: Path) -> dict[str, Any]:
    """One process, with the device's rate as it was just before and after."""
    out = Path(tempfile.mkdtemp(prefix=f"{work}-{trainer}-", dir=folder))
    family, model, data, *more = arguments
    words = [
        sys.executable,
        "-m",
        "benchmarks.jobs",
        trainer,
        work,
        family,
        model,
        data,
        out,
        *more,
    ]

    before = product_rate()
    began = time.perf_counter()
    with out.with_suffix(".txt").open("w") as printed:
        status = subprocess.run(list(map(str, words)), stdout=printed, stderr=printed).returncode
    seconds = time.perf_counter() - began
    if status:
        raise SystemExit(f"{trainer} failed on {work}; see {out.with_suffix('.txt')}")
    rate = (before + product_rate()) / 2
    return files.read_mapping(out.with_suffix(".json")) | {"seconds": seconds, "rate": rate}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    installed = [name for name in ("trl", "unsloth") if importlib.util.find_spec(name)]
    parser.add_argument("--vqa-rad", type=Path, required=True, help="the folder of VQA-RAD")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", choices=["SmolVLM", *workloads.QWENS], default="SmolVLM")
    parser.add_argument("--works", nargs="+", choices=PEERS, help="by default all of the model's")
    parser.add_argument("--peers", nargs="*", default=["generate", *installed])
    parser.add_argument("--runs", type=int, default=3, help="of ours, of which the median counts")
    parser.add_argument("--peer-batch", type=int, default=0, help="rows in a peer's training pass")
    parser.add_argument("--flags", default="", help="for vltune")
    args = parser.parse_args()

    # The rows and the model, before any clock runs.
    family = "smolvlm" if args.model == "SmolVLM" else "qwen3vl"
    data = {}
    for name, work in WORKS[family].items():
        data[name] = workloads.write_rows(work, args.vqa_rad, args.out / f"{name}.jsonl")
    if family == "smolvlm":
        model = pretrained.model_folder(train_smolvlm.Options.model, weights=True)
    elif not (model := args.out / args.model).exists():
        workloads.write_qwen(args.model, model, list(data.values()))
    sizes = sizes_of(family, str(model))

    print(f"| {' | '.join(HEADER)} |\n" + "|---" * len(HEADER) + "|")
    for name in [name for name in data if name in (args.works or data)]:
        arguments = [family, model, data[name], args.peer_batch, *args.flags.split()]
        runs = [run_job("vltune", name, arguments, args.out) for _ in range(args.runs)]
        ours = sorted(runs, key=lambda figures: figures["seconds"])[len(runs) // 2]
        parts = " |"
        if name in ("shared", "distinct"):
            tower, steps = fractions(ours, sizes)
            parts = f"{tower:.0%} | {steps:.0%} of {ours['rate'] / 1e9:,.0f} GFLOP/s"
        print(f"| {name} | vltune | {ours['seconds']:.1f} | | {ours['peak_gb']:.2f} | {parts} |")

        for peer in [peer for peer in PEERS[name] if peer in args.peers]:
            theirs = run_job(peer, name, arguments, args.out)
            times = f"{theirs['seconds']:.1f} | {theirs['seconds'] / ours['seconds']:.1f}"
            print(f"| {name} | {peer} | {times} | {theirs['peak_gb']:.2f} | | |", flush=True)


if __name__ == "__main__":
    main()
