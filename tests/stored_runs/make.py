"""Store small runs, stopped after step 2 of 4, and the losses that their own version gives.

cd CHECKOUT_OF_A_RELEASE && PYTHONPATH=. python THIS_FILE FOLDER

It ran on the commit that released format 4. What it wrote is never edited. The repository keeps
four of each format's runs, chosen so that together they meet every migration.
"""

import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests/stored_runs/data"  # pictures of one colour, which every Pillow resizes alike
LORA = "--tune lora --lora-rank 2 --lora-dropout 0 --lr 1e-2"
ROWS = f"--data {DATA}/rows.jsonl"
COPIES = f"--data {DATA}/copies.jsonl"  # each image at two sizes, which format 4 splits apart
TASKS = f"--data {DATA}/rows.jsonl {DATA}/other.jsonl"
VAL_TASKS = TASKS.replace("--data", "--val-data")
REWARD = f"--reward {DATA}/reward.py:variety"

# The program, the checkpoint, the ranks and the flags. k and v have one shape, so a mix-up of
# their moments would load.
RUNS = {
    "copies": ("train_smolvlm", "smolvlm", 1, f"{COPIES} {LORA} --val-fraction 0.3 --best loss"),
    "qwen2vl": ("train_qwen2vl", "qwen2vl", 1, f"{ROWS} {LORA}"),
    "qwen2_5": ("train_qwen2vl", "qwen2vl/qwen2_5", 1, f"{ROWS} {LORA} --system Hello."),
    "qwen3vl": ("train_qwen3vl", "qwen3vl", 1, f"{ROWS} {LORA} --train-projector"),
    "qwen3_5": ("train_qwen3vl", "qwen3vl/qwen3_5", 1, f"{ROWS} {LORA} --lr 1e-3"),
    "internvl": ("train_internvl", "internvl", 1, f"{ROWS} {LORA}"),
    "blip2-1": ("train_blip2", "blip2", 1, f"{ROWS} --lr 1e-3 --dropout 0"),
    "blip2-2": ("train_blip2", "blip2/opt", 1, f"{ROWS} {LORA} --dropout 0 --no-train-projector"),
    "visualglm": ("train_visualglm", "visualglm", 1, f"{ROWS} {LORA}"),
    "xcomposer": ("train_xcomposer", "xcomposer", 1, f"{ROWS} {LORA}"),
    "default-recipe": ("train_qwen3vl", "qwen3vl", 1, f"{ROWS} --lora-rank 2 --val-fraction 0.25"),
    "best": ("train_qwen3vl", "qwen3vl", 1, f"{ROWS} {LORA} --val-fraction 0.25 --best loss"),
    "moelora": (
        "train_qwen2vl",
        "qwen2vl/qwen2_5",
        1,
        f"{TASKS} {LORA} --tune moelora --experts 2",
    ),
    "sharded": ("train_qwen3vl", "qwen3vl", 2, f"{ROWS} {LORA} --shard --batch-size 2"),
    "two-ranks": ("train_internvl", "internvl/qwen2", 2, f"{ROWS} --tune full --batch-size 2"),
    "dpo": ("recipes.dpo", "qwen3vl", 1, f"qwen3vl --data {DATA}/pairs.jsonl {LORA}"),
    "grpo": ("recipes.grpo", "qwen3vl", 1, f"qwen3vl {ROWS} {LORA} {REWARD} --samples 4"),
    "continual": ("train_qwen2vl", "qwen2vl", 1, f"{TASKS} {VAL_TASKS} {LORA} --continual"),
}
SHORT = "--max-steps 4 --batch-size 4 --log-every 1 --max-new-tokens 4 --cache-gb 0 --device cpu"


def child(program, stop, *flags):
    log_class = importlib.import_module("vltune.run.runlog").RunLog
    usual = log_class.step

    def step(log, number, **values):
        usual(log, number, **values)
        if number == int(stop):
            signal.raise_signal(signal.SIGTERM)

    log_class.step = step
    importlib.import_module(program).main(list(flags))


def run(program, flags, ranks=1, stop=0):
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29611", "WORLD_SIZE": str(ranks)}
    command = [sys.executable, __file__, "child", program, str(stop), *flags.split()]
    own = [os.environ | group | {"RANK": str(rank)} for rank in range(ranks)]
    for process in [subprocess.Popen(command, env=environment) for environment in own]:
        assert process.wait() == (143 if stop else 0)


def column(file, key):
    return [line[key] for line in map(json.loads, file.read_text().splitlines()) if key in line]


def store(name, folder):
    program, fixture, ranks, flags = RUNS[name]
    family = "qwen3vl " * program.startswith("recipes")
    script = importlib.import_module("train_qwen3vl" if family else program)
    out = Path(tempfile.mkdtemp(), name)
    model = ROOT / "tests/fixtures" / fixture / "checkpoint"

    def losses(run=out):
        scores = Path(tempfile.mkdtemp())
        task = "--task other" * (name == "moelora")
        script.main(f"--mode eval {ROWS} --init {run} --out {scores} {task}".split())
        return column(scores / "predictions.jsonl", "loss")

    flags = flags.removeprefix(family)
    run(program, f"{family}{SHORT} --model {model} {flags} --out {out}", ranks, stop=2)
    shutil.copytree(out, folder / name, ignore=shutil.ignore_patterns(".lock"))
    for file in (folder / name).rglob("*.json*"):
        text = file.read_text().replace(str(ROOT), "{ROOT}")
        file.write_text(text.replace(str(out), name))

    found = {"stored": losses(out / "task-0" if name == "continual" else out)}
    run(program, f"{family}--resume --out {out}", ranks)
    found["steps"] = column(out / "log.jsonl", "loss")
    found["rates"] = column(out / "log.jsonl", "lr")
    found["validation"] = column(out / "log.jsonl", "val_loss")
    return found | {"finished": losses()}


def store_joined_export(folder):
    """The one of the format before, trained on and exported again."""
    main, scratch = importlib.import_module("train_internvl").main, Path(tempfile.mkdtemp())
    earlier, export = ROOT / "tests/stored_runs/format_3/joined-export", folder / "joined-export"
    main(f"{SHORT} {ROWS} {LORA} --model {earlier} --out {scratch}/run".split())
    main(f"--mode export --init {scratch}/run --out {export}".split())
    main(f"--mode eval {ROWS} --model {export} --out {scratch}/eval".split())
    losses = column(scratch / "eval/predictions.jsonl", "loss")
    export.with_suffix(".json").write_text(json.dumps(losses) + "\n")


if __name__ == "__main__" and sys.argv[1] == "child":
    child(*sys.argv[2:])
elif __name__ == "__main__":
    target = Path(sys.argv[1])
    expected = {name: store(name, target) for name in RUNS}
    (target / "losses.json").write_text(json.dumps(expected, indent=1) + "\n")
    store_joined_export(target)
