"""Turn run folders into one self-contained HTML page.

python tools/report.py runs/qwen2vl runs/another --out report.html
"""

import argparse
import base64
import io
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common

Lines = list[dict[str, Any]]
COLOURS = ("#2563eb", "#d9480f", "#2b8a3e", "#9c36b5", "#0b7285", "#a61e4d")
MOST_LABELS = 30  # more distinct answers than this are text, not classes
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1f2328; max-width: 1120px; margin: 2em auto; padding: 0 1em }
h2 { border-top: 1px solid #d0d7de; padding-top: .8em; overflow-wrap: anywhere }
.row { display: flex; flex-wrap: wrap; gap: 0 2.5em; align-items: start }
svg { width: 340px; font-size: 11px; fill: #57606a }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
td, th { padding: 2px 10px; text-align: right; border-bottom: 1px solid #eaeef2 }
td:first-child, th:first-child { text-align: left; padding-left: 0 }
.gallery { display: grid; grid-template-columns: repeat(auto-fill, minmax(200px, 1fr)); gap: 12px }
figure { margin: 0; padding: 8px; border: 1px solid #d0d7de; border-top: 3px solid #2b8a3e; border-radius: 4px }
figure.wrong { border-top-color: #d9480f }
figure img { height: 110px; max-width: 100%; object-fit: contain; margin-right: 4px }
figure p { margin: 3px 0; white-space: pre-wrap; overflow-wrap: anywhere; max-height: 12em; overflow-y: auto }
small { color: #57606a }
"""


def table(title: str, header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    def cells(tag: str, values: Sequence[object]) -> str:
        texts = (f"{v:.3f}" if isinstance(v, float) else "" if v is None else str(v) for v in values)
        return "<tr>" + "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts) + "</tr>"

    return f"<div><h3>{title}</h3><table>{cells('th', header)}{''.join(cells('td', r) for r in rows)}</table></div>"


def chart(title: str, key: str, logs: list[Lines]) -> str:
    curves = [[(line["step"], line[key]) for line in log if line.get(key) is not None] for log in logs]
    if not any(curves):
        return ""
    right, top = (max(point[axis] for curve in curves for point in curve) or 1 for axis in (0, 1))
    parts = [f'<text x="44" y="196">0</text><text x="335" y="196" text-anchor="end">step {right:d}</text>']
    for share in (0, 0.5, 1):
        y = 180 - 170 * share
        parts.append(f'<path d="M44 {y}H335" stroke="#eaeef2"/>')
        parts.append(f'<text x="40" y="{y + 4}" text-anchor="end">{top * share:.3g}</text>')
    for number, curve in enumerate(curves):
        colour, shown = COLOURS[number % len(COLOURS)], curve[: -1 : len(curve) // 1000 + 1] + curve[-1:]
        points = [(round(44 + 291 * step / right, 1), round(180 - 170 * value / top, 1)) for step, value in shown]
        line = " ".join(f"{x},{y}" for x, y in points)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
        parts += [f'<circle cx="{x}" cy="{y}" r="2.5" fill="{colour}"/>' for x, y in points if len(points) < 25]
    return (
        f'<div><h3>{title}</h3><svg viewBox="0 0 340 200" role="img" aria-label="{title}">{"".join(parts)}</svg></div>'
    )


def scores(run: Path, log: Lines) -> str:
    if not (run / "metrics.json").exists():
        return ""
    before = next((line for line in log if line["step"] == 0 and "val_loss" in line), {})
    rows = [
        (name, before.get(f"val_{name}"), after) for name, after in common.read_mapping(run / "metrics.json").items()
    ]
    return table("Scores", ["", "before", "after"], rows)


def forgetting(run: Path) -> str:
    if not (run / "continual.json").exists():
        return ""
    found, parts = common.read_mapping(run / "continual.json"), []
    for metric, before in found["before"].items():
        rows = [
            ["before", *before],
            *([f"after {t}", *row] for t, row in zip(found["tasks"], found[metric], strict=False)),
        ]
        rows += [
            [key.replace("_", " "), found[key][metric]] for key in ("final_average", "backward_transfer", "forgetting")
        ]
        parts.append(table(f"Forgetting matrix: {escape(metric)}", ["", *found["tasks"]], rows))
    return "".join(parts)


def f1_scores(predictions: Lines) -> dict[str, float]:
    """F1 for each label, if the references are a small set of short ones that repeat."""
    truths, answers = ([common.plain(row[key]) for row in predictions] for key in ("reference", "prediction"))
    true, said, right = (
        Counter(truths),
        Counter(answers),
        Counter(a for a, t in zip(answers, truths, strict=True) if a == t),
    )
    if not 1 < len(true) <= min(MOST_LABELS, len(truths) - 1) or max(map(len, true)) > 60 or not any(answers):
        return {}
    return {label: 2 * right[label] / (true[label] + said[label]) for label in sorted(true)}


def classes(predictions: Lines) -> str:
    if not (f1 := f1_scores(predictions)):
        return ""
    rows, macro = Counter(common.plain(row["reference"]) for row in predictions), sum(f1.values()) / len(f1)
    listed = [("macro F1", rows.total(), macro), *((label, rows[label], value) for label, value in f1.items())]
    return "".join(
        table("Classes" if not i else "&nbsp;", ["", "rows", "F1"], listed[i : i + 7]) for i in range(0, len(listed), 7)
    )


def thumbnail(path: str) -> str:
    try:
        image, file = common.open_image(path), io.BytesIO()
    except common.BadRow:
        return f"<small>cannot read {escape(path)}</small>"
    image.thumbnail((220, 220))
    image.save(file, "JPEG", quality=85)
    content = base64.b64encode(file.getvalue()).decode()
    return f'<img alt="{escape(Path(path).name)}" src="data:image/jpeg;base64,{content}">'


def gallery(predictions: Lines, most: int) -> str:
    cards = []
    for row in sorted(predictions, key=lambda row: -(float("inf") if row["loss"] is None else row["loss"]))[:most]:
        texts = {"prompt": row["prompt"].replace("<image>", "").strip(), "reference": row["reference"]}
        texts |= {"answer": row["prediction"], "loss": "not finite" if row["loss"] is None else f"{row['loss']:.3f}"}
        body = "".join(f"<p><small>{name}</small> {escape(text)}</p>" for name, text in texts.items() if text)
        verdict = "right" if common.plain(row["prediction"]) == common.plain(row["reference"]) else "wrong"
        cards.append(f'<figure class="{verdict}">{"".join(map(thumbnail, row["images"]))}{body}</figure>')
    title = f"<h3>Answers, worst loss first <small>({len(cards)} of {len(predictions)})</small></h3>"
    return f'{title}<div class="gallery">{"".join(cards)}</div>' if cards else ""


def page(runs: Sequence[Path], most: int) -> str:
    logs = [common.read_log(run / "log.jsonl") for run in runs]
    names = [
        f'<span style="color: {COLOURS[i % len(COLOURS)]}">■</span> {escape(str(run))}' for i, run in enumerate(runs)
    ]
    charts = {"Training loss": "loss", "Validation loss": "val_loss", "Samples per second": "samples_per_s"}
    body = f"<h1>vltune report</h1><p>{' &emsp; '.join(names)}</p>"
    body += f'<div class="row">{"".join(chart(title, key, logs) for title, key in charts.items())}</div>'
    for run, name, log in zip(runs, names, logs, strict=True):
        predictions = common.read_log(run / "predictions.jsonl")
        body += f'<h2>{name}</h2><div class="row">{scores(run, log)}{forgetting(run)}{classes(predictions)}</div>'
        body += gallery(predictions, most)
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>vltune report</title>'
    return f'<!doctype html><html lang="en"><head>{head}<style>{STYLE}</style></head><body>{body}</body></html>'


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", type=Path, nargs="+", help="the --out folders of training or of --mode eval")
    parser.add_argument("--out", type=Path, default=Path("report.html"), help="the page to write")
    parser.add_argument("--rows", type=int, default=60, help="answers to show for each run")
    args = parser.parse_args(argv)
    if args.out.suffix not in (".html", ".htm") or args.rows < 0:
        common.fail("--out must end in .html, and --rows cannot be negative")
    for run in args.runs:
        if not any((run / name).exists() for name in ("log.jsonl", "metrics.json")):
            common.fail(f"{run} has no log.jsonl or metrics.json; give the --out folder of a run")
    try:
        with common.atomic(args.out) as file:
            file.write(page(args.runs, args.rows).encode(errors="replace"))
    except (OSError, ValueError, KeyError, TypeError) as error:
        common.fail(f"cannot make {args.out} ({error!r}); check that the run folders are whole and --out is writable")
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
