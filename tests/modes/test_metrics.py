"""Each metric on cases worked by hand from its benchmark's definition."""

import json
import random
import sys

import numpy as np
import pytest
from harness import refusal, write_lines

from tools import score
from vltune.data.samples import Sample, Turn
from vltune.options import Options
from vltune.scores import benchmarks, detection, fields, metrics, scoring
from vltune.tree.answers import Completion


def sample(answer="red", image="a.png", **fields):
    return Sample((image,), (Turn("user", "<image>?"), Turn("assistant", answer)), **fields)


def located(found, wanted, labels=None, right_labels=None):
    record = {"prediction": "", "boxes": found, "reference_boxes": wanted}
    return record | {"box_labels": labels, "reference_box_labels": right_labels}


def iou(*arguments):
    return detection.iou(located(*arguments))


@pytest.mark.parametrize(("agreeing", "wanted"), [(0, 0), (1, 0.3), (2, 0.6), (3, 0.9), (4, 1)])
def test_vqa_leaves_each_annotator_out_in_turn(agreeing, wanted):
    references = ["red"] * agreeing + ["blue"] * (10 - agreeing)
    assert benchmarks.vqa("red", references) == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("answer", "reference", "same"),
    [
        ("Two.", "2", True),
        ("none", "0", True),
        ("The  dog!", "a dog", True),
        ("1,000", "1000", True),
        ("t-shirt", "t shirt", True),
        ("dont know", "don't know", True),
        ("5 oclock", "five o'clock", True),
        ("its", "it's", False),
        ("dogs", "dog's", False),
        ("2.5", "25", False),
        ("10:30", "10 30", False),
        ("eleven", "11", False),
    ],
)
def test_vqa_normalises_as_its_authors_do(answer, reference, same):
    assert benchmarks.vqa(answer, [reference] * 10) == same


@pytest.mark.parametrize(
    ("answer", "references", "wanted"),
    [
        (" Coca  COLA", ["coca cola"], 1),
        ("kitten", ["sitting"], 4 / 7),
        ("abxy", ["abcd"], 0.5),  # half the letters may be wrong, and no more
        ("axyz", ["abcd"], 0),
        ("abcx", ["zzzz", "abcd"], 0.75),
        ("", ["abcd"], 0),
    ],
)
def test_anls(answer, references, wanted):
    assert benchmarks.anls(answer, references) == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("answer", "reference", "wanted"),
    [
        ("105", "100", 1),
        ("105.1", "100", 0),
        ("-96", "-100", 1),
        ("50%", "0.5", 1),
        ("50%", "50", 0),
        ("0", "0", 1),
        ("0.01", "0", 0),
        (" YES", "Yes", 1),
        ("about 100", "100", 0),
    ],
)
def test_relaxed_accuracy(answer, reference, wanted):
    assert benchmarks.relaxed(answer, [reference]) == wanted


RECEIPT = '{"shop": "Café", "total": 3.50, "items": [{"name": "tea"}, {"name": "bun"}]}'


@pytest.mark.parametrize(
    ("answer", "wanted"),
    [
        ('{"items": [{"name": "bun"}, {"name": "tea"}], "total": 3.5, "shop": "Café"}', 1),
        ('{"shop": "Café", "total": 4}', 2 * 1 / (2 + 4)),
        ('{"name": "tea"}', 0),
        (RECEIPT[:-1], 0),
        ("[" * 100_000, 0),
    ],
    ids=["reordered", "one of two", "misplaced", "invalid", "deep"],
)
def test_json_is_the_f1_of_the_fields(answer, wanted):
    assert fields.json_f1(answer, [RECEIPT]) == pytest.approx(wanted)


def test_iou_pairs_boxes_in_any_order_and_counts_missing_and_spare_ones():
    left, right, between = [0, 0, 10, 10], [20, 0, 30, 10], [5, 0, 15, 10]
    assert iou([between], [left]) == pytest.approx(1 / 3)
    assert iou([right, left], [left, right]) == 1
    assert iou([left], [left, right]) == iou([left, left], [left]) == 0.5
    assert iou([], [left]) == 0


def test_captions_lose_their_case_and_punctuation():
    found = benchmarks.caption_words('A two-lane road -- it\'s "3.5" km, isn’t it? 两条路')
    assert found == "a two-lane road it 's 3.5 km is n't it 两 条 路"


def test_caption_scores_count_each_image_once_against_all_its_captions():
    cider = pytest.importorskip("pycocoevalcap.cider.cider").Cider()
    bleu = pytest.importorskip("pycocoevalcap.bleu.bleu").Bleu(4)
    captions = {
        "a": ["a red plane on the runway", "one plane is parked", "one plane is parked"],
        "b": ["many boats in the harbour"],
        "c": ["a road crosses the river", "a bridge over a river"],
    }
    said = {"a": ["a red plane on the grass"], "b": ["many boats"], "c": ["a road over a river"]}
    results = []
    for image, texts in captions.items():
        for text in texts:
            results.append(
                scoring.Result(sample(f"{text.title()}.", image), 1, 1, Completion(said[image][0]))
            )

    scores = scoring.summarise(results, Options(metrics=["bleu4"], best="cider"))
    assert scores["cider"] == pytest.approx(cider.compute_score(captions, said)[0])
    assert scores["bleu4"] == pytest.approx(bleu.compute_score(captions, said, verbose=0)[0][3])
    assert scores["cider"] > 1 and scores["bleu4"] > 0.3


def test_a_record_keeps_the_columns_the_repeats_and_what_the_reply_carries():
    reply = Completion("re")
    reply.truncated, reply.thinking = True, "Hm."
    asked = sample(answers=("red", "red", "pink"), columns={"id": 7})
    record = scoring.Result(asked, 6.0, 3, reply).as_record()
    assert record["references"] == ["red", "red", "pink"] and record["input"] == {"id": 7}
    assert (record["truncated"], record["thinking"], record["loss"]) == (True, "Hm.", 2.0)
    assert "boxes" not in record


def test_a_scripts_own_metric_can_choose_the_best(monkeypatch):
    monkeypatch.setattr(scoring, "OF_ONE_ANSWER", dict(scoring.OF_ONE_ANSWER))

    @scoring.metric
    def same_length(prediction, references):
        return len(prediction) == len(references[0])

    opts = Options(best="same_length")
    scoring.require_scorable([sample()], opts)
    results = [scoring.Result(sample(), 1, 1, Completion(answer)) for answer in ("tan", "blue")]
    assert scoring.summarise(results, opts)["same_length"] == 0.5


@pytest.mark.parametrize(
    ("options", "rows", "named"),
    [
        ({"metrics": ["meteor"]}, 1, "no metric 'meteor'"),
        ({"best": "recall"}, 1, "no metric 'recall'"),
        ({"best": "loss"}, 0, "--val-data"),
        ({"patience": 2}, 0, "--val-data"),
        ({"best": "rougeL", "max_new_tokens": 0}, 1, "--max-new-tokens"),
        ({"metrics": ["iou"]}, 1, "`objects`"),
        ({"best": "vqa"}, 1, "every annotator's answer"),
        ({"best": "json"}, 1, "no reference is valid JSON"),
        ({"metrics": ["cider"]}, 1, "pip install pycocoevalcap"),
    ],
)
def test_what_cannot_be_scored_is_refused_at_the_start(options, rows, named, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycocoevalcap", None)
    assert named in refusal(scoring.require_scorable, [sample()] * rows, Options(**options))


def test_a_finished_file_scores_again_as_it_did(tmp_path, capsys):
    pairs = [(("2", "2", "two", "3"), "Two"), (("104", "a lot"), "100")]
    results = [
        scoring.Result(sample(own[0], answers=own, row=len(own)), 1, 1, Completion(said))
        for own, said in pairs
    ]
    write_lines(tmp_path / "predictions.jsonl", [result.as_record() for result in results])
    names = ["vqa", "anls", "relaxed"]
    score.main([str(tmp_path), "--metrics", *names, "--out", str(tmp_path / "again.json")])

    again = json.loads(capsys.readouterr().out)
    assert again == json.loads((tmp_path / "again.json").read_text())
    assert again.pop("images") == 1 and "relaxed" in again.pop("intervals")
    assert again | {"loss": 1} == scoring.summarise(results, Options(metrics=names))
    assert again["vqa"] == pytest.approx((3 * 2 / 3 + 1) / 4 / 2)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ({"prediction": "red", "references": []}, "no row has one"),
        ({"prediction": "red", "references": "red"}, "a list of texts"),
        ({"prediction": "", "reference": "red"}, "--max-new-tokens"),
        ({"step": 1}, "line 1"),
    ],
)
def test_a_file_that_cannot_be_scored_is_refused(line, named, tmp_path):
    assert named in refusal(score.main, [str(write_lines(tmp_path / "a.jsonl", [line]))])


def test_iou_minds_labels_and_images_with_nothing_in_them():
    left, right = [0, 0, 10, 10], [20, 0, 30, 10]
    assert iou([left, right], [left, right], ["Cat", "dog"], ["cat", "dog"]) == 1
    assert iou([left, right], [left, right], ["dog", "cat"], ["cat", "dog"]) == 0
    assert (iou([], []), iou([left], [])) == (1, 0)


def test_map_is_cocos():
    box, shifted = [0, 0, 100, 100], [0, 0, 100, 77]  # which overlap at six thresholds of ten
    records = [located([box], [box], ["cat"], ["cat"]), located([shifted], [box], ["dog"], ["dog"])]
    assert scoring.score_all(records, ["map"])["map"] == pytest.approx((1 + 0.6) / 2)
    assert scoring.score_all([located([box], [box], ["dog"], ["cat"])], ["map"])["map"] == 0
    assert scoring.score_all([located([], [box])], ["map"])["map"] == 0


def test_json_pairs_the_items_of_a_list_before_it_compares_their_fields():
    right = '[{"name": "tea", "price": 1}, {"name": "bun", "price": 2}]'
    swapped = '[{"name": "tea", "price": 2}, {"name": "bun", "price": 1}]'
    assert fields.json_f1(swapped, [right]) == 0.5
    assert fields.json_f1(f"Here it is:\n```json\n{right}\n```", [right]) == 1


def test_the_edit_distance_is_that_of_the_usual_table():
    rng = random.Random(0)
    for _ in range(300):
        a, b = ("".join(rng.choices("abc", k=rng.randint(0, 12))) for _ in range(2))
        row = list(range(len(b) + 1))
        for letter in a:
            above, row = row, [row[0] + 1]
            for i, other in enumerate(b):
                row.append(min(row[i] + 1, above[i + 1] + 1, above[i] + (letter != other)))
        assert benchmarks.edit_distance(a, b) == row[-1]


def test_the_area_under_the_curve_counts_a_tie_as_half():
    scorer = metrics.area_under_curve([0.9, 0.5, 0.5, 0.1], [True, True, False, False])
    assert scorer(np.ones(4)) == 3.5 / 4
