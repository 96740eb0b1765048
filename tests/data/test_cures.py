"""Nothing is guessed that could be meant otherwise, and what a refusal advises gives the rows."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from harness import QWEN_3, refusal
from test_data_faults import (  # noqa: F401
    GOOD,
    answers,
    contents,
    folder,
    load,
    one,
    reason,
    skipped,
    write,
    write_parquet,
)
from test_detection_sets import WANTED, objects

from tools import convert


def converted(message):
    """Run the command that a message ends with. Returns the file that it writes."""
    command = shlex.split(re.search(r"python \S*convert\.py .*", message)[0])
    assert Path(command[1]).samefile(convert.__file__)
    convert.main(command[2:])
    return command[-1]


def cured(path, **options):
    return converted(refusal(load, path, reads=("objects",), **options))


def move(**places):
    """Put the images of 100 x 50 into a set."""
    for name, place in places.items():
        Path(place).parent.mkdir(parents=True, exist_ok=True)
        Path(f"{name}.png").rename(place)


# ---------------------------------------------------------------------------------------- the guard


def checked(rows):
    write({"rows.jsonl": rows})
    return QWEN_3.run("--mode", "check", "--data", "rows.jsonl", "--out", "out")


def test_the_commonest_questions_and_answers_are_shown(capsys):
    checked([GOOD] * 3 + [GOOD | {"answer": "blue", "id": 4}])
    said = capsys.readouterr().out
    assert "rows.jsonl is read by its columns: image from 'image'" in said
    assert "questions (1 different): 'Colour?' 100%" in said
    assert "answers (2 different): 'red' 75%, 'blue' 25%" in said


def test_a_set_with_one_answer_stops_and_names_the_other_columns():
    rows = [{"image": f"{name}.png", "label": "photo", "grade": 1} for name in "abc"]
    message = refusal(checked, rows)
    assert "every answer is 'photo'" in message and "'grade'" in message


def test_a_set_with_no_object_stops():
    assert "empty" in refusal(checked, [{"image": f"{name}.png", "objects": []} for name in "ab"])


def test_skipped_rows_are_counted_by_cause(capsys):
    missing = [GOOD | {"image": f"gone{number}.png"} for number in range(2)]
    write({"a.jsonl": [GOOD] * 4 + missing + [GOOD | {"answer": ""}]})
    load("a.jsonl", mode="train")
    assert "  2 x image _ not found\n  1 x empty answer" in capsys.readouterr().out


# ------------------------------------------------------------------------------------------ folders

CLASSES = {"set/cat/1.png": None, "set/dog/2.png": None}
CAPTIONS = {"set/1.png": None, "set/1.txt": "cat", "set/2.png": None, "set/2.txt": "dog"}


@pytest.mark.parametrize(
    "paths",
    [
        "cat/40X/1.png dog/100X/2.png",
        "images/cat/1.png images/dog/2.png",
        "seg_train/seg_train/cat/1.png seg_train/seg_train/dog/2.png seg_test/seg_test/eel/3.png",
        "cat/train/1.png dog/train/2.png dog/test/3.png",
        "cat/1.png dog/2.png cat/@eaDir/1.png/THUMB.jpg @eaDir/x.jpg __MACOSX/dog/2.png .git/a.png",
        "cat/1.png cat/1_mask.png dog/2.png",
        "cat/1.png dog/2.png set/cat/1.png set/dog/2.png",
        "cat/images/1.png cat/masks/1.png dog/images/2.png",
    ],
)
def test_a_class_is_the_first_level_of_folders(paths):
    write({f"set/{path}": None for path in paths.split()})
    write({"set/README.txt": "Pets.", "set/cat/Thumbs.db": ""})
    assert answers("set", mode="train") == ["cat", "dog"]


def test_a_class_may_be_called_train():
    write({f"set/{name}/1.png": None for name in ("bus", "car", "train")})
    assert answers("set", mode="train") == ["bus", "car", "train"]
    write({"two/bullet_train/1.png": None, "two/bus/2.png": None})
    assert answers("two", mode="train") == ["bullet_train", "bus"]


def test_one_folder_around_the_classes_is_named():
    write({f"all/{name}": None for name in CLASSES})
    inner = re.search(r"give (\S+) as --data", refusal(load, "all"))[1]
    assert answers(inner) == ["cat", "dog"]


def test_images_and_their_masks_are_no_classes():
    write({"set/img/1.png": None, "set/mask/1.png": None})
    assert "no annotation file" in refusal(load, "set")


@pytest.mark.parametrize("layout", [CLASSES, CAPTIONS], ids=["classes", "captions"])
@pytest.mark.parametrize("name", ["notes.xlsx", "labels.mat", "more/labels.csv", "info.json"])
def test_a_folder_with_a_file_that_may_be_its_annotations_is_not_guessed(layout, name):
    write(layout | {f"set/{name}": "{}"})
    message = refusal(load, "set")
    assert name in message
    assert answers(converted(message)) == ["cat", "dog"]


def test_annotations_at_the_top_win_over_class_folders():
    write(CLASSES | {"set/rows.csv": "image,caption\ncat/1.png,Asleep."})
    assert answers("set") == ["Asleep."]
    for table in ("image,question\ncat/1.png,Who?", "image\ncat/1.png"):
        write({"set/rows.csv": table})
        assert answers("set", reads=("questions",)) == [""]


def test_a_linked_folder_is_not_lost_without_a_word():
    write(CLASSES | {"elsewhere/3.png": None})
    Path("set/eel").symlink_to(Path("elsewhere").absolute())
    assert "set/eel is a link" in refusal(load, "set")
    assert len(answers("set", reads=("questions",))) == 2
    assert [skip["file"] for skip in skipped()] == ["set/eel"]


@pytest.mark.parametrize(
    "text",
    ["1.png\t16\t16\t32\t32\tZZ000", "1,2,9,2,9,8,1,8,GOOD DAY", "Car 0.0 0 -1.5 10 20 30 40"],
)
def test_a_labelling_tools_fields_are_no_caption(text):
    write({"set/1.png": None, "set/1.txt": text})
    message = refusal(load, "set")
    assert "1.txt" in message
    assert answers(converted(message)) == [text]


@pytest.mark.parametrize("text", ["10 20 30 40 50 " * 12 + "km", "2 cats, 3 dogs, 4 eels, 5 rats"])
def test_a_caption_may_be_full_of_numbers(text):
    write({"set/1.png": None, "set/1.txt": text})
    assert answers("set") == [text]


def test_a_foreign_set_is_only_images_to_predict():
    write({"set/1.png": None, "set/1.json": '{"shapes": [], "imagePath": "1.png"}'})
    write({"yolo/1.png": None, "yolo/1.txt": "0 .5 .5 .2 .2"})
    for path in ("set", "yolo"):
        assert answers(path, reads=("questions",)) == [""]


@pytest.mark.parametrize("name", ["rows.xlsx", "rows.csv"])
def test_a_spreadsheet_is_named_as_one(name):
    Path(name).write_bytes(b"PK\x03\x04\x14\0\0\0")
    assert "is a spreadsheet; save it as" in refusal(load, name)


# ------------------------------------------------------------------------------- the common exports


def voc(things, name="stale.jpg"):
    text = f"<annotation><filename>{name}</filename><size><width>100</width><height>50</height>"
    text += "</size>"
    for label, box in things:
        sides = zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
        corners = "".join(f"<{side}>{number}</{side}>" for side, number in sides)
        part = "<part><name>ear</name><bndbox><xmin>1</xmin></bndbox></part>"
        text += f"<object><name>{label}</name>{part}<bndbox>{corners}</bndbox></object>"
    return text + "</annotation>"


@pytest.mark.parametrize("given", ["voc", "voc/Annotations", "voc/Annotations/a.xml"])
def test_pascal_voc_with_its_splits(given):
    move(**{name: f"voc/JPEGImages/{name}.png" for name in "abc"})
    write({"voc/SegmentationClass/a.png": None, "voc/ImageSets/Main/test.txt": "c\n"})
    for name, things in zip("abc", [*WANTED, WANTED[0]], strict=True):
        from_one = [(label, (x + 1, y + 1, *far)) for label, (x, y, *far) in things]
        write({f"voc/Annotations/{name}.xml": voc(from_one)})
    rows = cured(given)
    assert objects(rows) == WANTED
    assert objects(rows, mode="eval") == WANTED[:1]


@pytest.mark.parametrize("given", ["set", "set/a.json"])
def test_labelme(given):
    move(a="set/a.png", b="set/b.png")
    shapes = [
        {"label": "cat", "points": [[60, 25], [10, 5]], "shape_type": "rectangle"},
        {"label": "dog", "points": [[50, 50], [75, 25], [100, 40]], "shape_type": "polygon"},
        {"label": "eel", "points": [[20, 20], [23, 24]], "shape_type": "circle"},
        {"label": "fly", "points": [[7, 8]], "shape_type": "point"},
    ]
    for name, own in (("a", shapes), ("b", [])):
        about = {"flags": {}, "imagePath": f"..\\old\\{name}.png", "imageData": None}
        write({f"set/{name}.json": json.dumps(about | {"shapes": own})})
    more = [("eel", (15, 15, 25, 25)), ("fly", (7, 8))]
    assert objects(cured(given)) == [WANTED[0] + more, []]


@pytest.mark.parametrize("names", ["classes.txt", "obj.names", None])
@pytest.mark.parametrize(("images", "labels"), [("images", "labels"), ("all", "all")])
def test_yolo_without_its_yaml(images, labels, names):
    move(a=f"set/{images}/a.png", b=f"set/{images}/b.png")
    write({f"set/{labels}/a.txt": "0 0.35 0.3 0.5 0.4\n1 0.75 0.75 0.5 0.5\n"})
    write({f"set/{labels}/b.txt": "", "set/notes.json": '{"info": {}}'})
    write({f"set/{names}": "cat\r\ndog\r\n"} if names else {})
    numbered = [[(str(number), box) for number, (_, box) in enumerate(WANTED[0])], []]
    assert objects(cured("set")) == (WANTED if names else numbered)


@pytest.mark.parametrize(("images", "keys"), [("img/", "key/"), ("", "")])
def test_a_json_answer_for_each_image(images, keys):
    texts = ['{"title": "Café", "total": 9.50, "tax": null}', '[{"item": "tea"}]']
    for number, text in enumerate(texts):
        write({f"set/{images}{number}.png": None, f"set/{keys}{number}.json": text})
    assert answers(cured("set")) == texts


def test_a_question_beside_its_image_gets_that_image():
    write({"set/1.png": None, "set/1.json": '{"question": "Who?", "answer": "Me."}'})
    (sample,), _ = load(cured("set"))
    assert contents(sample) == ["<image>\nWho?", "Me."]


def test_two_folders_of_answers_for_one_image_are_not_mixed():
    write({"set/img/1.png": None, "set/key/1.json": '{"a": 1}', "set/box/1.json": "[2]"})
    assert "both describe" in refusal(cured, "set")
    convert.main(["set/key", "--out", "keys.jsonl"])
    assert answers("keys.jsonl") == ['{"a": 1}']


BOX_TABLES = [
    "filename,width,height,class,xmin,ymin,xmax,ymax\n"
    "a.png,200,100,cat,20,10,120,50\nb.png,100,50,,,,,\na.png,200,100,dog,100,50,200,100",
    "image;label;x;y;w;h\na.png;cat;10;5;50,0;20\na.png;dog;50;25;50;25\nb.png;;;;;",
    "ImageID,LabelName,XMin,XMax,YMin,YMax\na,cat,.1,.6,.1,.5\na,dog,.5,1,.5,1\nb,,,,,",
    "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height\n"
    "cat,10,5,50,20,a.png,100,50\ndog,50,25,50,25,a.png,100,50\n,,,,,b.png,100,50",
    "photo,cell_type,x1,y1,x2,y2\na.png,cat,10,5,60,25\na.png,dog,50,25,100,50\nb.png,,,,,",
]


@pytest.mark.parametrize("table", BOX_TABLES, ids=range(len(BOX_TABLES)))
def test_a_table_with_one_box_to_a_line(table):
    write({"boxes.csv": table})
    assert objects(cured("boxes.csv")) == WANTED


def test_boxes_to_a_line_of_jsonl_do_not_train_as_classes_unless_asked():
    sides = ("xmin", "ymin", "xmax", "ymax")
    rows = [{"image": "a.png", "label": a} | dict(zip(sides, b, strict=True)) for a, b in WANTED[0]]
    write({"boxes.jsonl": rows})
    assert objects(cured("boxes.jsonl")) == WANTED[:1]
    assert answers("boxes.jsonl", columns=["answer=label"]) == ["cat", "dog"]
    write({"asked.jsonl": [row | {"question": "What?"} for row in rows]})
    assert answers("asked.jsonl") == ["cat", "dog"]


@pytest.mark.parametrize(
    ("lines", "wanted"),
    [
        ("1.png, 1, 0\n2.png, 0, 1", ["ripe", "bruised"]),
        ("1.png, 1, 0\n2.png, 0, 1.0\n3.png, n/a, 1", ["ripe", "bruised"]),
        ("1.png, 1, 1\n2.png, 0, 0", ['["ripe", "bruised"]', "[]"]),
    ],
)
def test_a_table_with_one_column_to_a_class_in_a_folder_for_each_split(lines, wanted):
    for split in ("train", "test"):
        write({f"set/{split}/{number}.png": None for number in "123"})
        write({f"set/{split}/_classes.csv": f"filename, ripe, bruised\n{lines}"})
    assert answers(cured("set")) == answers(cured("set/test/_classes.csv")) == wanted


def test_a_converted_table_keeps_its_images_wherever_they_are():
    table = "image,ripe,bruised\n1,1,0\n2,0,1"
    write({"set/a.csv": table, "set/Training_Input/1.png": None, "set/Training_Input/2.png": None})
    write({"far/b.csv": table})
    assert answers(cured("set/a.csv")) == ["ripe", "bruised"]
    assert answers(cured("far/b.csv", image_root="set/Training_Input")) == ["ripe", "bruised"]


def with_header(name, text):
    write({name: text})
    write({name: refusal(load, name).splitlines()[-1] + "\n" + text})
    return name


def test_a_table_without_a_header_is_told_its_first_line():
    assert objects(cured(with_header("a.csv", "a.png,10,5,60,25,cat"))) == [WANTED[0][:1]]
    assert answers(with_header("b.csv", "a.png,A cat.\nb.png,A dog.")) == ["A cat.", "A dog."]
    paddle = '[{"transcription": "EXIT", "points": [[1, 2], [3, 4]]}]'
    assert answers(with_header("Label.txt", f"a.png\t{paddle}")) == [paddle]


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.xml", "<annotations/>"), ("a.txt", "Some words."), ("a.csv", "a.png,1,2,3,4,5,6")],
)
def test_where_there_is_no_cure_the_message_shows_a_row_that_works(name, text):
    write({name: text, "a.jpg": None})
    assert one(re.search(r"\{.*\}", refusal(load, name))[0]).references == ["A cat."]


# ---------------------------------------------------------------------------------------- --columns


def advised(message):
    return shlex.split(re.search(r"--columns ((?:\S*'[^']*'|[^,;\n])+)", message)[1])


@pytest.mark.parametrize(
    "row",
    [
        {"photo": "a.png", "words": "red"},
        {"my photo": "a.png", "caption": "red"},
        {"scan": {"path": "a.png"}, "question": "Colour?", "answer": "red"},
        {"image": "a.png", "text": "Colour?", "label": "red"},
        {"image": "a.png", "question": "Colour?", "answers": {"text": ["red"], "start": [3]}},
        GOOD | {"audio": "a.wav"},
        GOOD | {"tools": [{"name": "zoom"}]},
        GOOD | {"weight": 72},
        GOOD | {"options": "none"},
        GOOD | {"is_correct": False},
    ],
    ids=lambda row: "+".join(row),
)
def test_the_columns_that_a_refusal_advises_give_the_row(row):
    sample = one(row, columns=advised(refusal(one, row)))
    assert Path(sample.images[0]).name == "a.png" and sample.references == ["red"]


def test_a_table_of_unknown_names_is_told_them():
    write({"a.csv": "My photos, 2026\nphoto;words\na.png;red, round\nb.png;blue"})
    assert answers("a.csv", columns=advised(refusal(load, "a.csv"))) == ["red, round", "blue"]


def test_turning_a_column_off_is_not_advised_where_it_cannot_help():
    assert "--columns" not in reason(GOOD | {"question": "<audio>What?"})


# ------------------------------------------------------------------------------------ COCO and YOLO


def coco(found, ids=(0, 1)):
    images = [{"id": i, "file_name": f"{a}.png"} for i, a in zip(ids, "abc", strict=False)]
    keys = ("image_id", "category_id", "bbox", "iscrowd")
    annotations = [dict(zip(keys, own, strict=True)) for own in found]
    categories = [{"id": 7, "name": "cat"}, {"id": 9, "name": "dog"}]
    document = {"images": images, "annotations": annotations, "categories": categories}
    write({"coco.json": json.dumps(document)})
    return "coco.json"


CAT, DOG = (7, [10, 5, 50, 20]), (9, [50, 25, 50, 25])


def test_masks_that_are_all_marked_as_crowds_stop_and_convert():
    assert objects(cured(coco([(0, *CAT, 1), (0.0, *DOG, 1.0)]))) == WANTED


def test_crowds_are_counted_and_an_image_of_crowds_alone_is_not_empty(capsys):
    assert objects(coco([(0, *CAT, 0), (0, *DOG, 1), (1, *DOG, 1)])) == [WANTED[0][:1]]
    said = capsys.readouterr().out
    assert "is read as COCO's instances" in said and "1 x a crowd" in said
    assert objects(converted(skipped()[0]["reason"])) == [WANTED[0], WANTED[0][1:]]


def test_two_images_with_one_id_are_both_left_out():
    assert objects(coco([(0, *CAT, 0), (1, *DOG, 0)], ids=(0, 1, 1))) == [WANTED[0][:1]]
    assert len(skipped()) == 2


def yolo(description):
    move(a="set/train/images/a.png", b="set/train/images/b.png", c="set/val/images/c.png")
    write({"set/train/labels/a.txt": "0 0.35 0.3 0.5 0.4\n1 0.75 0.75 0.5 0.5\n"})
    write({"set/data.yaml": f"{description}\nnames: [cat, dog]"})
    return "set/data.yaml"


@pytest.mark.parametrize(
    "description",
    [
        r"train: C:\sets\tiles\train",
        "train: /content/datasets/pets/train/images\ntest: ../test/images",
        "path: set\ntrain: train/images",
        "train: from-here.txt",
        "train: cvat.txt",
    ],
)
def test_yolos_paths_are_found_wherever_they_start(description):
    for name, start in (("from-here", "set"), ("cvat", "data")):
        write({f"set/{name}.txt": "".join(f"{start}/train/images/{a}.png\n" for a in "ab")})
    assert objects(yolo(description)) == WANTED


def test_a_yolo_path_that_is_not_found_is_named_by_its_key():
    assert "`train` in" in refusal(objects, yolo("train: /gone/other"))


def test_yolos_validation_key_is_a_split_and_it_needs_labels():
    path = yolo("train: train\nvalidation: val")
    for mode in ("train", "eval"):
        assert "no image of `validation` has labels" in refusal(objects, path, mode=mode)
    write({"set/val/labels/c.txt": "0 0.35 0.3 0.5 0.4"})
    assert objects(path, mode="eval") == [WANTED[0][:1]]


def test_yolos_label_files_and_images_that_lack_each_other_are_counted(capsys):
    write({"set/train/labels/gone.txt": "0 .5 .5 .1 .1"})
    assert objects(yolo("train: train")) == WANTED
    said = capsys.readouterr().out
    assert "1 images have no label file" in said and "1 x a label file of no image" in said


def test_the_printed_command_runs_in_a_shell_whatever_the_path_holds():
    write({"my $(set)/1.png": None, "my $(set)/1.json": '{"total": 3}'})
    command = refusal(load, "my $(set)").splitlines()[-1]
    subprocess.run(
        command.replace("python", shlex.quote(sys.executable), 1), shell=True, check=True
    )
    assert answers("my $(set).converted.jsonl") == ['{"total": 3}']
