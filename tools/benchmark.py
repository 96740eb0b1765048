"""Time train_qwen2vl.py against TRL's SFTTrainer, as whole processes, in turn, each from a cold cache.

python tools/benchmark.py --data vqa-rad/train.jsonl --out runs/benchmark --peer trl --ablate

Without --model it uses Qwen2-VL-2B scaled down, with random weights. TRL needs torchvision, so give it an
environment of its own and run this file with that Python: both sides then have the same torch.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common
from tools import random_model

HERE = Path(__file__).resolve().parent
BATCH, EPOCHS = 8, 3
SCALED = {"intermediate_size": 4480, "num_attention_heads": 6, "num_key_value_heads": 1, "vocab_size": 10852}
TOWER = {"embed_dim": 640, "num_heads": 8}
TARGETS = "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj"
WITHOUT = {"the cache": "--cache-gb 0", "the shared prefix": "--no-share-prefix", "packing": "--pack-tokens 1"}


def choose_rows(args: argparse.Namespace) -> dict[str, Path]:
    """Two workloads: rows as they come, image by image, and a row from each of as many images."""
    opts = common.Options(image_root=args.image_root, out=str(args.out))
    samples = common.read_samples(args.data, opts, "Describe this image.", ["train", "val", "test"])[0]
    groups = [[samples[i] for i in group] for group in common.group_by_image(samples) if samples[group[0]].images]
    chosen = {"shared": list(itertools.chain(*(group[:5] for group in groups))), "distinct": [g[0] for g in groups]}
    for name, rows in chosen.items():
        common.write_json(args.out / f"{name}.jsonl", *(sample.as_record() for sample in rows[: args.rows]))
    return {name: args.out / f"{name}.jsonl" for name in args.workloads}


def measure(command: list[object], out: Path) -> str:
    """A table's cells: the tokens of a row, which show that trainers do the same work; seconds; and peak memory."""
    start = time.perf_counter()
    with out.with_suffix(".txt").open("w") as printed:
        process = subprocess.Popen([*map(str, command), "--out", out], stdout=printed, stderr=printed)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        common.fail(f"{command[1]} failed; its output is in {printed.name}")
    whole, log = time.perf_counter() - start, common.read_log(out / "log.jsonl")
    seconds, first = [BATCH / line["samples_per_s"] for line in log], len(log) // EPOCHS
    memory = log[-1]["peak_memory_gb"] if torch.cuda.is_available() else usage.ru_maxrss * 1024 / 1e9
    tokens = statistics.mean(line["tokens_per_s"] / line["samples_per_s"] for line in log)
    later = sum(seconds[first:]) / (EPOCHS - 1)
    return f"{tokens:.0f} | {whole:.1f} | {sum(seconds[:first]):.1f} | {later:.1f} | {memory:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", required=True, help="anything that the scripts take")
    parser.add_argument("--image-root")
    parser.add_argument("--model", help="real weights: a hub id or a folder")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    parser.add_argument("--rows", type=int, default=64, help="a multiple of 8")
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--workloads", nargs="+", choices=["shared", "distinct"], default=["shared", "distinct"])
    parser.add_argument("--peer", nargs="*", default=[], help="trl, swift, or swift=PYTHON for another environment")
    parser.add_argument("--ablate", action="store_true", help="time the shared rows without each speed measure too")
    args = parser.parse_args()
    if args.out.exists() or args.rows < 8 or args.rows % 8:
        common.fail("--out must be a new folder, so that caches are cold, and --rows a multiple of 8")
    workloads = choose_rows(args)
    model = args.model or random_model.write(
        "qwen2vl", args.out / "model", [Path(args.data)], 768, 4, SCALED["vocab_size"], **SCALED, vision_config=TOWER
    )
    recipe = ["--epochs", EPOCHS, "--batch-size", BATCH, "--lora-rank", 16, "--lr", 1e-4, "--max-pixels", 448 * 448]
    recipe += ["--dtype", args.dtype, "--lora-targets", *TARGETS.split()]
    peers = {name: python or sys.executable for name, _, python in (peer.partition("=") for peer in args.peer)}
    ours = [sys.executable, HERE.parent / "train_qwen2vl.py", "--log-every", 1, "--lora-dropout", 0]
    print("| Rows | Trainer | Tokens a row | Whole process, s | First epoch, s | Each later epoch, s | Peak GB |")
    print("|---" * 7 + "|")
    for name, data in workloads.items():
        trainers = {"vltune": ours} | {
            peer: [python, HERE / "benchmark_peers.py", peer] for peer, python in peers.items()
        }
        if args.ablate and name == "shared":
            trainers |= {f"vltune without {what}": [*ours, *flags.split()] for what, flags in WITHOUT.items()}
        for number, (trainer, command) in enumerate(trainers.items()):
            figures = measure([*command, "--model", model, "--data", data, *recipe], args.out / f"{name}-{number}")
            print(f"| {name} | {trainer} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
