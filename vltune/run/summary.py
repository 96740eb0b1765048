"""Whether a run worked: its scores before, after and with shuffled images, and what comes next."""

import shlex
from pathlib import Path
from typing import Any, NamedTuple

from vltune.files import read_log, read_optional
from vltune.options import Options, flag
from vltune.ranks import print0
from vltune.run import migrate
from vltune.scores import doubt, scoring

BEFORE = "before"  # the folder, inside a run's, of its evaluation at step 0
CONTROL = "shuffled"  # and that of its last one, with the wrong images
ABOUT = ("step", "rows", "on", "notes", "images", "intervals")  # no scores, in metrics.json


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


def cell(scores: dict[str, Any], name: str) -> str:
    if scores.get(name) is None:
        return ""
    return doubt.in_digits(scores[name], scores.get("intervals", {}).get(name))


def read_summary(run: Path) -> Summary | None:
    """Of a run's folder, or of its best/."""
    after = read_metrics(run)
    if not after:
        return None
    step = after["step"]
    columns = {"after" if step is None else f"after step {step}": after}

    whole = run.parent if run.name == "best" else run
    first = next((line for line in read_log(whole / "log.jsonl") if "val_loss" in line), {})
    if step and first.get("step") == 0 and "not recorded" not in after["on"]:
        logged = {key.removeprefix("val_"): own for key, own in first.items()}
        columns = {"before": logged | read_optional(whole / BEFORE / "metrics.json")} | columns
    control = read_optional(run / CONTROL / "metrics.json")
    if control and control["step"] == step:
        columns["with shuffled images"] = control

    table = []
    for name in [name for name in after if name not in (*ABOUT, "rouge1", "rouge2")]:
        table.append([name, *(cell(scores, name) for scores in columns.values())])
    rows = f"{after.get('rows', '')} {after['on']}".strip()
    if "images" in after:
        rows += f" ({after['images']} images), with 95% intervals"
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


def typed(name: str, *values: object) -> str:
    """A flag as it has to be typed. A value that starts with a dash would be taken for another."""
    words = list(map(str, values))
    if any(word.startswith("-") for word in words):
        return shlex.join(f"{flag(name)}={word}" for word in words)
    return shlex.join([flag(name), *words])


def program_of(opts: Options) -> str:
    """How the user starts the script: as a file, or as an installed command."""
    file = opts.script_file
    if file.parent == Path(__file__).parents[1]:
        return file.stem.replace("_", "-")
    if file.is_relative_to(Path.cwd()):
        file = file.relative_to(Path.cwd())
    return f"python {shlex.quote(str(file))}"


def next_commands(opts: Options, weights: Path, is_of_use: bool) -> list[str]:
    """The first scores other rows just as the table scored its own."""
    decoding = [typed("labels", *opts.labels)] if opts.labels else []
    if opts.temperature and not opts.trains_on_its_answers:
        names = ("temperature", "top_k", "top_p", "seed")
        decoding += [typed(name, getattr(opts, name)) for name in names]

    def command(mode: str, *rest: str) -> str:
        return " ".join([program_of(opts), "--mode", mode, typed("init", weights), *rest])

    of_ranks = () if opts.labels else scoring.OF_LABELS
    others = ("loss", *opts.own_scores, *of_ranks)
    metrics = [name for name in scoring.chosen(opts) if name not in others]
    score = command("eval", "--data test.jsonl", *decoding)
    if metrics:
        score += f" {typed('metrics', *metrics)}"
    if not is_of_use:
        return [score]

    predict = command("predict", "--data photos/ --out answers", *decoding)
    if opts.prompt_needed:
        predict += ' --prompt "YOUR QUESTION"'
    return [score, predict, command("export", "--out merged")]
