"""Whether a run worked: its table of scores, its comparisons, the verdict and what to do next."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import vltune
from vltune.data.samples import Sample
from vltune.files import read_log, read_optional, update_json
from vltune.options import Options, flag
from vltune.ranks import print0
from vltune.run import runs
from vltune.scores import comparisons, intervals, scoring

BEFORE = "before"  # the folder, inside a run's, of its evaluation at step 0
CONTROL = "shuffled"  # and that of its last one, with the wrong images
DECODING = ("labels", "max_new_tokens", "temperature", "top_k", "top_p")

# What metrics.json holds besides scores.
ABOUT = {"step", "rows", "on", "notes", "images", "intervals", "primary", "skipped", "decoding"}
ABOUT |= {"comparisons", "majority_answer"}

AGAINST = {
    "before": "the baseline",
    "shuffled": "shuffled images",
    "majority": "the majority answer",
}
MEANINGS = {
    ("before", "better"): "Training helped.",
    ("before", "worse"): "Training made the model worse.",
    ("shuffled", "better"): "The model uses the image.",
    ("shuffled", "worse"): "The model scores higher with the wrong images, so check the data.",
    ("majority", "better"): "It beats the majority answer.",
    ("majority", "worse"): "It is worse than always giving the majority answer.",
}


class Summary(NamedTuple):
    step: int | None
    rows: str  # how many, and which
    header: list[str]
    table: list[list[str]]
    notes: list[str]
    comparisons: list[str]


def read_metrics(folder: Path) -> dict[str, Any]:
    metrics = read_optional(folder / "metrics.json")
    if metrics and "on" not in metrics:
        return runs.migrations().upgrade_metrics(metrics, read_log(folder / "log.jsonl"))
    return metrics


def is_an_evaluation(line: dict[str, Any]) -> bool:
    """Of a line of log.jsonl, which may also be a step or a point of the validation curve."""
    return "val_loss" in line and "curve_rows" not in line


def baseline_of(run: Path, after: dict[str, Any]) -> dict[str, Any]:
    """A run's scores at step 0, if they are of the same rows as `after`, decoded the same way."""
    first = next(filter(is_an_evaluation, read_log(run / "log.jsonl")), {})
    if first.get("step") != 0 or "not recorded" in after["on"]:
        return {}
    logged = {key.removeprefix("val_"): value for key, value in first.items()}
    before = logged | read_optional(run / BEFORE / "metrics.json")
    is_alike = before.get("decoding") == after.get("decoding", before.get("decoding"))
    return before if is_alike else {}


def primary_of(folder: Path, records: list[scoring.Record], names: Sequence[str] = ()) -> str:
    """The first of `names`, or else the primary metric of a folder's evaluation."""
    recorded = read_optional(folder / "metrics.json").get("primary")
    if not names and recorded and recorded in scoring.of_records(records[:2], [recorded]):
        return recorded
    return scoring.primary_metric(records, names)


def cell(scores: dict[str, Any], name: str) -> str:
    if scores.get(name) is None:
        return ""
    return intervals.in_digits(scores[name], scores.get("intervals", {}).get(name))


def read_summary(run: Path) -> Summary | None:
    """Of a run's folder, or of its best/."""
    after = read_metrics(run)
    if not after:
        return None
    step = after["step"]
    columns = {"after" if step is None else f"after step {step}": after}

    before = baseline_of(run.parent if run.name == "best" else run, after)
    if step and before:
        columns = {"before": before} | columns
    control = read_optional(run / CONTROL / "metrics.json")
    if control and control["step"] == step:
        columns["with shuffled images"] = control

    table = []
    for name in [name for name in after if name not in (*ABOUT, "rouge1", "rouge2")]:
        table.append([name, *(cell(scores, name) for scores in columns.values())])
    rows = f"{after.get('rows', '')} {after['on']}".strip()
    if "images" in after:
        rows += f" ({after['images']} independent images or groups), with 95% confidence intervals"
    return Summary(step, rows, ["", *columns], table, after.get("notes", []), in_words(after))


def in_words(metrics: dict[str, Any]) -> list[str]:
    """A line for each comparison."""
    lines = []
    for name, found in metrics.get("comparisons", {}).items():
        against = AGAINST[name]
        if name == "majority":
            against += f" {metrics['majority_answer'][:60]!r}"
        lines.append(f"{found['metric']} against {against}: {comparisons.in_words(found)}")
    return lines


def add_comparisons(run: Path, folder: Path, train: Sequence[Sample]) -> None:
    """Compare the answers in a run's folder, or in its best/, and record that in metrics.json."""
    after, records = read_metrics(folder), read_log(folder / "predictions.jsonl")
    others = {}
    if after["step"] and baseline_of(run, after):
        others["before"] = read_log(run / BEFORE / "predictions.jsonl")
    if read_optional(folder / CONTROL / "metrics.json").get("step") == after["step"]:
        others["shuffled"] = read_log(folder / CONTROL / "predictions.jsonl")
    majority = comparisons.majority_answer(train)
    if majority:
        others["majority"] = [comparisons.always(majority, record) for record in records]

    found = {}
    for name, theirs in others.items():
        pairs = comparisons.paired_by_place(records, theirs)
        if comparison := comparisons.compare(after.get("primary", "loss"), pairs):
            found[name] = comparison
    more = {"majority_answer": majority} if "majority" in found else {}
    update_json(folder / "metrics.json", comparisons=found, **more)


def verdict(metrics: dict[str, Any]) -> tuple[str, bool]:
    """What the comparisons mean, and whether the weights are worth an export."""
    found = metrics["comparisons"]
    sentences = []
    undecided = []
    for name, comparison in found.items():
        if comparison["result"] == "inconclusive":
            undecided.append(f"with {AGAINST[name]}")
        else:
            sentences.append(MEANINGS[name, comparison["result"]])

    if metrics["images"] < intervals.FEWEST_GROUPS:
        sentences.append(
            f"Validation has too few images ({metrics['images']}) to tell if this worked; "
            "give more, as --val-data or by a higher --val-fraction."
        )
    elif undecided:
        sentences.append(f"The comparison {' and '.join(undecided)} is inconclusive.")
        sentences.append("More validation images would narrow the intervals.")

    if "before" not in found:
        cause = "There is no baseline of the same rows, decoded the same way, to compare with."
        return " ".join([cause, *sentences]), True

    gain = found["before"]["difference"]
    if scoring.lower_is_better(found["before"]["metric"]):
        gain = -gain
    is_of_use = gain > 1e-6
    if not is_of_use and found["before"]["result"] == "inconclusive":
        sentences.append("The score did not improve on these rows, so no export is suggested.")
    return " ".join(sentences), is_of_use


def show(run: Path) -> None:
    found = read_summary(run)
    assert found is not None
    print0(f"\nOn {found.rows}:")
    lines = [found.header, *found.table]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for name, *cells in lines:
        padded = [cell.rjust(width + 3) for cell, width in zip(cells, widths[1:], strict=True)]
        print0(f"  {name.ljust(widths[0])}{''.join(padded)}")
    for note in found.notes:
        print0(note)
    if found.comparisons:
        print0("\nPaired differences, with 95% confidence intervals:")
    for line in found.comparisons:
        print0(f"  {line}")


def typed(name: str, *values: object) -> str:
    """A flag as it has to be typed. A value that starts with a dash would be taken for another."""
    words = list(map(str, values))
    if any(word.startswith("-") for word in words):
        return shlex.join(f"{flag(name)}={word}" for word in words)
    return shlex.join([flag(name), *words])


def program_of(file: Path) -> str:
    """How the user starts a script or a tool: as a file, or as an installed command."""
    if file.is_relative_to(Path(__file__).parents[1]):
        return file.stem.replace("_", "-") if "train_" in file.stem else f"vltune-{file.stem}"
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
        return " ".join(
            [program_of(opts.script_file), "--mode", mode, typed("init", weights), *rest]
        )

    score = command("eval", "--data test.jsonl", *decoding)
    report = f"{program_of(Path(vltune.__path__[-1], 'tools/report.py'))} {shlex.quote(opts.out)}"
    if not is_of_use:
        return [score, report]

    predict = command("predict", "--data photos/ --out answers", *decoding)
    if opts.prompt_needed:
        predict += ' --prompt "YOUR QUESTION"'
    return [score, report, predict, command("export", "--out merged")]
