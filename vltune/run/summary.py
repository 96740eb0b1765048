"""Whether a run worked: its scores before, after and with shuffled images, and what comes next."""

import shlex
from pathlib import Path
from typing import Any, NamedTuple

from vltune.files import read_log, read_optional
from vltune.options import Options
from vltune.ranks import print0
from vltune.run import migrate

CONTROL = "shuffled"  # the folder, inside a run's, of its last evaluation with the wrong images
ABOUT = ("step", "rows", "on", "notes")  # the keys of metrics.json that are no scores


class Summary(NamedTuple):
    step: int | None
    rows: str  # how many, and which
    header: list[str]
    table: list[list[str]]
    notes: list[str]


def read_metrics(folder: Path) -> dict[str, Any]:
    return migrate.upgrade_metrics(
        read_optional(folder / "metrics.json"), read_log(folder / "log.jsonl")
    )


def read_summary(run: Path) -> Summary | None:
    """Of a run's folder, or of its best/."""
    after = read_metrics(run)
    if not after:
        return None
    step = after["step"]
    columns = {"after" if step is None else f"after step {step}": after}

    log = read_log((run.parent if run.name == "best" else run) / "log.jsonl")
    first = next((line for line in log if "val_loss" in line), {})
    if step and first.get("step") == 0 and "not recorded" not in after["on"]:
        columns = {
            "before": {key.removeprefix("val_"): own for key, own in first.items()}
        } | columns
    control = read_optional(run / CONTROL / "metrics.json")
    if control and control["step"] == step:
        columns["with shuffled images"] = control

    table = []
    for name in [name for name in after if name not in (*ABOUT, "rouge1", "rouge2")]:
        values = [scores.get(name) for scores in columns.values()]
        table.append([name, *("" if value is None else f"{value:.4f}" for value in values)])
    rows = f"{after.get('rows', '')} {after['on']}".strip()
    return Summary(step, rows, ["", *columns], table, after.get("notes", []))


def show(found: Summary) -> None:
    print0(f"\nOn {found.rows}:")
    lines = [found.header, *found.table]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for name, *cells in lines:
        padded = [cell.rjust(width + 3) for cell, width in zip(cells, widths[1:], strict=True)]
        print0(f"  {name.ljust(widths[0])}{''.join(padded)}")
    for note in found.notes:
        print0(note)


def next_commands(opts: Options, program: str, weights_from: Path) -> list[str]:
    def command(mode: str, rest: str) -> str:
        return f"{program} --mode {mode} --init {shlex.quote(str(weights_from))} {rest}"

    predict = command("predict", "--data photos/ --out answers")
    if opts.prompt_needed:
        predict += ' --prompt "YOUR QUESTION"'
    if opts.labels:
        predict += f" --labels {shlex.join(opts.labels)}"
    score = command("eval", f"--data test.jsonl --out {shlex.quote(str(Path(opts.out, 'eval')))}")
    return [score, predict, command("export", "--out merged")]
