"""Time vltune's defaults against other trainers: a steady-state step, and the whole process.

python -m benchmarks.speed --vqa-rad vqa-rad --out runs/speed
python -m benchmarks.speed --vqa-rad vqa-rad --out runs/speed --model Qwen3-VL-2B

The model is the pretrained SmolVLM or, on a GPU, a full-size Qwen with random weights.
The peers need trl, and on a GPU perhaps unsloth. Run this with the Python that has them.
"""

import argparse
import importlib.util
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import vltune.train_smolvlm as train_smolvlm

from benchmarks import workloads
from benchmarks.jobs import WORKS
from vltune import files
from vltune.model import pretrained

PEERS = {
    "shared": ["trl", "unsloth"],
    "distinct": ["trl", "unsloth"],
    "answers": ["generate"],
    "grpo": ["trl"],
}
HEADER = "Workload", "Trainer", "Step, ms", "Times ours", "Process, s", "Times ours", "Peak GB"


class Timing(NamedTuple):
    process_seconds: float
    step_seconds: float | None  # None for a workload that does not train
    peak_gb: float


def steady_step(step_times: list[float]) -> float | None:
    """The median time between optimizer steps, over the second half of a run."""
    seconds = [after - before for before, after in itertools.pairwise(step_times)]
    return statistics.median(seconds[len(seconds) // 2 :]) if seconds else None


def run_job(trainer: str, work: str, arguments: list[object], folder: Path) -> Timing:
    out = Path(tempfile.mkdtemp(prefix=f"{work}-{trainer}-", dir=folder))
    family, model, data, *more = arguments
    command = [sys.executable, "-m", "benchmarks.jobs", trainer, work]
    command += map(str, [family, model, data, out, *more])

    began = time.perf_counter()
    with out.with_suffix(".txt").open("w") as printed:
        status = subprocess.run(command, stdout=printed, stderr=printed).returncode
    seconds = time.perf_counter() - began
    if status:
        raise SystemExit(f"{trainer} failed on {work}; see {out.with_suffix('.txt')}")

    figures = files.read_mapping(out.with_suffix(".json"))
    return Timing(seconds, steady_step(figures["step_times"]), figures["peak_gb"])


def table_row(work: str, trainer: str, timing: Timing, ours: Timing) -> str:
    step = ["", ""]
    if timing.step_seconds and ours.step_seconds:
        step_ratio = timing.step_seconds / ours.step_seconds
        step = [f"{1000 * timing.step_seconds:,.0f}", f"{step_ratio:.1f}"]
    process_ratio = timing.process_seconds / ours.process_seconds
    process = [f"{timing.process_seconds:.1f}", f"{process_ratio:.1f}"]
    return "| " + " | ".join([work, trainer, *step, *process, f"{timing.peak_gb:.2f}"]) + " |"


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
    parser.add_argument("--runs", type=int, default=3, help="vltune runs, to take the median of")
    parser.add_argument("--peer-batch", type=int, default=0, help="a peer's micro-batch size")
    parser.add_argument("--flags", default="", help="extra flags for vltune")
    args = parser.parse_args()

    # Prepare the data and the model before any timing starts.
    family = "smolvlm" if args.model == "SmolVLM" else "qwen3vl"
    data = {}
    for name, work in WORKS[family].items():
        data[name] = workloads.write_rows(work, args.vqa_rad, args.out / f"{name}.jsonl")
    if family == "smolvlm":
        model = pretrained.model_folder(train_smolvlm.Options.model, weights=True)
    elif not (model := args.out / args.model).exists():
        workloads.write_qwen(args.model, model, list(data.values()))

    print(f"| {' | '.join(HEADER)} |\n" + "|---" * len(HEADER) + "|")
    for name in [name for name in data if name in (args.works or data)]:
        arguments = [family, model, data[name], args.peer_batch, *args.flags.split()]
        runs = [run_job("vltune", name, arguments, args.out) for _ in range(args.runs)]
        ours = sorted(runs)[len(runs) // 2]
        print(table_row(name, "vltune", ours, ours), flush=True)
        for peer in PEERS[name]:
            if peer in args.peers:
                theirs = run_job(peer, name, arguments, args.out)
                print(table_row(name, peer, theirs, ours), flush=True)


if __name__ == "__main__":
    main()
