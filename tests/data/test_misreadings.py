"""No row trains as something else, valid data is not refused, and conversions lose nothing."""

import base64
import json
from pathlib import Path

import pytest
from harness import SMOLVLM, lines, refusal
from test_cures import advised, checked, cured, voc
from test_data_faults import GOOD, answers, folder, load, skipped, write  # noqa: F401
from test_detection_sets import objects

from tools import convert

# --------------------------------------------------------------------------------- the way in


@pytest.mark.parametrize("column", ["imageId", "source"])
def test_an_unread_column_of_image_names_stops_with_advice_that_works(column):
    write({"a.jsonl": [{"question": "?", "answer": name, column: name} for name in "ab"]})
    samples, _ = load("a.jsonl", columns=advised(refusal(load, "a.jsonl")))
    assert [Path(sample.images[0]).name for sample in samples] == ["a.png", "b.png"]
    assert answers("a.jsonl", columns=["image=none"]) == ["a", "b"]


def test_text_alone_trains_unless_there_is_an_image_root():
    write({"a.jsonl": [{"id": n, "question": "?", "answer": f"{n}"} for n in range(2)]})
    assert answers("a.jsonl") == ["0", "1"]
    assert "no row has an image" in refusal(load, "a.jsonl", image_root=".")


@pytest.mark.parametrize("header", ["id,name,,", "id,name,Unnamed: 2,", "id,name,,size"])
def test_text_that_runs_into_an_unnamed_column_is_skipped(header):
    last = "9" if header.endswith("size") else ""
    write({"a.csv": f"{header}\na,Scarf,,{last}\nb,Hat, and Belt,{last}\nc,Mug,,{last}"})
    assert answers("a.csv", columns=["image=id", "answer=name"]) == ["Scarf", "Mug"]
    assert [skip["row"] for skip in skipped()] == [3]


@pytest.mark.parametrize("names", ["px,py,dx,dy", "a,b,c,d"])
def test_boxes_under_unknown_names_do_not_train_as_classes(names):
    write({"a.csv": f"image,label,{names}\na.png,cat,1,2,9,9\na.png,dog,5,2,9,9"})
    assert "may be boxes" in refusal(load, "a.csv")


def test_a_title_is_not_taken_for_the_caption_beside_a_description():
    write({"a.csv": "image,title,description\na.png,IMG_0,A cat."})
    assert answers("a.csv", columns=advised(refusal(load, "a.csv"))[:1]) == ["A cat."]


UNKNOWN = {
    "regions": 'file,shape,notes\na.png,"{""all_points_x"": [1, 2]}",{}',
    "one text column of regions": 'photo,shape\na.png,"{""all_points_x"": [1, 2]}"',
    "half of a set": "uid,image,findings\n0,Two views,The glaze is red.",
    "ids into another file": "image_id,question_type,answer\n40,what colour,red",
    "a later row fails": "photo,words\na.png,red\ngone.png,blue",
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_an_unknown_file_gets_its_columns_and_a_row_but_no_untried_advice(name):
    write({"a.csv": UNKNOWN[name]})
    message = refusal(load, "a.csv")
    assert str(UNKNOWN[name].split("\n")[0].split(",")) in message
    assert '{"image": "a.jpg"' in message and "--columns" not in message


@pytest.mark.parametrize(
    "folders",
    ["invalid valid", "car train", "image table text", "boxes labels receipts"]
    + ["invalid/back valid/back", "image/2023 table/2023 text/2024", "car train/2023"],
)
@pytest.mark.parametrize("above", ["", "train/"])
def test_a_class_may_be_named_like_a_split_or_like_a_folder_of_images(folders, above):
    write({f"set/{above}{name}/{n}.png": None for n, name in enumerate(folders.split())})
    assert answers("set", mode="train") == [name.split("/")[0] for name in folders.split()]


@pytest.mark.parametrize(
    "extra", ["unlabelled/3.png", "unlabeled/batch/3.png", "test/eel/3.png more/eel/4.png"]
)
def test_another_folder_beside_the_splits_makes_no_classes_of_them(extra):
    write({f"set/{name}": None for name in ("train/cat/1.png", "train/dog/2.png", *extra.split())})
    assert answers("set", mode="train")[-2:] == ["cat", "dog"]


def test_lines_of_text_beside_their_ground_truth():
    write({"set/a.nrm.png": None, "set/b.bin.png": None, "set/c.tif": None})
    write({f"set/{name}.gt.txt": f"1 2 3 4 {name}\n" for name in "abc"})
    assert answers("set") == [f"1 2 3 4 {name}" for name in "abc"]


@pytest.mark.parametrize("answer", ["no", "[]"])
def test_one_answer_that_the_user_wrote_is_accepted(answer):
    out = checked([GOOD | {"image": f"{name}.png", "answer": answer} for name in "abc"])
    assert len(lines(out / "samples.jsonl")) == 3


def test_a_short_note_beside_a_class_is_no_question():
    write({"a.csv": "image,label,photographer\na.png,cat,Ann Lee\nb.png,dog,Bo"})
    assert answers("a.csv") == ["cat", "dog"]


@pytest.mark.parametrize("flag", ["--data", "--val-data"])
def test_the_check_writes_its_report_and_then_fails_as_training_does(flag):
    write({"good.jsonl": [GOOD | {"answer": f"{n}"} for n in range(9)]})
    write({"bad.jsonl": [GOOD, *(GOOD | {"image": f"gone{n}.png"} for n in range(2))]})
    flags = ("--data", "good.jsonl") * (flag != "--data") + (flag, "bad.jsonl", "--out", "out")
    message = refusal(SMOLVLM.run, "--mode", "check", *flags)
    assert Path("out/check.html").exists()
    assert message == refusal(SMOLVLM.run, *flags)


# ------------------------------------------------------------------------------------ the converter


def test_voc_counts_from_one_and_a_box_past_the_edge_is_clipped_and_counted(capsys):
    things = [("dot", (50, 20, 50, 20)), ("cat", (1, 0, 130, 40))]
    write({"a.xml": voc(things), "b.xml": voc([("gone", (200, 5, 210, 9))])})
    assert objects(cured(".")) == [[("dot", (49, 19, 50, 20)), ("cat", (0, 0, 100, 40))]]
    said = capsys.readouterr().err
    assert "1 x a box that passes the edge" in said and "b.xml, row 1: a box is empty" in said


@pytest.mark.parametrize(
    ("table", "wanted"),
    [
        ("image,label,x1,y1,w,h\na.png,cat,10,5,20,30", [(10, 5, 30, 35)]),
        (
            "image,label,xmin,ymin,xmax,ymax,width,height\na.png,cat,0,0,20,10,20,10",
            [(0, 0, 20, 10)],
        ),
        ("image,width,height,label,x,y\na.png,100,50,cat,0,1", [(0, 1)]),
        ("image,label,x,y,width,height\na.png,cat,0,0,100,50", [(0, 0, 100, 50)]),
        ("Index,Finding,Bbox [x,y,w,h],,,\na.png,cat,4,6,20,18", [(4, 6, 24, 24)]),
        (
            "ImageID,LabelName,XMin,XMax,YMin,YMax\na,cat,.1,.5,.2,.6\nb,cat,0,1,0,1",
            [(10, 10, 50, 30), (0, 0, 100, 50)],
        ),
    ],
    ids=["x1 y1 w h", "box size", "points", "whole image", "padded header", "fractions"],
)
def test_a_table_gives_the_boxes_that_it_holds(table, wanted):
    write({"boxes.csv": table})
    assert objects(cured("boxes.csv")) == [[("cat", box)] for box in wanted]


def test_an_absent_image_and_an_infinite_box_are_listed_as_left_out(capsys):
    rows = ["photo.jpg,cat,2,2,5,5", "a.png,dog,2,2,5,5", "b.png,eel,2,2,inf,5"]
    write({"boxes.csv": "\n".join(["image,label,x1,y1,x2,y2", *rows]), "depth/photo.png": None})
    assert objects(cured("boxes.csv")) == [[("dog", (2, 2, 5, 5))]]
    assert "2 were left out" in capsys.readouterr().err


def test_class_tables_have_one_form_of_answer_in_all_splits():
    write({"set/train/1.png": None, "set/train/_classes.csv": "filename,cat,dog\n1.png,1,1"})
    write({"set/valid/2.png": None, "set/valid/_classes.csv": "filename,cat,dog\n2.png,1,0"})
    assert [row["answer"] for row in lines(Path(cured("set")))] == ['["cat", "dog"]', '["cat"]']


def test_a_class_table_may_have_one_class():
    write({"set/1.png": None, "set/2.png": None})
    write({"set/_classes.csv": "filename,litter\n1.png,1\n2.png,0"})
    assert answers(cured("set")) == ['["litter"]', "[]"]


def test_a_table_of_all_rows_beside_those_of_the_splits_is_refused():
    table = "image,label,x1,y1,x2,y2\n1.png,cat,1,1,5,5"
    write({"set/1.png": None, "set/all.csv": table, "set/test.csv": table})
    assert "both describe" in refusal(cured, "set")


def test_a_folder_of_tables_without_a_header_is_told_the_first_line():
    write({"set/train/1.png": None, "set/train/_annotations.csv": "1.png,1,1,5,5,cat"})
    message = refusal(convert.main, ["set", "--out", "rows.jsonl"])
    assert message.endswith("image,xmin,ymin,xmax,ymax,label")


def labelme(shapes, **more):
    keys = ("label", "group_id", "points")
    shapes = [dict(zip(keys, shape, strict=True)) for shape in shapes]
    return json.dumps({"shapes": shapes, "imagePath": "a.png"} | more)


def test_a_labelme_group_is_one_object_and_reserved_labels_are_none(capsys):
    halves = [("sofa", 0, [[5, 5], [30, 40]]), ("sofa", 0, [[60, 5], [90, 30]])]
    others = [("sofa", None, [[1, 1], [2, 2]]), ("__ignore__", None, [[1, 1], [9, 9]])]
    write({"a.json": labelme(halves + others)})
    assert objects(cured("a.json")) == [[("sofa", (5, 5, 90, 40)), ("sofa", (1, 1, 2, 2))]]
    assert "1 x a shape labelled __ignore__" in capsys.readouterr().err


def test_labelmes_embedded_image_is_used_and_never_a_strangers(capsys):
    embedded = base64.b64encode(Path("b.png").read_bytes()).decode()
    shapes = [("cat", None, [[1, 1], [5, 5]])]
    write({"set/labels/a.json": labelme(shapes, imageData=embedded), "set/other/a.png": None})
    write({"set/labels/b.json": labelme(shapes)})
    convert.main(["set/labels", "--out", "rows.jsonl"])
    (row,) = lines(Path("rows.jsonl"))
    assert Path(row["image"]).read_bytes() == Path("b.png").read_bytes()
    assert "b.json, row 1: no image has its name" in capsys.readouterr().err


def test_a_damaged_labelme_file_is_named_and_makes_no_answers_of_the_others(capsys):
    good = labelme([("cat", None, [[1, 1], [5, 5]])], imagePath="3.png")
    unlabelled = labelme([(None, None, [[1, 1], [5, 5]])], imagePath="2.png")
    write({f"set/{number}.png": None for number in (1, 2, 3)})
    write({"set/1.json": good[:-1], "set/2.json": unlabelled, "set/3.json": good})
    assert objects(cured("set")) == [[("cat", (1, 1, 5, 5))]]
    said = capsys.readouterr().err
    assert "1.json, row 1: malformed" in said and "2.json, row 1: an object has no label" in said


def test_an_answer_file_without_its_image_is_listed(capsys):
    write({"set/1.png": None, "set/1.json": '{"a": 1}', "set/2.json": '{"a": 2}'})
    assert answers(cured("set")) == ['{"a": 1}']
    assert "2.json, row 1: no image has its name" in capsys.readouterr().err
