"""Score a finished predictions.jsonl again, without the model.

python tools/score.py runs/qwen2vl --metrics cider bleu4
python tools/score.py answers/predictions.jsonl --metrics anls --out scores.json
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

if not __package__:  # in a checkout, which need not be installed
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))


from vltune import errors, files
from vltune.errors import fail
from vltune.scores import scoring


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


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("path", type=Path, help="a predictions.jsonl, or its folder")
    parser.add_argument(
        "--metrics", nargs="+", default=[], help="cider bleu4 cer vqa anls relaxed json iou map"
    )
    parser.add_argument("--out", type=Path, help="write the scores to this JSON file too")
    args = parser.parse_args(argv)
    if args.out and args.out.suffix != ".json":
        fail("--out must end in .json")

    with errors.clear_errors("a smaller file"):
        scoring.require_known(args.metrics)
        records = read_predictions(args.path)
        scoring.require_references(args.metrics or ["exact_match"], records)
        scores = scoring.score_all(records, args.metrics)
        if args.out:
            files.write_json(args.out, scores)
    print(files.json_line(scores, indent=2).decode(), end="")


if __name__ == "__main__":
    main()
