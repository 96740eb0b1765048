"""Measure the memory that --shard saves, on a Linux CPU, with a random model of 400M parameters.

python -m benchmarks.sharding --out runs/sharding   # takes 12 GB of memory and 20 GB of disk

It runs two steps of full fine-tuning, evaluates, generates and saves, first in one process and then
on two ranks. Finally it exports. The peak is resident memory, including memory-mapped files.
"""

import argparse
import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers
from vltune.tools import random_model, shapes

from vltune.errors import fail

SCRIPT = Path(__file__).resolve().parents[1] / "train_qwen2vl.py"


def write_model(folder: Path, data: Path) -> None:
    """Write a model that is nearly all in its 32 decoder layers, in bf16 shards of up to 400 MB."""
    tower = {"depth": 1, "embed_dim": 64}
    random_model.write("qwen2vl", folder, [data], 1024, 32, vision_config=tower)
    loader = transformers.AutoModelForImageTextToText
    model = loader.from_pretrained(folder, dtype=torch.bfloat16)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="400MB")
    print(f"{model.num_parameters() / 1e6:.0f} million parameters\n")


def peak_of(command: list[object], out: Path) -> float:
    """Run a command, and return its peak resident memory in GB."""
    with out.with_suffix(".txt").open("w") as printed:
        args = [*map(str, command), "--out", str(out)]
        process = subprocess.Popen(args, stdout=printed, stderr=printed)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        fail(f"{command[1]} failed; its output is in {printed.name}")
    return usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    out = parser.parse_args().out
    if out.exists():
        fail(f"{out} exists; give a new folder as --out")
    data = shapes.write_task(out / "data/rows.jsonl", 2, shapes.QUESTIONS["captions"])
    # Build the model in a subprocess, since a child inherits its parent's peak memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(write_model, out / "model", data).result()

    flags = [SCRIPT, "--model", out / "model", "--device", "cpu"]
    recipe = [*flags, "--data", data, "--val-data", data, "--tune", "full", "--max-steps", 2]
    recipe += ["--max-new-tokens", 2, "--eval-batch-size", 1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    torchrun += ["--master-addr", "127.0.0.1"]
    commands = {
        "One process": [sys.executable, *recipe, "--batch-size", 2],
        "The larger of two sharded ranks": [*torchrun, *recipe, "--batch-size", 1, "--shard"],
        "Exporting that run": [sys.executable, *flags, "--mode", "export", "--init", out / "1"],
        "Importing the script": [sys.executable, SCRIPT, "--help"],
    }
    print("| | Peak GB |\n|---|---|")
    for number, (name, command) in enumerate(commands.items()):
        peak = peak_of(command, out / str(number))
        print(f"| {name} | {peak:.2f} |", flush=True)
        shutil.rmtree(out / f"{number}/checkpoint", ignore_errors=True)


if __name__ == "__main__":
    main()
