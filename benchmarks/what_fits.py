"""Print the table of GPU memory in docs/multi-gpu.md, by the estimate that the scripts use.

python -m benchmarks.what_fits
"""

import importlib
import io
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from vltune.tools import random_model, real_sizes

from vltune import cli
from vltune.model import memory
from vltune.run import config_merge

WAYS = {"LoRA": {}, "QLoRA": {"quantize": "4bit"}, "Full": {"tune": "full"}}


def fewest_cards(opts: Any, sizes: memory.Sizes, gigabytes: int) -> str:
    for ranks in (1, 2, 4, 8, 16, 32, 64):
        if memory.choose(opts.but(shard=ranks > 1), sizes, (gigabytes - 1) * 1e9, ranks):
            return str(ranks)
    return "none"


def defaults_for(name: str, folder: Path) -> tuple[Any, memory.Sizes]:
    family, shape = real_sizes.RELEASES[name]
    with redirect_stdout(io.StringIO()):
        data = real_sizes.write_questions(folder / "data", 1)
        model = real_sizes.write(family, shape, folder / "model", [data], "meta")
    script = importlib.import_module(f"vltune.{random_model.script_of(family)}")
    given = {"mode": "check", "model": str(model), "data": [str(data)], "device": "cpu"}
    opts = config_merge.resolve(script.Options, given)
    cli.resolve_options(opts)
    return opts, memory.measure(script.Model, script.Prompter(opts), script.SCRIPT.model_sizes)


def main() -> None:
    print(
        "| Model | Tuning | Weights, GB | Packs of 4,096 | Minimum, GB | 24 GB GPUs | 80 GB GPUs |"
    )
    print("|---" * 7 + "|")
    for name in real_sizes.RELEASES:
        with tempfile.TemporaryDirectory() as folder:
            defaults, sizes = defaults_for(name, Path(folder))
        for method, flags in WAYS.items():
            opts = defaults.but(**flags)
            needs = [memory.weight_bytes(opts, sizes)]
            needs.append(memory.needed(opts, sizes, 4096, checkpointing=False))
            needs.append(memory.needed(opts, sizes, 1024, checkpointing=True))
            cells = [name if method == "LoRA" else "", method, *(f"{b / 1e9:.0f}" for b in needs)]
            cells += [fewest_cards(opts, sizes, gigabytes) for gigabytes in (24, 80)]
            print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
