"""Check the GPU: run the CUDA tests, then train a full-size model both eagerly and compiled.

python tools/gpu_check.py

It needs no network and no pretrained weights. The report is also written to runs/gpu-check.md.
"""

import argparse
import importlib.util
import io
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path

import torch

if not __package__:  # in a checkout, which need not be installed
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import vltune.train_qwen3vl as script
from vltune.tools import real_sizes

from vltune import files
from vltune.errors import fail

ROOT = Path(__file__).resolve().parents[1]
MODEL = "Qwen3-VL-2B"
ABOUT_THE_PATH = r"the decoder runs .*|warning: .* runs eagerly.*"


def run_tests() -> tuple[bool, str]:
    """Run the CUDA tests. Returns whether none failed, and pytest's summary line."""
    tests = ROOT / "tests/loop/test_cuda.py"
    if not (tests.exists() and importlib.util.find_spec("pytest")):
        return True, "not run, as they need pytest and a checkout"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", str(tests)]
    if importlib.util.find_spec("xdist"):
        command += ["-n", "auto", "--maxprocesses", "12", "--dist", "worksteal"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if done.returncode:
        print(done.stdout, done.stderr, file=sys.stderr)
    return done.returncode == 0, done.stdout.strip().rpartition("\n")[2]


def compare_paths(model: Path, data: Path, folder: Path) -> Iterator[str]:
    """Yield a Markdown table. Throughput is for the last epoch, when the feature cache is full."""
    yield "| Flag | Whole run, s | Rows per second | Last loss | Peak GB | Backend |"
    yield "|---" * 6 + "|"
    recipe = ["--model", model, "--data", data, "--epochs", 3, "--log-every", 1]
    recipe += ["--batch-size", 16]
    recipe += ["--val-fraction", 0.1, "--max-new-tokens", 8]  # so that it generates too
    recipe += ["--eval-every", 20]  # and trains again after the decode graphs are destroyed
    for flag in ("--no-compile", "--compile"):
        began = time.monotonic()
        with redirect_stdout(io.StringIO()) as printed:
            run = script.main([*recipe, flag, "--out", folder / flag[2:]])
        seconds = time.monotonic() - began

        log = [line for line in files.read_log(run / "log.jsonl") if "lr" in line]
        speed = statistics.median(line["samples_per_s"] for line in log if line["epoch"] > 2)
        loss, memory = log[-1]["loss"], log[-1]["peak_memory_gb"]
        backend = "; ".join(re.findall(ABOUT_THE_PATH, printed.getvalue()))
        yield f"| `{flag}` | {seconds:.0f} | {speed:.0f} | {loss:.3f} | {memory:.1f} | {backend} |"


def stayed_fast(said: str) -> bool:
    """A run that falls back to eager execution still succeeds, so only its output shows it."""
    return "as CUDA graphs" in said and "runs eagerly" not in said


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check.md"), help="the report")
    out = parser.parse_args(argv).out
    if not torch.cuda.is_available():
        print("There is no CUDA GPU here, so there is nothing to check.")
        return

    libraries = ", ".join(f"{name} {version}" for name, version in files.versions().items())
    passed, summary = run_tests()
    lines = [f"{torch.cuda.get_device_name()}, with {libraries}.", f"CUDA tests: {summary}."]
    print("\n".join(lines), flush=True)

    lines.append(f"\n{MODEL} with random weights, on five short questions per image:\n")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        data = real_sizes.write_questions(folder / "data", 48)
        model = real_sizes.write(*real_sizes.RELEASES[MODEL], folder / "model", [data], "cuda")
        lines += compare_paths(model, data, folder)

    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text("\n".join(lines) + "\n", "utf-8")
    print("", *lines, sep="\n")
    if not passed:
        fail("some CUDA tests failed; their output is above")
    if torch.cuda.get_device_capability()[0] >= 8 and not stayed_fast(lines[-1]):
        fail(f"{MODEL} fell back to eager execution; the table says why")


if __name__ == "__main__":
    main()
