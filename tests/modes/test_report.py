"""What the report says about a run folder."""

import json
import re

import pytest
from harness import write_lines
from PIL import Image

from tools import report


@pytest.fixture
def run(tmp_path):
    Image.new("RGB", (200, 100)).save(tmp_path / "a.png")
    return tmp_path


def page(run, predictions=(), log=(), **files):
    usual = {"images": [str(run / "a.png")], "prompt": "?", "reference": "", "loss": 1.0}
    write_lines(run / "predictions.jsonl", [usual | line for line in predictions])
    write_lines(run / "log.jsonl", log)
    for name, content in files.items():
        path = run / f"{name.replace('_', '/')}.json"
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(content))
    report.main([str(run), "--out", str(run / "page.html")])
    return (run / "page.html").read_text(encoding="utf-8")


def score_table(html, title="Scores"):
    table = re.search(f"<h3>{title}</h3>.*?</table>", html)[0]
    return [re.findall("<t[hd]>(.*?)</t[hd]>", row) for row in table.split("</tr>")[:-1]]


def trained(step):
    return {"step": step, "loss": 1.0, "lr": 0.1}


@pytest.mark.parametrize("origin", [{"step": 0}, {}], ids=["now", "version 0.1"])
def test_a_stopped_runs_first_score_is_not_shown_as_its_last(origin, run):
    log = [{"step": 0, "val_loss": 6.0}, trained(20)]
    html = page(run, log=log, metrics={"loss": 6.0} | origin)
    assert score_table(html) == [["", "before"], ["loss", "6.000"]]


def test_every_score_stands_under_its_step_and_the_best_is_among_them(run):
    curve = {0: 0.1, 10: 3.0, 20: 2.0}
    log = [{"step": step, "val_loss": 1.0, "val_cider": cider} for step, cider in curve.items()]
    best, last = ({"loss": 1.0, "cider": curve[step], "step": step} for step in (10, 20))
    html = page(run, log=[*log, trained(25)], metrics=last, best_metrics=best)
    header, _, cider = score_table(html)
    assert header == ["", "before", "best, step 10", "at step 20"]
    assert cider == ["cider", "0.100", "3.000", "2.000"]
    assert "Validation cider" in html


def test_a_curve_below_zero_stays_inside_its_chart(run):
    html = page(run, log=[{"step": 1, "margin": -3.0}, {"step": 2, "margin": 1.0}])
    assert "Margin" in html and 'points="189.5,180.0 335.0,10.0"' in html


@pytest.mark.parametrize(
    ("metric", "references", "right", "wrong"),
    [
        ("exact_match", ["red", "pink"], "Pink.", "tan"),
        ("vqa", ["2"] * 9 + ["3"], "two", "3"),
        ("anls", ["coca cola"], "coca kola", "pepsi"),
        ("relaxed", ["100"], "104", "106"),
        ("json", ['{"a": 1, "b": 2}'], '{"b": 2, "a": 1}', '{"a": 1}'),
    ],
)
def test_an_answer_is_marked_by_the_rule_that_scored_it(metric, references, right, wrong, run):
    lines = [{"references": references, "prediction": text} for text in (right, wrong)]
    html = page(run, lines, metrics={"loss": 1.0, "exact_match": 0.0, metric: 0.5})
    assert re.findall('<figure class="(.*?)"', html) == ["right", "wrong"]


def test_the_right_and_the_predicted_boxes_are_drawn(run):
    line = {"prediction": "x", "reference_boxes": [[20, 10, 120, 60]], "boxes": [[0, 0, 100, 50]]}
    html = page(run, [line], metrics={"iou": 0.5})
    drawn = re.findall(r'<rect x="(\d+)" y="(\d+)" width="(\d+)" height="(\d+)"', html)
    assert drawn == [("100", "100", "500", "500"), ("0", "0", "500", "500")]
    assert '<figure class="wrong"' in html


def test_answers_without_references_are_shown_and_not_judged(run):
    line = {"images": [], "prompt": "?", "reference": "", "prediction": "<b>", "truncated": True}
    write_lines(run / "predictions.jsonl", [line])
    report.main([str(run), "--out", str(run / "page.html")])
    html = (run / "page.html").read_text(encoding="utf-8")
    assert '<figure class="unjudged"' in html and "cut short</small> &lt;b&gt;" in html


def test_labels_get_a_confusion_matrix_and_each_thresholds_precision_and_recall(run):
    rows = []
    for truth, share in (("yes", 0.9), ("yes", 0.3), ("no", 0.6), ("no", 0.1), ("no", 0.2)):
        rows.append({"reference": truth, "prediction": "yes" if share > 0.5 else "no"})
        rows[-1]["probabilities"] = {"yes": share, "no": 1 - share}
    html = page(run, rows)
    assert score_table(html, "Confusion matrix")[1:] == [
        ["yes", "1", "1", "0"],
        ["no", "1", "2", "0"],
    ]
    by_threshold = {row[0]: row[1:] for row in score_table(html, "Taking yes")}
    assert by_threshold["0.3"] == ["3", "0.667", "1.000"]
    assert by_threshold["0.8"] == ["1", "1.000", "0.500"]


def test_several_runs_stand_in_one_table_with_the_options_that_differ(tmp_path):
    for name, rate in (("a", 1e-4), ("b", 3e-5)):
        (tmp_path / name).mkdir()
        metrics = {"loss": rate * 1e4, "step": 5, "rows": 9, "on": "held-out rows"}
        page(tmp_path / name, config={"out": name, "lr": rate, "seed": 0}, metrics=metrics)
    table = score_table(report.page([tmp_path / "a", tmp_path / "b"], 0), "Runs")
    assert [row[0] for row in table] == ["", "--lr", "on", "rows", "step", "loss"]
    assert (table[1], table[-1]) == (["--lr", "0.0001", "3e-05"], ["loss", "1.000", "0.300"])
