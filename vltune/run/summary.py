"""The end of a run: its table of scores, the comparisons, the verdict and the next commands."""

import re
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
from vltune.scores import comparisons, intervals, scoring, thresholds
from vltune.scores.metrics import lower_is_better

BEFORE = "before"  # the run's subfolder for its baseline, the evaluation at step 0
CONTROL = "shuffled"  # the subfolder for the final evaluation with shuffled images
DECODING = ("labels", "max_new_tokens", "temperature", "top_k", "top_p")

# What metrics.json holds besides scores.
ABOUT = {"step", "rows", "on", "notes", "images", "intervals", "primary", "skipped", "decoding"}
ABOUT |= {"comparisons", "majority_answer", "thresholds"}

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
    rows: str  # the number and the source of the evaluated rows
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
    """Whether a line of log.jsonl is a full evaluation, not a step or a loss-only validation."""
    return "val_loss" in line and "curve_rows" not in line


def baseline_of(run: Path, after: dict[str, Any]) -> dict[str, Any]:
    """Return a run's scores at step 0, if they used the same rows and decoding as `after`."""
    first = next(filter(is_an_evaluation, read_log(run / "log.jsonl")), {})
    if first.get("step") != 0 or "not recorded" in after["on"]:
        return {}
    logged = {key.removeprefix("val_"): value for key, value in first.items()}
    before = logged | read_optional(run / BEFORE / "metrics.json")
    same_decoding = before.get("decoding") == after.get("decoding", before.get("decoding"))
    return before if same_decoding else {}


def primary_of(folder: Path, records: list[scoring.Record], names: Sequence[str] = ()) -> str:
    """Return the first of `names`, or else the primary metric of a folder's evaluation."""
    recorded = read_optional(folder / "metrics.json").get("primary")
    if not names and recorded and recorded in scoring.of_records(records[:2], [recorded]):
        return recorded
    return scoring.primary_metric(records, names)


def cell(scores: dict[str, Any], name: str) -> str:
    if scores.get(name) is None:
        return ""
    return intervals.in_digits(scores[name], scores.get("intervals", {}).get(name))


def read_summary(run: Path) -> Summary | None:
    """Return the summary of a run folder or its best/, or None if it has no scores."""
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
    names = [name for name in after if name not in ABOUT]
    for name in scoring.worth_showing(names, after.get("primary", "")):
        table.append([name, *(cell(scores, name) for scores in columns.values())])
    rows = f"{after.get('rows', '')} {after['on']}".strip()
    if "images" in after:
        rows += f" ({after['images']} independent images or groups), with 95% confidence intervals"
    return Summary(step, rows, ["", *columns], table, after.get("notes", []), in_words(after))


def in_words(metrics: dict[str, Any]) -> list[str]:
    """Format each comparison as a line of text."""
    lines = []
    for name, paired in metrics.get("comparisons", {}).items():
        against = AGAINST[name]
        if name == "majority":
            against += f" {metrics['majority_answer'][:60]!r}"
        lines.append(f"{paired['metric']} against {against}: {comparisons.in_words(paired)}")
    return lines


def add_comparisons(run: Path, folder: Path, train: Sequence[Sample]) -> None:
    """Compare a folder's answers with each baseline and control, and update its metrics.json."""
    after, records = read_metrics(folder), read_log(folder / "predictions.jsonl")
    others = {}
    if after["step"] and baseline_of(run, after):
        others["before"] = read_log(run / BEFORE / "predictions.jsonl")
    if read_optional(folder / CONTROL / "metrics.json").get("step") == after["step"]:
        others["shuffled"] = read_log(folder / CONTROL / "predictions.jsonl")
    majority = comparisons.majority_answer(train)
    if majority:
        others["majority"] = [comparisons.always(majority, record) for record in records]

    results = {}
    for name, other_records in others.items():
        pairs = comparisons.paired_by_place(records, other_records)
        if comparison := comparisons.compare(after.get("primary", "loss"), pairs):
            results[name] = comparison
    extra = {"majority_answer": majority} if "majority" in results else {}
    update_json(folder / "metrics.json", comparisons=results, **extra)


def verdict(metrics: dict[str, Any]) -> tuple[str, bool]:
    """Return what the comparisons mean, and whether the weights are worth exporting."""
    compared = metrics["comparisons"]
    sentences = []
    undecided = []
    for name, comparison in compared.items():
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

    if "before" not in compared:
        cause = "There is no baseline of the same rows, decoded the same way, to compare with."
        return " ".join([cause, *sentences]), True

    gain = compared["before"]["difference"]
    if lower_is_better(compared["before"]["metric"]):
        gain = -gain
    is_useful = gain > 1e-6
    if not is_useful and compared["before"]["result"] == "inconclusive":
        sentences.append("The score did not improve on these rows, so no export is suggested.")
    return " ".join(sentences), is_useful


def print_table(lines: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for name, *cells in lines:
        padded = [cell.rjust(width + 3) for cell, width in zip(cells, widths[1:], strict=True)]
        print0(f"  {name.ljust(widths[0])}{''.join(padded)}")


def show_thresholds(folder: Path) -> None:
    if found := read_metrics(folder).get("thresholds"):
        lines, note = thresholds.as_table(found)
        print0(f"\nIf you accept only the {found['of']} with at least this confidence:")
        print_table(lines)
        print0(note)


def show(run: Path) -> None:
    summary = read_summary(run)
    assert summary is not None
    print0(f"\nOn {summary.rows}:")
    print_table([summary.header, *summary.table])
    for note in summary.notes:
        print0(note)
    if summary.comparisons:
        print0("\nPaired differences, with 95% confidence intervals:")
    for line in summary.comparisons:
        print0(f"  {line}")
    show_thresholds(run)


def quoted(word: str) -> str:
    """Quote a word for the shell, on one line and with no control character in it."""
    if not re.search("[\0-\x1f\x7f-\x9f]", word):
        return shlex.quote(word)
    escaped = word.replace("\\", "\\\\").replace("'", "\\'")

    def as_bytes(match: re.Match[str]) -> str:
        return "".join(f"\\x{byte:02x}" for byte in match[0].encode())

    return "$'" + re.sub("[\0-\x1f\x7f-\x9f]", as_bytes, escaped.replace("\n", "\\n")) + "'"


def typed(name: str, *values: object) -> str:
    """Format a flag for the shell. A value that starts with a dash needs the --flag=value form."""
    words = list(map(str, values))
    if any(word.startswith("-") for word in words):
        return " ".join(quoted(f"{flag(name)}={word}") for word in words)
    return " ".join(map(quoted, [flag(name), *words]))


def program_of(file: Path) -> str:
    """Return the command that runs a script or a tool: `python FILE`, or its installed name."""
    if file.is_relative_to(Path(__file__).parents[1]):
        return file.stem.replace("_", "-") if "train_" in file.stem else f"vltune-{file.stem}"
    if file.is_relative_to(Path.cwd()):
        file = file.relative_to(Path.cwd())
    return f"python {shlex.quote(str(file))}"


def next_commands(opts: Options, weights: Path, is_of_use: bool) -> list[str]:
    """Return the commands to suggest. The eval command decodes as the run's validation did."""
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
