"""Score a finished predictions.jsonl again without the model, or compare two.

python tools/score.py runs/qwen2vl --metrics cider bleu4
python tools/score.py answers/predictions.jsonl --metrics anls --out scores.json
python tools/score.py runs/first runs/second

With two, the scores are those of the second. It is compared with the first on their common rows,
by the first of --metrics or else by its run's primary metric.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

if not __package__:  # in a checkout, which need not be installed
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))


from vltune import errors, files
from vltune.errors import fail
from vltune.run import summary
from vltune.scores import comparisons, intervals, scoring


def read_predictions(path: Path) -> list[scoring.Record]:
    if path.is_dir():
        path = path / "predictions.jsonl"
    if not path.is_file():
        fail(f"{path} does not exist; give a predictions.jsonl, or the folder that holds one")
    records = files.read_log(path)
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict) or not isinstance(record.get("prediction"), str):
            fail(f"{path}, line {number} has no `prediction` that is text")
        references = scoring.references_of(record)
        is_text = all(isinstance(reference, str) for reference in references)
        if not is_text or isinstance(record.get("references"), str):
            fail(f"{path}, line {number}: `references` must be a list of texts")
    if not any(record["prediction"] for record in records):
        fail(f"{path} holds no answers; evaluate with --max-new-tokens above 0")
    return records


def scores_of(records: list[scoring.Record], names: list[str]) -> dict[str, Any]:
    text_metrics = [name for name in names if name not in ("loss", *records[0].get("scores", ()))]
    if not text_metrics and "scores" not in records[0]:
        text_metrics = ["exact_match"]
    scoring.require_references(text_metrics, records)
    scorers = scoring.of_records(records, names)
    if "loss" not in names:
        scorers.pop("loss", None)
    groups = intervals.Groups(scoring.groups_of(records))
    return scoring.values_of(scorers, len(records)) | intervals.of_scores(scorers, groups)


def compared(metric: str, ours: list[scoring.Record], theirs: list[scoring.Record]) -> Any:
    pairs = comparisons.paired_by_content(ours, theirs)
    comparison = comparisons.compare(metric, pairs)
    if not pairs:
        fail("the two have no row in common; score both on the same --data with --mode eval")
    if not comparison:
        fail(f"the two do not both have {metric} on their common rows; choose with --metrics")

    result: dict[str, Any] = {"comparison": comparison}
    for name, changed in zip(("fixed", "broken"), comparisons.changes(metric, pairs), strict=True):
        result[name] = [
            {key: new[key] for key in ("images", "prompt", "reference") if key in new}
            | {"before": old["prediction"], "after": new["prediction"]}
            for new, old in changed
        ]
    return result


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("path", type=Path, help="a predictions.jsonl, or its folder")
    parser.add_argument("second", type=Path, nargs="?", help="another, to compare with the first")
    parser.add_argument(
        "--metrics", nargs="+", default=[], help="cider bleu4 cer vqa anls relaxed json iou map"
    )
    parser.add_argument("--out", type=Path, help="write the scores to this JSON file too")
    args = parser.parse_args(argv)
    if args.out and args.out.suffix != ".json":
        fail("--out must end in .json")

    with errors.clear_errors("a smaller file"):
        scoring.require_known(args.metrics)
        path = args.second or args.path
        records = read_predictions(path)
        primary = summary.primary_of(path if path.is_dir() else path.parent, records, args.metrics)
        scores = scores_of(records, args.metrics or [primary])
        if args.second:
            scores |= compared(primary, records, read_predictions(args.path))
        if args.out:
            files.write_json(args.out, scores)
    print(files.json_line(scores, indent=2).decode(), end="")


if __name__ == "__main__":
    main()
