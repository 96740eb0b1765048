"""The closing table can be trusted: its rows, its comparisons, its verdict and its commands."""

import contextlib
import io
import json
import random
import shlex
import unicodedata

import pytest
from harness import QWEN_3, SMOLVLM, generated_as, lines, read_json, refusal, tiles, write_lines
from PIL import Image

from tools import report, score
from vltune.data.samples import question
from vltune.run import defaults, summary
from vltune.scores import comparisons, scoring

# -------------------------------------------------------------------------------------- comparisons


def answers(right, loss=1.0, rows=range(40)):
    """The records of a model that gets the rows in `right` right."""
    return [
        {"images": [], "prompt": f"{row}?", "file": "a", "row": row, "tokens": 1, "loss": loss}
        | {"reference": f"{row}", "prediction": f"{row}" if row in right else "no"}
        for row in rows
    ]


def finished_run(folder, after, before=None, shuffled=None, decoded_before=None):
    """The files of a run that has these answers. Returns its metrics.json and its verdict."""
    about = {"on": "rows", "images": len(after), "primary": "exact_match", "decoding": {}}
    evaluations = {".": (9, after), "before": (0, before), "shuffled": (9, shuffled)}
    for name, (step, records) in evaluations.items():
        if records:
            (folder / name).mkdir(parents=True, exist_ok=True)
            write_lines(folder / name / "predictions.jsonl", records)
            decoding = {"decoding": decoded_before} if step == 0 and decoded_before else {}
            write_lines(folder / name / "metrics.json", [about | {"step": step} | decoding])
    write_lines(folder / "log.jsonl", [{"step": 0 if before else 9, "val_loss": 1}])

    summary.add_comparisons(folder, folder, [question([], "?").answered("0")])
    metrics = read_json(folder / "metrics.json")
    return metrics, *summary.verdict(metrics)


@pytest.mark.parametrize(
    ("right_before", "right_after", "result", "words", "is_exported"),
    [
        (4, 36, "better", "Training helped.", True),
        (36, 4, "worse", "Training made the model worse.", False),
        (20, 22, "inconclusive", "with the baseline is inconclusive", True),
        (22, 20, "inconclusive", "with the baseline is inconclusive", False),
    ],
)
def test_the_verdict_goes_by_the_primary_metric_and_not_by_the_loss(
    right_before, right_after, result, words, is_exported, tmp_path
):
    after = answers(range(right_after), loss=right_after)
    before = answers(range(right_before), loss=right_before)
    metrics, sentences, is_of_use = finished_run(tmp_path, after, before)
    found = metrics["comparisons"]["before"]
    assert found.keys() == {"metric", "rows", "difference", "interval", "result"}
    assert found["difference"] == pytest.approx((right_after - right_before) / 40)
    assert (found["metric"], found["rows"], found["result"]) == ("exact_match", 40, result)
    assert words in sentences and is_of_use == is_exported


def test_shuffled_images_and_the_majority_answer_are_compared_with_too(tmp_path):
    metrics, sentences, _ = finished_run(tmp_path, answers(range(30)), shuffled=answers(range(29)))
    results = {name: found["result"] for name, found in metrics["comparisons"].items()}
    assert results == {"shuffled": "inconclusive", "majority": "better"}
    assert "with shuffled images is inconclusive" in sentences


@pytest.mark.parametrize("baseline", [{}, {"before": answers([]), "decoded_before": {"labels": 2}}])
def test_there_is_no_comparison_without_a_baseline_that_was_decoded_alike(baseline, tmp_path):
    metrics, sentences, _ = finished_run(tmp_path, answers(range(40)), **baseline)
    assert "before" not in metrics["comparisons"] and "helped" not in sentences


def test_a_lower_loss_is_better():
    pairs = list(zip(answers([], loss=1.0), answers([], loss=2.0), strict=True))
    assert comparisons.compare("loss", pairs)["result"] == "better"


def test_a_lower_error_of_a_scripts_own_head_is_better_however_small_it_is():
    ours, theirs = ([row | {"scores": {"age_mse": x}} for row in answers([])] for x in (1e-3, 4e-3))
    pairs = list(zip(ours, theirs, strict=True))
    assert comparisons.compare("age_mse", pairs)["result"] == "better"


@pytest.mark.parametrize(
    ("record", "metric"),
    [
        ({"reference": "yes"}, "exact_match"),
        ({"reference": "A dog runs along the beach."}, "rougeL"),
        ({"reference": '{"total": 3}'}, "json"),
        ({"reference": "[[1, 2, 3, 4]]", "reference_boxes": [[1, 2, 3, 4]]}, "map"),
    ],
)
def test_the_primary_metric_suits_the_answers(record, metric):
    assert scoring.primary_metric([record], []) == metric
    assert scoring.primary_metric([record], ["cer", "anls"]) == "cer"
    assert scoring.primary_metric([record], [], answered=False) == "loss"


def test_two_runs_are_compared_on_their_common_rows(tmp_path, capsys):
    first, second = tmp_path / "first", tmp_path / "second"
    finished_run(first, answers({0, 1}, rows=range(20)))
    renumbered = [row | {"row": 99 - row["row"]} for row in answers(range(1, 30))]
    finished_run(second, renumbered[::-1])

    score.main([str(first), str(second)])
    found = json.loads(capsys.readouterr().out)
    assert found["exact_match"] == 29 / 40 and "exact_match" in found["intervals"]
    assert found["comparison"]["rows"] == 20 and found["comparison"]["result"] == "better"
    assert found["comparison"]["difference"] == pytest.approx(17 / 20)
    assert len(found["fixed"]) == 18
    assert [(row["before"], row["after"]) for row in found["broken"]] == [("0", "no")]

    report.main([str(first), str(second), "--out", str(tmp_path / "report.html")])
    assert comparisons.in_words(found["comparison"]) in (tmp_path / "report.html").read_text()


def test_two_runs_without_a_common_row_are_not_compared(tmp_path):
    finished_run(tmp_path / "first", answers([], rows=range(20)))
    finished_run(tmp_path / "second", answers([], rows=range(20, 40)))
    assert "no row in common" in refusal(score.main, [f"{tmp_path}/first", f"{tmp_path}/second"])


# ------------------------------------------------------------------------------------ a whole run


def test_skipped_rows_and_a_lost_class_are_named_beside_the_table_and_in_the_model_card(
    tmp_path, capsys
):
    data = tiles(tmp_path, 120, lambda number, _: "rare" if number < 12 else "ab"[number % 2])
    for number in range(12):
        (tmp_path / f"{number}.png").write_bytes((tmp_path / f"{number}.png").read_bytes()[:99])
    flags = "--max-steps", 7, "--batch-size", 16, "--max-new-tokens", 1
    run = SMOLVLM.train(tmp_path / "run", *flags, data=data)
    table = capsys.readouterr().out.partition("\nOn ")[2]
    export = SMOLVLM.run("--mode", "export", "--init", run, "--out", tmp_path / "merged")

    for text in (table, (export / "README.md").read_text()):
        assert "Skipped rows of the data: 12." in text and "the class 'rare'" in text
    metrics = read_json(run / "metrics.json")
    assert metrics["comparisons"]["shuffled"]["rows"] == metrics["rows"]
    assert "rare" not in lines(run / "predictions.jsonl")[0]["probabilities"]


def test_a_short_run_logs_its_validation_loss_in_between(tmp_path):
    data = tiles(tmp_path, 100, lambda number, _: f"caption {number}")
    flags = "--max-steps", 15, "--batch-size", 16, "--max-new-tokens", 0
    log = lines(SMOLVLM.train(tmp_path / "run", *flags, data=data) / "log.jsonl")
    assert [line["step"] for line in log if "val_loss" in line] == [0, 3, 6, 9, 12, 15]
    assert sum(line.get("curve_rows", 0) for line in log) < 0.1 * 2 * 15 * 16


def test_a_row_that_is_skipped_sets_no_default():
    prompter = SMOLVLM.prompter("--max-length", 200)
    rows = [question([], "?").answered(answer) for answer in ("yes", "word " * 1000)]
    assert defaults.room_for_answers(rows, prompter) < 20


# ----------------------------------------------------------------------------- one name, one number


@pytest.mark.parametrize("labels", [(), ("--labels=+ve", "--labels=-ve")], ids=["free", "labels"])
def test_the_printed_command_gives_the_tables_scores(labels, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows = lines(tiles(tmp_path, 12, lambda number, _: ("+ve", "-ve")[number % 2]))
    data = write_lines(tmp_path / "a.jsonl", [row | {"question": "Which?"} for row in rows[:8]])
    write_lines(tmp_path / "test.jsonl", rows[8:])
    flags = "--val-data", "test.jsonl", "--metrics", "cer", "--max-steps", 1, *labels
    run = SMOLVLM.train(tmp_path / "my run's", *flags, data=data)

    printed = capsys.readouterr().out.partition("Next:\n")[2].splitlines()[0]
    words = shlex.split(printed)
    scored = read_json(SMOLVLM.module.main(words[words.index("--mode") :]) / "metrics.json")
    table = read_json(run / "metrics.json")
    for name in ("loss", "exact_match", "rougeL", "cer"):
        assert scored[name] == pytest.approx(table[name], abs=1e-5)
    assert "label_accuracy" in table["intervals"] and table["images"] == 4


def test_the_default_room_is_that_of_the_answer_with_the_most_tokens():
    prompter = QWEN_3.prompter()
    answers = ["assistant " * 20 + str(number) for number in range(220)] + ["7 1 " * 50]
    room = defaults.room_for_answers([question([], "?").answered(a) for a in answers], prompter)
    assert room > len(prompter.encode(answers[-1]))


# ------------------------------------------------------------------------ right answers score right


def located(ours, theirs, **more):
    labels = {"box_labels": ["cat"] * len(ours), "reference_box_labels": ["cat"] * len(theirs)}
    return {"prediction": "", "boxes": ours, "reference_boxes": theirs} | labels | more


def test_map_is_the_same_in_any_order_and_counts_any_number_of_boxes():
    right, wrong = (
        located([[0, 0, 9, 9]], [[0, 0, 9, 9]]),
        located([[20, 0, 29, 9]], [[0, 0, 9, 9]]),
    )
    assert scoring.score_all([right, wrong], ["map"]) == scoring.score_all([wrong, right], ["map"])
    many = [[10 * number, 0, 10 * number + 9, 9] for number in range(120)]
    assert scoring.score_all([located(many, many)], ["map"]) == {"map": 1}


def test_map_is_that_of_pycocotools_where_order_cannot_matter():
    coco, evaluation = (pytest.importorskip(f"pycocotools.{own}") for own in ("coco", "cocoeval"))
    rng = random.Random(0)
    wanted = [[30 * number, 0, 30 * number + 20, 20] for number in range(20)]
    found = [*rng.sample(wanted, 13), [5, 105, 25, 125]]
    crowd = [0, 100, 300, 200]

    def as_coco(boxes):
        made = coco.COCO()
        made.dataset = {"images": [{"id": 0}], "categories": [{"id": 0}], "annotations": []}
        for number, box in enumerate(boxes, 1):
            size = [box[2] - box[0], box[3] - box[1]]
            own = {"id": number, "image_id": 0, "category_id": 0, "score": 1, "area": 400}
            made.dataset["annotations"].append(
                own | {"bbox": box[:2] + size, "iscrowd": box is crowd}
            )
        made.createIndex()
        return made

    with contextlib.redirect_stdout(io.StringIO()):
        judge = evaluation.COCOeval(as_coco([*wanted, crowd]), as_coco(found), "bbox")
        judge.evaluate(), judge.accumulate(), judge.summarize()
    ours = scoring.score_all([located(found, wanted, crowds=[["Cat", crowd]])], ["map", "iou"])
    assert ours == pytest.approx({"map": judge.stats[0], "iou": 13 / 20})


def test_cocos_crowds_reach_the_predictions(captions, tmp_path):
    boxes = [{"bbox": [1, 2, 9, 9], "iscrowd": 0}, {"bbox": [20, 20, 30, 30], "iscrowd": 1}]
    document = {
        "images": [{"id": 1, "file_name": "0.png"}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [own | {"image_id": 1, "category_id": 1} for own in boxes],
    }
    (tmp_path / "coco.json").write_text(json.dumps(document))
    (line,) = QWEN_3.evaluate(tmp_path / "out", "--metrics", "map", data=tmp_path / "coco.json")
    assert line["crowds"] == [["cat", [20, 20, 50, 50]]]


def test_typed_boxes_are_scored_and_a_borrowed_image_does_not_move_a_box(captions, tmp_path):
    answer = '[{"bbox_2d": [100, 200, 500, 1000], "label": "cat"}]'
    data = write_lines(captions, [{"image": "0.png", "question": "Where?", "answer": answer}])
    (line,) = QWEN_3.evaluate(tmp_path / "out", "--metrics", "iou", "map", data=data)
    assert line["reference_boxes"] == [[6, 12, 30, 60]]

    prompter = QWEN_3.prompter()
    sample = prompter.to_score(QWEN_3.rows(prompter, data)[0].sample)
    sample.images = (str(tmp_path / "3.png"),)
    assert generated_as(prompter, sample, answer).boxes == line["reference_boxes"]


@pytest.mark.parametrize("name", ["exact_match", "rougeL", "anls", "relaxed", "json", "cer"])
def test_an_answer_is_right_in_any_unicode_normal_form(name):
    text = '{"màu": "đỏ thẫm 한글"}'
    record = {"prediction": text, "reference": unicodedata.normalize("NFD", text)}
    assert scoring.score_all([record], [name])[name] == (0 if name == "cer" else 1)


def test_cer_counts_what_is_invented_for_a_blank_reference():
    records = [{"prediction": "ab", "reference": "ab"}, {"prediction": "xyz", "reference": ""}]
    assert scoring.score_all(records, ["cer"])["cer"] == 3 / 2


@pytest.mark.parametrize(
    ("name", "prediction", "reference", "wanted"),
    [
        ("json", '{"paid": "True", "tip": "None"}', '{"paid": true, "tip": null}', 0),
        ("relaxed", "105.", "100", 1),
        ("relaxed", "Yes.", "yes", 1),
        ("cer", "Kitten.", "kitten", 2 / 6),
        ("json", '<tool_call>\n{"a": 1}\n</tool_call>', '<tool_call>{"a": 1}</tool_call>', 1),
    ],
)
def test_worked_cases(name, prediction, reference, wanted):
    found = scoring.score_all([{"prediction": prediction, "reference": reference}], [name])
    assert found[name] == pytest.approx(wanted)


def test_each_span_of_a_video_is_a_caption_of_its_own():
    pytest.importorskip("pycocoevalcap")
    said = {"videos": ["a.mp4"], "reference": "a dog runs along the beach"}
    found = [said | {"start": [0], "prediction": said["reference"]}]
    found.append(said | {"start": [5], "prediction": "junk and more junk than that"})
    assert scoring.score_all(found, ["bleu4"])["bleu4"] == pytest.approx(0.5)


def test_the_report_scores_each_field_of_json_answers_and_names_their_rows():
    row = {"reference": '{"total": 3, "shop": "A"}', "prediction": '{"total": 3, "shop": "B"}'}
    scores = scoring.score_all([row] * 3, ["json"])
    assert (scores["field.total"], scores["field.shop"]) == (1, 0)
    assert not report.confusion([row, row, row | {"reference": "{}"}])
    where = {"images": [], "prompt": "", "file": "/data/a.jsonl", "row": 7}
    assert "a.jsonl, row 7" in report.card(row | where, [])


# ----------------------------------------------------------------------------------------- going on


def test_init_keeps_the_rate_and_the_metrics_but_not_the_old_rows_question(captions, tmp_path):
    asked = [{"image": f"{i}.png", "question": "Is it damaged?", "answer": i} for i in range(4)]
    data = write_lines(tmp_path / "asked.jsonl", asked)
    flags = "--tune", "full", "--lr", 3e-3, "--metrics", "anls", "--max-steps", 1
    one = SMOLVLM.train(tmp_path / "one", *flags, data=data)

    def going_on(name, *flags):
        usual = "--init", one, "--data", captions, "--max-steps", 1, "--out", tmp_path / name
        config = read_json(SMOLVLM.run(*usual, *flags) / "config.json")
        return [config[key] for key in ("tune", "lr", "metrics", "prompt")]

    assert going_on("same") == ["full", 3e-3, ["anls"], "Describe this image."]
    assert going_on("other", "--tune", "lora")[:2] == ["lora", 1e-3]


def test_a_prompt_that_the_user_gave_goes_on_from_run_to_run(captions, tmp_path):
    run = SMOLVLM.train(tmp_path / "0", "--prompt", "Name it.", "--max-steps", 1, data=captions)
    for number in "12":
        run = SMOLVLM.train(tmp_path / number, "--init", run, "--max-steps", 1, data=captions)
    assert read_json(run / "config.json")["prompt"] == "Name it."


def test_resume_refuses_validation_rows_that_changed(captions, tmp_path):
    run = SMOLVLM.train(tmp_path / "run", "--val-data", captions, "--max-steps", 1)
    write_lines(captions, lines(captions)[1:])
    assert "--val-data rows" in refusal(SMOLVLM.module.main, ["--resume", "--out", run])


def test_predict_does_not_resume_on_other_images_of_the_same_name_and_size(tmp_path):
    (tmp_path / "photos").mkdir()
    flags = (
        "--mode",
        "predict",
        "--data",
        tmp_path / "photos",
        "--out",
        tmp_path / "out",
        "--resume",
    )
    Image.new("RGB", (8, 8), "red").save(tmp_path / "photos/0.bmp")
    SMOLVLM.run(*flags)
    Image.new("RGB", (8, 8), "blue").save(tmp_path / "photos/0.bmp")
    assert "cannot resume" in refusal(SMOLVLM.run, *flags)


def test_an_export_as_init_and_a_base_that_has_gone_are_named_as_such(tmp_path):
    main = SMOLVLM.module.main
    assert "goes in --model" in refusal(main, ["--mode", "ask", "--init", SMOLVLM.model])
    assert "does not exist" in refusal(main, ["--mode", "ask", "--model", tmp_path / "gone"])
