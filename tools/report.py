"""Turn run folders into one self-contained HTML page.

python tools/report.py runs/qwen2vl runs/another --out report.html
"""

import argparse
import json
import math
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

if not __package__:  # in a checkout, which need not be installed
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import vltune.common as common

from vltune import files
from vltune.data import documents
from vltune.errors import BadRow, fail
from vltune.modes import pages
from vltune.options import flag
from vltune.run import summary
from vltune.scores import comparisons, fields, scoring, thresholds

Lines = list[dict[str, Any]]
COLOURS = ("#2563eb", "#d9480f", "#2b8a3e", "#9c36b5", "#0b7285", "#a61e4d")
NO_DIFFERENCE = {  # options that do not affect what a run learns
    *("out", "config", "resume", "given", "versions", "format_version", "began_in_format"),
    *("cache_dir", "cache_gb", "workers", "log_every", "save_every", "report_to", "profile"),
}
MOST_LABELS = 30  # more distinct answers than this are text, not classes
DOCUMENT_SIZE = 1000, 1600  # the most pixels that the page holds of a document
THRESHOLDS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
STYLE = """
h2 { border-top: 1px solid #d0d7de; padding-top: .8em; overflow-wrap: anywhere }
.row { display: flex; flex-wrap: wrap; gap: 0 2.5em; align-items: start }
.row svg { width: 340px; font-size: 11px; fill: #57606a }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
td, th { padding: 2px 10px; text-align: right; border-bottom: 1px solid #eaeef2 }
td:first-child, th:first-child { text-align: left; padding-left: 0 }
.gallery { display: grid; grid-template-columns: repeat(auto-fill, minmax(200px, 1fr)); gap: 12px }
figure { margin: 0; padding: 8px; border: 1px solid #d0d7de; border-top-width: 3px }
figure.right { border-top-color: #2b8a3e }
figure.wrong { border-top-color: #d9480f }
figure img { height: 110px; max-width: 100% }
figure p { margin: 3px 0; max-height: 12em; overflow-y: auto }
figure p { white-space: pre-wrap; overflow-wrap: anywhere }
.documents figure { display: flex; flex-wrap: wrap; gap: 1.5em; margin-bottom: 1em }
.documents figure > div { flex: 1 1 400px; min-width: 0 }
.documents figure img { height: auto }
.documents table { position: sticky; top: 1em }
.documents td, .documents th { text-align: left; vertical-align: top }
.documents td:nth-child(even) { overflow-wrap: anywhere }
tr.wrong { background: #fff0e6 }
"""

# -------------------------------------------------------------------------------- tables and charts


def cells(tag: str, values: Sequence[object], mark: str = "") -> str:
    html = ""
    for value in values:
        if isinstance(value, float):
            value = f"{value:.3f}"
        text = "" if value is None else escape(str(value))
        html += f"<{tag}>{text}</{tag}>"
    return f'<tr class="{mark}">{html}</tr>' if mark else f"<tr>{html}</tr>"


def table(
    title: str, header: Sequence[object], rows: Iterable[Sequence[object]], note: str = ""
) -> str:
    body = cells("th", header) + "".join(cells("td", row) for row in rows)
    return f"<div><h3>{title}</h3><table>{body}</table><small>{escape(note)}</small></div>"


def polyline(points: list[tuple[float, float]], colour: str) -> str:
    coordinates = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    svg = f'<polyline points="{coordinates}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
    if len(points) < 25:
        for x, y in points:
            svg += f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.5" fill="{colour}"/>'
    return svg


def axes(bottom: float, span: float, right_end: str) -> str:
    """The plot area spans x from 44 to 335, and y from 180 at the bottom to 10 at the top."""
    svg = '<text x="44" y="196">0</text>'
    svg += f'<text x="335" y="196" text-anchor="end">{right_end}</text>'
    for fraction in (0, 0.5, 1):
        y = 180 - 170 * fraction
        svg += f'<path d="M44 {y}H335" stroke="#eaeef2"/>'
        svg += f'<text x="40" y="{y + 4}" text-anchor="end">{bottom + span * fraction:.3g}</text>'
    return svg


def figure(title: str, svg: str) -> str:
    svg = f'<svg viewBox="0 0 340 200" role="img" aria-label="{title}">{svg}</svg>'
    return f"<div><h3>{title}</h3>{svg}</div>"


def chart(title: str, key: str, logs: list[Lines]) -> str:
    """Plot one logged value against the step, with a curve for each run."""
    curves = []
    for log in logs:
        curves.append([(line["step"], line[key]) for line in log if line.get(key) is not None])
    points = [point for curve in curves for point in curve]
    if not points:
        return ""
    last_step = max(step for step, _ in points) or 1
    bottom = min(0, *(value for _, value in points))
    span = max(0, *(value for _, value in points)) - bottom or 1

    svg = axes(bottom, span, f"step {last_step:d}")
    for number, curve in enumerate(curves):
        stride = len(curve) // 1000 + 1
        shown = curve[:-1:stride] + curve[-1:]
        coordinates = []
        for step, value in shown:
            coordinates.append((44 + 291 * step / last_step, 180 - 170 * (value - bottom) / span))
        svg += polyline(coordinates, COLOURS[number % len(COLOURS)])
    return figure(title, svg)


# ----------------------------------------------------------------------------------- a run's scores


def scores(run: Path, log: Lines) -> str:
    """The first, the best and the latest evaluation, each under the step that it is from."""
    latest = summary.read_metrics(run)
    if not latest:
        return ""
    columns = {}
    if before := summary.baseline_of(run, latest):
        columns["before"] = before
    if best := files.read_optional(run / "best/metrics.json"):
        columns[f"best, step {best['step']}"] = best

    # A run that was stopped may have taken more steps after its last evaluation.
    step = latest.get("step")
    if step is None:
        columns["score"] = latest
    elif step > 0 or "before" not in columns:
        is_final = step == max((line["step"] for line in log), default=None)
        columns[f"after step {step}" if is_final else f"at step {step}"] = latest

    control = files.read_optional(run / summary.CONTROL / "metrics.json")
    if control and control["step"] == step:
        columns["with shuffled images"] = control

    names = score_names(latest)
    rows = [[name, *(summary.cell(column, name) for column in columns.values())] for name in names]
    about = [f"On {latest.get('rows', '')} {latest['on']}.", *latest.get("notes", [])]
    claims = "".join(f"<p>{escape(line)}</p>" for line in summary.in_words(latest))
    return table("Scores", ["", *columns], rows, " ".join(about)) + f"<div>{claims}</div>"


def score_names(metrics: dict[str, Any]) -> list[str]:
    names = [name for name in metrics if name not in summary.ABOUT]
    return scoring.worth_showing(names, metrics.get("primary", ""))


def comparison(runs: Sequence[Path]) -> str:
    """Several runs side by side: the options in which they differ, and their scores."""
    if len(runs) < 2:
        return ""
    configs = [
        files.read_optional(run / "config.json") or files.read_optional(run / "predict.json")
        for run in runs
    ]
    known = [config for config in configs if config]
    rows = []
    for name in dict.fromkeys(name for config in known for name in config):
        is_an_option = name not in NO_DIFFERENCE and not name.endswith("_digest")
        if is_an_option and any(config.get(name) != known[0].get(name) for config in known):
            rows.append([flag(name), *(str(config.get(name, "")) for config in configs)])

    metrics = [summary.read_metrics(run) for run in runs]
    names = dict.fromkeys(name for result in metrics for name in score_names(result))
    for key in ("on", "rows", "step"):
        rows.append([key, *(result.get(key, "") for result in metrics)])
    rows += [[name, *(summary.cell(result, name) for result in metrics)] for name in names]
    note = "Each run is scored on its own rows. Compare runs only by the paired differences below."
    return table("Runs", ["", *runs], rows, note)


def paired_comparison(first: Path, run: Path, most: int) -> str:
    """A run against the first one on their common rows, with the answers that changed."""
    before, after = (files.read_log(folder / "predictions.jsonl") for folder in (first, run))
    pairs = comparisons.paired_by_content(after, before)
    html = f"<h3>{escape(str(run))} against {escape(str(first))}</h3>"
    result = comparisons.compare(summary.primary_of(run, after), pairs) if pairs else None
    if not result:
        fix = "To compare them, score both on the same data with --mode eval."
        return f"{html}<p>These runs have no scored rows in common. {fix}</p>"

    metric, words = result["metric"], comparisons.in_words(result)
    html += f"<p>{escape(metric)} on {result['rows']} common rows: {words}</p>"
    for title, changed in zip(("Fixed", "Broken"), comparisons.changes(metric, pairs), strict=True):
        shown = [new | {"earlier": old["prediction"]} for new, old in changed[:most]]
        cards = "".join(card(row, [metric]) for row in shown)
        html += (
            f'<h3>{title} <small>({len(changed)})</small></h3><div class="gallery">{cards}</div>'
        )
    return html


def forgetting(run: Path) -> str:
    results = files.read_optional(run / "continual.json")
    html = ""
    for metric, before in results.get("before", {}).items():
        rows = [["before", *before]]
        for task, row in zip(results["tasks"], results[metric], strict=False):
            rows.append([f"after {task}", *row])
        for key in ("final_average", "backward_transfer", "forgetting"):
            rows.append([key.replace("_", " "), results[key][metric]])
        html += table(f"Forgetting matrix: {escape(metric)}", ["", *results["tasks"]], rows)
    return html


def has_json(predictions: Lines) -> bool:
    """Whether most rows have JSON for their reference or, if they have none, for their answer."""
    texts = [row["reference"] or row["prediction"] for row in predictions]
    has_boxes = any("boxes" in row or "reference_boxes" in row for row in predictions)
    return documents.are_documents(texts) and not has_boxes


def confidence(predictions: Lines, primary: str) -> str:
    """The accuracy of what passes a confidence threshold, as a table and as a curve."""
    kind, items = thresholds.judged(predictions, primary)
    if not items:
        return ""
    (header, *rows), note = thresholds.as_table(thresholds.summary_of(kind, items))

    confidences = sorted({item.confidence for item in items})
    steps = confidences[:: len(confidences) // 100 + 1]
    curve = [thresholds.at_threshold(items, threshold) for threshold in steps]

    def point(line: dict[str, Any], accuracy: float) -> tuple[float, float]:
        return 44 + 291 * line["share"], 180 - 170 * accuracy

    band = [point(line, line["interval"][0]) for line in curve]
    band += [point(line, line["interval"][1]) for line in reversed(curve)]
    corners = " ".join(f"{x:.1f},{y:.1f}" for x, y in band)
    svg = axes(0, 1, f"all {kind} pass") + f'<polygon points="{corners}" fill="#2563eb22"/>'
    svg += polyline([point(line, line["accuracy"]) for line in curve], COLOURS[0])
    for threshold in (0.5, 0.9, 0.99):
        line = thresholds.at_threshold(items, threshold)
        if line["count"]:
            x, y = point(line, line["accuracy"])
            svg += f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3"/>'
            svg += f'<text x="{x:.1f}" y="{y + 16:.1f}" text-anchor="middle">≥ {threshold}</text>'
    curve_title = f"Accuracy against the share of {kind} that pass"
    return table("Confidence thresholds", header, rows, note) + figure(curve_title, svg)


def f1_scores(predictions: Lines) -> dict[str, float]:
    """F1 for each label, if the references are a small set of short ones that repeat."""
    true, predicted, right = Counter[str](), Counter[str](), Counter[str]()
    for row in predictions:
        truth, answer = scoring.plain(row["reference"]), scoring.plain(row["prediction"])
        true[truth] += 1
        predicted[answer] += 1
        if answer == truth:
            right[truth] += 1

    are_labels = 1 < len(true) <= min(MOST_LABELS, true.total() - 1) and max(map(len, true)) <= 60
    if not are_labels or not any(predicted) or has_json(predictions):
        return {}
    return {label: 2 * right[label] / (true[label] + predicted[label]) for label in sorted(true)}


def classes(predictions: Lines) -> str:
    f1 = f1_scores(predictions)
    if not f1:
        return ""
    counts = Counter(scoring.plain(row["reference"]) for row in predictions)
    rows = [("macro F1", counts.total(), sum(f1.values()) / len(f1))]
    rows += [(label, counts[label], value) for label, value in f1.items()]

    html = ""
    for start in range(0, len(rows), 7):  # short tables, side by side
        title = "&nbsp;" if start else "Classes"
        html += table(title, ["", "rows", "F1"], rows[start : start + 7])
    return html


def confusion(predictions: Lines) -> str:
    """How often each label was answered as each other."""
    pairs = Counter((truth_of(row), scoring.plain(row["prediction"])) for row in predictions)
    labels = list(f1_scores(predictions))
    if rows_with_labels := [row for row in predictions if "probabilities" in row]:
        labels = [scoring.plain(label) for label in rows_with_labels[0]["probabilities"]]

    rows = []
    for truth in labels:
        counts = [pairs[truth, answer] for answer in labels]
        total = sum(count for (actual, _), count in pairs.items() if actual == truth)
        rows.append([truth, *counts, total - sum(counts)])
    if not (rows and pairs):
        return ""
    note = "Each row is a true label, and each column a predicted one."
    return table("Confusion matrix", ["", *labels, "another"], rows, note)


def label_thresholds(predictions: Lines) -> str:
    """Each label's precision and recall at a range of probability thresholds."""
    rows = [row for row in predictions if "probabilities" in row]
    html = ""
    for label in list(rows[0]["probabilities"])[:MOST_LABELS] if rows else []:
        actual = sum(truth_of(row) == scoring.plain(label) for row in rows)
        lines = []
        for threshold in THRESHOLDS:
            taken = [row for row in rows if row["probabilities"][label] >= threshold]
            right = sum(truth_of(row) == scoring.plain(label) for row in taken)
            precision = right / len(taken) if taken else None
            lines.append(
                [str(threshold), len(taken), precision, right / actual if actual else None]
            )
        html += table(f"Taking {escape(label)}", ["from", "rows", "precision", "recall"], lines)
    return html


def truth_of(row: dict[str, Any]) -> str:
    return scoring.plain(row["reference"])


def metrics_of(run: Path) -> list[str]:
    """The metrics that a folder was scored by, with that of --best first."""
    best = files.read_optional(run / "config.json").get("best")
    names = score_names(summary.read_metrics(run))
    names = [name for name in names if name == best or name not in scoring.ALWAYS]
    return sorted(names, key=lambda name: name != best)


# ---------------------------------------------------------------------------------- a run's answers


def thumbnail(path: str, row: dict[str, Any], size: tuple[int, int] = (220, 220)) -> str:
    """An image, with the reference and predicted boxes of `row` drawn on it."""
    try:
        image = common.open_image(path)
    except BadRow:
        return f"<small>cannot read {escape(path)}</small>"
    rectangles = ""
    for prefix, colour in (("reference_", pages.REFERENCE), ("", pages.PREDICTED)):
        boxes = [*row.get(f"{prefix}boxes", []), *row.get(f"{prefix}points", [])]
        rectangles += pages.outlines(boxes, image.size, colour)
    image.thumbnail(size)
    return pages.picture(image, Path(path).name, rectangles)


def card(row: dict[str, Any], metrics: Sequence[str]) -> str:
    html = ""
    boxes_are_on = row.get("box_image", len(row["images"]) - 1)
    for number, path in enumerate(row["images"]):
        html += thumbnail(path, row if number == boxes_are_on else {})

    where = f"{Path(row['file']).name}, row {row['row']}" if "row" in row else ""
    texts = {
        "from": where,
        "id": str(row.get("input", {}).get("id", "")),
        "video": ", ".join(Path(path).name for path in row.get("videos", [])),
        "prompt": row["prompt"].replace("<image>", "").replace("<video>", "").strip(),
        "reference": " | ".join(dict.fromkeys(scoring.references_of(row))),
        "earlier answer": row.get("earlier"),
        "thinking": row.get("thinking"),
        "answer, cut short" if row.get("truncated") else "answer": row["prediction"],
    }
    if "confidence" in row:
        texts["confidence"] = f"{row['confidence']:.3g}"
    if "loss" in row:
        texts["loss"] = "not finite" if row["loss"] is None else f"{row['loss']:.3f}"

    mark = "unjudged"
    if verdict := scoring.verdict(row, metrics):
        name, score, is_right = verdict
        mark = "right" if is_right else "wrong"
        if name != "exact_match":
            texts[name] = f"{score:.3f}"

    for label, text in texts.items():
        if text:
            html += f"<p><small>{escape(label)}</small> {escape(text)}</p>"
    return f'<figure class="{mark}">{html}</figure>'


def field_row(field: fields.Field) -> str:
    def shown(value: Any) -> str:
        return "(missing)" if value is fields.ABSENT else json.dumps(value, ensure_ascii=False)

    values = [field.name, shown(field.value), field.confidence]
    if field.is_right is False:
        return cells("td", [*values, f"✗ {shown(field.reference)}"], "wrong")
    return cells("td", [*values, "✓"] if field.is_right else values)


def document_card(row: dict[str, Any]) -> str:
    """A document at a readable size, beside a table of its fields with the wrong ones marked."""
    images = "".join(thumbnail(path, {}, DOCUMENT_SIZE) for path in row["images"])
    found = fields.of_record(row, scoring.references_of(row))
    header = ["field", "answer", "confidence", *(["reference"] if row["reference"] else [])]

    names = ", ".join(Path(path).name for path in scoring.media_of(row))
    html = f"<p><small>{escape(names)}</small></p>"
    html += f"<table>{cells('th', header)}{''.join(map(field_row, found))}</table>"
    if not documents.is_document(row["prediction"]):
        html += f"<p><small>The answer is not valid JSON:</small> {escape(row['prediction'])}</p>"

    mark = "unjudged"
    if verdict := scoring.verdict(row, ["json"]):
        mark = "right" if verdict[2] else "wrong"
    return f'<figure class="{mark}"><div>{images}</div><div>{html}</div></figure>'


def badness(row: dict[str, Any]) -> float:
    loss = row.get("loss", 0)  # --mode predict has none, and its rows keep their order
    return math.inf if loss is None else loss


def gallery(predictions: Lines, most: int, metrics: Sequence[str] = ()) -> str:
    shown = sorted(predictions, key=badness, reverse=True)[:most]
    if not shown:
        return ""
    title = "Answers, worst loss first" if "loss" in shown[0] else "Answers"
    note = f"{len(shown)} of {len(predictions)}"
    if any("boxes" in row or "reference_boxes" in row for row in shown):
        note += "; reference boxes are green, and predicted boxes are orange"

    heading = f"<h3>{title} <small>({note})</small></h3>"
    if has_json(predictions):
        return f'{heading}<div class="documents">{"".join(map(document_card, shown))}</div>'
    return f'{heading}<div class="gallery">{"".join(card(row, metrics) for row in shown)}</div>'


def page(runs: Sequence[Path], most: int) -> str:
    logs = [files.read_log(run / "log.jsonl") for run in runs]
    names = []
    for number, run in enumerate(runs):
        colour = COLOURS[number % len(COLOURS)]
        names.append(f'<span style="color: {colour}">■</span> {escape(str(run))}')

    titles = {"loss": "Training loss", "val_loss": "Validation loss"}
    titles |= {"margin": "Margin", "accuracy": "Accuracy", "reward": "Reward"}  # of the recipes
    for run in runs:
        for name in metrics_of(run):
            if not name.startswith(fields.PREFIX):
                titles.setdefault(f"val_{name}", f"Validation {escape(name)}")
    titles["samples_per_s"] = "Samples per second"
    charts = "".join(chart(title, key, logs) for key, title in titles.items())
    body = f'<h1>vltune report</h1><p>{" &emsp; ".join(names)}</p><div class="row">{charts}</div>'
    body += comparison(runs)
    body += "".join(paired_comparison(runs[0], run, most) for run in runs[1:])

    for run, name, log in zip(runs, names, logs, strict=True):
        predictions = files.read_log(run / "predictions.jsonl")
        judged = [row for row in predictions if row["reference"]]
        tables = scores(run, log) + forgetting(run)
        tables += confidence(judged, summary.read_metrics(run).get("primary", ""))
        tables += classes(judged) + confusion(judged) + label_thresholds(judged)
        body += f'<h2>{name}</h2><div class="row">{tables}</div>'
        body += gallery(predictions, most, metrics_of(run))
    return pages.document("vltune report", STYLE, body)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("runs", type=Path, nargs="+", help="--out of train, eval or predict")
    parser.add_argument("--out", type=Path, default=Path("report.html"), help="the page to write")
    parser.add_argument("--rows", type=int, default=60, help="answers to show for each run")
    args = parser.parse_args(argv)

    if args.out.suffix not in (".html", ".htm") or args.rows < 0:
        fail("--out must end in .html, and --rows cannot be negative")
    for run in args.runs:
        signs = ("log.jsonl", "metrics.json", "predictions.jsonl")
        if not any((run / name).exists() for name in signs):
            fail(f"{run} has no log.jsonl or predictions.jsonl; give the --out folder of a run")

    try:
        with files.atomic(args.out) as file:
            file.write(page(args.runs, args.rows).encode(errors="replace"))
    except (OSError, ValueError, KeyError, TypeError) as error:
        fix = "check that the run folders are intact and --out is writable"
        fail(f"cannot make {args.out} ({error!r}); {fix}")
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
