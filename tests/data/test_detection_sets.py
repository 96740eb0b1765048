"""Detection sets as they are exported all give the same rows."""

import json
from pathlib import Path

import pytest
from harness import INTERNVL, QWEN, QWEN_3, generated_as, lines, refusal, write_lines
from PIL import Image
from test_data_faults import answers, embedded, folder, load, write, write_parquet  # noqa: F401

from vltune.data import boxes
from vltune.data.samples import question

# a.png and b.png are 100 x 50, and b.png has nothing in it.
WANTED = [[("cat", (10, 5, 60, 25)), ("dog", (50, 25, 100, 50))], []]


def objects(path, **options):
    samples, _ = load(path, reads=("objects",), **options)
    return [list(zip(own.objects.names, own.objects.boxes, strict=True)) for own in samples]


def test_cocos_instances():
    images = [
        {"id": i, "file_name": f"{name}.png", "width": 100, "height": 50}
        for i, name in enumerate("ab")
    ]
    found = [(7, [10, 5, 50, 20], 0), (9, [50, 25, 50.01, 25], 0), (9, [0, 0, 9, 9], 1)]
    annotations = [
        {"image_id": 0, "category_id": kind, "bbox": box, "iscrowd": crowd}
        for kind, box, crowd in found
    ]
    categories = [{"id": 7, "name": "cat"}, {"id": 9, "name": "dog"}]
    write(
        {
            "coco.json": json.dumps(
                {"images": images, "annotations": annotations, "categories": categories}
            )
        }
    )
    assert objects("coco.json") == WANTED


@pytest.mark.parametrize("names", ["[cat, dog]", "\n  0: cat\n  1: dog"])
def test_a_yolo_set_with_its_splits(names):
    for split, name in (("train", "a"), ("train", "b"), ("val", "c")):
        Path(f"set/images/{split}").mkdir(parents=True, exist_ok=True)
        Path(f"{name}.png").rename(f"set/images/{split}/{name}.png")
    write({"set/labels/train/a.txt": "0 0.35 0.3 0.5 0.4\r\n1 0.75 0.75 0.5 0.5\r\n"})
    write({"set/labels/val/c.txt": ""})
    write({"set/data.yaml": f"train: images/train\nval: images/val\nnames: {names}"})
    assert objects("set/data.yaml") == objects("set") == WANTED
    assert len(load("set", reads=("objects",))[1]) == 1


def test_yolo_labels_are_not_taken_for_captions():
    write({"set/a.png": None, "set/a.txt": "0 0.2 0.5 0.3 0.5"})
    assert "data.yaml" in refusal(load, "set")


def test_the_hubs_objects_need_their_format_unless_their_areas_settle_it():
    found = {"bbox": [[10, 5, 50, 20], [50, 25, 50, 25]], "category": ["cat", "dog"]}
    rows = [{"image": "a.png", "objects": found}, {"image": "b.png", "objects": {"bbox": []}}]
    write({"a.jsonl": rows})
    assert "--box-format" in refusal(objects, "a.jsonl")
    assert objects("a.jsonl", box_format="xywh") == WANTED
    found["area"] = [1000, 1250]
    write({"a.jsonl": rows})
    assert objects("a.jsonl") == WANTED


def test_a_folder_for_each_class():
    write(
        {
            f"set/{split}/{name}/{split}-{name}.png": None
            for split in ("train", "test")
            for name in "01"
        }
    )
    assert answers("set", mode="train") == ["0", "1"]


def test_a_point_is_scaled_like_a_box_and_placeholders_in_json_stay_json():
    row = {"image": "a.png", "question": "?", "objects": {"ref": ['a "b"'], "bbox": [[25, 25]]}}
    write(
        {
            "a.jsonl": [
                row | {"answer": text}
                for text in ("<ref-object><bbox>", '{"at": "<bbox>", "is": "<ref-object>"}')
            ]
        }
    )
    samples, _ = load("a.jsonl", reads=("objects",))
    filled = [boxes.fill(own, boxes.as_qwen_json, boxes.thousandths) for own in samples]
    assert [json.loads(own.turns[-1].content) for own in filled] == [
        [{"point_2d": [250, 500], "label": 'a "b"'}],
        {"at": [250, 500], "is": 'a "b"'},
    ]


@pytest.mark.parametrize("model", [QWEN, QWEN_3, INTERNVL], ids=lambda own: own.family)
def test_what_a_model_is_taught_comes_back_with_labels_and_in_pixels(model):
    found = {"ref": ["cat", "dog"], "bbox": [[10, 5, 60, 25], [50, 25]]}
    row = {"image": "a.png", "question": "?", "answer": "<ref-object><bbox>" * 2, "objects": found}
    prompter = model.prompter()
    (taught,) = model.rows(prompter, write_lines(Path("a.jsonl"), [row]))
    asked = question(taught.sample.images, "?")
    reply = generated_as(prompter, asked, taught.sample.turns[-1].content)
    assert [list(thing) for thing in reply.found.things] == [
        ["cat", [10, 5, 60, 25]],
        ["dog", [50, 25]],
    ]


def test_an_image_with_nothing_in_it_trains_and_scores():
    write({"a.jsonl": [{"image": "b.png", "objects": {"bbox": []}}]})
    (line,) = QWEN_3.evaluate(Path("out"), "--metrics", "iou", data="a.jsonl")
    assert (line["reference"], line["reference_boxes"]) == ("[]", [])
    assert lines(Path("out/skipped.jsonl")) == []


def test_coordinates_typed_in_another_scale_stop_the_run():
    Image.new("RGB", (2000, 1000)).save("large.png")
    answer = '[{"bbox_2d": [100, 100, 1800, 900]}]'
    write({"a.jsonl": [{"image": "large.png", "question": "?", "answer": answer}]})
    check = ("--mode", "check", "--data", "a.jsonl", "--out", "out")
    assert "`objects`" in refusal(QWEN_3.run, *check)
    assert len(lines(QWEN_3.run(*check, "--no-check-coordinates") / "samples.jsonl")) == 1


def test_a_class_without_a_name_is_never_learnt():
    Path("set").mkdir()
    for name, kind in (("a", 0), ("b", 1)):
        Path(f"{name}.png").rename(f"set/{name}.png")
        write({f"set/{name}.txt": f"{kind} 0.35 0.3 0.5 0.4"})
    write({"data.yaml": "train: set\nnames:\n  0: cat\n  1:\n"})
    assert objects("data.yaml") == [WANTED[0][:1]]
