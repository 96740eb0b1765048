"""The closing table can be trusted: its rows, its intervals, its conclusion and its commands."""

import contextlib
import io
import json
import random
import shlex

import numpy as np
import pytest
from harness import QWEN_3, SMOLVLM, generated_as, lines, read_json, refusal, write_lines
from PIL import Image

from tools import report
from vltune.data import splits
from vltune.data.samples import Sample, Turn, question
from vltune.data.skips import Skips
from vltune.options import Options
from vltune.run import conclusion, defaults, validation
from vltune.scores import doubt, scoring


def tiles(folder, count, answer_of, rows_each=1):
    rows = []
    for number in range(count):
        Image.new("RGB", (8, 8), (number % 256, number // 256, 0)).save(folder / f"{number}.png")
        for row in range(rows_each):
            rows.append({"image": f"{number}.png", "answer": answer_of(number, row)})
    return write_lines(folder / "rows.jsonl", rows)


def split_of(data, **options):
    opts = Options(data=[str(data)], out=str(data.parent / "out"), **options)
    return validation.read_to_train(opts, Skips(data.parent / "out"))


def images_of(samples):
    return {path for sample in samples for path in sample.images}


# ---------------------------------------------------------------------------------------- the split


@pytest.mark.parametrize(("images", "rows_each", "held"), [(120, 1, 20), (22, 5, 4)])
def test_twenty_images_are_held_out_or_else_a_fifth(images, rows_each, held, tmp_path):
    data = split_of(tiles(tmp_path, images, lambda *own: f"caption {own}", rows_each))
    assert len(images_of(data.val.samples)) == held


def test_every_class_that_can_spare_an_image_is_held_out(tmp_path):
    rare = {0: "alone", **{number: f"class {number // 2}" for number in range(2, 22)}}
    data = split_of(tiles(tmp_path, 120, lambda number, _: rare.get(number, "ok")))
    trained, held = ({own.turns[-1].content for own in s} for s in (data.train, data.val.samples))
    assert trained - held == {"alone"} and held < trained


def test_no_more_rows_are_held_out_than_are_scored(tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "MOST_ROWS", 25)
    data = split_of(tiles(tmp_path, 900, lambda number, _: f"caption {number}"))
    assert (len(data.val.samples), len(data.train)) == (25, 875)


@pytest.mark.parametrize("decoded", [5000, 0], ids=["small", "large"])
def test_the_same_pixels_in_two_formats_stay_on_one_side(decoded, tmp_path, monkeypatch):
    monkeypatch.setattr(splits, "DECODED_FILES", decoded)
    rows = lines(tiles(tmp_path, 60, lambda number, _: f"caption {number}"))
    for row in list(rows):
        twin = row["image"].replace("png", "bmp")
        Image.open(tmp_path / row["image"]).save(tmp_path / twin)
        rows.append(row | {"image": twin})
    data = split_of(write_lines(tmp_path / "rows.jsonl", rows))
    trained, held = (
        {path[:-4] for path in images_of(own)} for own in (data.train, data.val.samples)
    )
    assert len(held) == 12 and not held & trained


def test_large_scans_that_differ_in_their_middle_are_two_images(tmp_path, monkeypatch):
    monkeypatch.setattr(splits, "LARGE", 1000)
    for number in range(2):
        scan = np.zeros((400, 400), "uint16")
        scan[200, 100 + number] = 3000
        Image.fromarray(scan).save(tmp_path / f"{number}.tif")
    samples = [question([str(path)], "?") for path in tmp_path.iterdir()]
    assert len(set(splits.identities(samples).values())) == 2


def test_other_spans_and_other_calls_are_other_rows():
    turns = Turn("user", "?"), Turn("assistant", "")
    train = [Sample((), turns, spans=((0, 1),)), Sample((), turns, calls=("", "[1]"))]
    val = [Sample((), turns, spans=((1, 2),)), Sample((), turns, calls=("", "[2]"))]
    assert splits.unseen_rows([*val, *train], train, {}) == val


# ---------------------------------------------------------------------------------------- intervals


def records(is_right, losses, rows_each=1):
    found = []
    for number, (right, loss) in enumerate(zip(is_right, losses, strict=True)):
        answer = {"reference": f"{number}", "prediction": f"{number}" if right else "no"}
        where = {"images": [f"{number}.png"], "file": "a", "prompt": "?", "tokens": 1, "loss": loss}
        found += [answer | where | {"row": number * rows_each + own} for own in range(rows_each)]
    return found


def interval_of(found):
    return doubt.intervals(scoring.of_answers(found, []), found)


def test_an_interval_is_the_binomials_and_copies_of_a_row_do_not_narrow_it():
    found = interval_of(records([True, False] * 200, [0] * 400))
    assert found["intervals"]["exact_match"] == pytest.approx([0.451, 0.549], abs=0.008)
    assert interval_of(records([True, False] * 200, [0] * 400, rows_each=5)) == found
    assert found["images"] == 400


def test_a_score_has_no_more_digits_than_its_interval_bears():
    assert doubt.in_digits(0.51234, [0.2, 0.8]) == "0.5 (0.2 to 0.8)"
    assert doubt.in_digits(0.51234, [0.46, 0.56]) == "0.51 (0.46 to 0.56)"


NOISE = np.random.default_rng(0).uniform(1, 5, 40)
HALF = [True, False] * 20


@pytest.mark.parametrize(
    ("before", "shuffled", "images", "words", "is_of_use"),
    [
        (NOISE + 0.1, NOISE + 0.1, 40, "Training helped. The model uses the image.", True),
        (NOISE + 0.1, NOISE, 40, "may go by the text alone", True),
        (NOISE + 1e-4, NOISE, 40, "Nothing was gained", False),
        (NOISE[::-1] + 0.1, NOISE, 40, "Nothing was gained", False),
        (NOISE + 0.1, NOISE + 0.1, 4, "too few images (4)", True),
    ],
)
def test_the_conclusion_is_from_paired_differences(
    before, shuffled, images, words, is_of_use, tmp_path
):
    for folder, losses in (("", NOISE), ("before", before), ("shuffled", shuffled)):
        (tmp_path / folder).mkdir(exist_ok=True)
        write_lines(tmp_path / folder / "predictions.jsonl", records(HALF, losses)[:images])
    train = [question([], "?").answered("0")]
    found = conclusion.conclude(Options(out=str(tmp_path)), tmp_path, train, has_gained=True)
    assert words in " ".join(found.sentences) and found.is_of_use == is_of_use


def test_a_model_that_is_no_better_than_the_commonest_answer_is_told_so():
    found = [{"reference": own, "prediction": "ok"} for own in ["ok"] * 9 + ["defect"]]
    (sentence,) = conclusion.against_the_commonest(found, [question([], "?").answered("OK.")])
    assert "always answering 'ok', which gets 90%" in sentence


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


@pytest.mark.parametrize(
    ("name", "prediction", "reference", "wanted"),
    [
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
    assert report.fields_of([row] * 3) == {"total": [1] * 3, "shop": [0] * 3}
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
