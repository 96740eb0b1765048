"""What works in one format or place works in the others."""

import json
import random

import pytest
from harness import QWEN_3, refusal
from PIL import Image
from test_data_faults import (  # noqa: F401
    GOOD,
    answers,
    chat,
    contents,
    folder,
    load,
    one,
    reason,
    skipped,
    write,
    write_parquet,
)

from vltune.data import boxes, coordinates
from vltune.modes import cards

ALL = ("objects", "tools")

# ----------------------------------------------------------------------------------- lists in cells


@pytest.mark.parametrize(
    "cell", ['"[""12 May"", ""May 12""]"', "\"['12 May', 'May 12']\"", "\"['12 May'\n 'May 12']\""]
)
def test_a_cell_of_answers_or_captions_may_hold_a_list(cell):
    write({"a.csv": f"image,question,answers\na.png,Day?,{cell}\na.png,Ink?,[blank]"})
    assert [own.references for own in load("a.csv")[0]] == [["12 May", "May 12"], ["[blank]"]]
    write({"b.csv": f"image,captions\na.png,{cell}"})
    assert answers("b.csv") == ["12 May", "May 12"]


def test_a_list_that_numpy_has_cut_short_is_not_trained_as_text():
    row = {"image": "a.png", "question": "?", "answers": "['a' 'b' ... 'y' 'z']"}
    assert "cannot be read" in reason(row)


def test_numpys_list_of_annotators_answers():
    cell = "[{'answer': 'x', 'answer_id': 1}\n {'answer': 'y', 'answer_id': 2}]"
    assert one({"image": "a.png", "question": "?", "answers": cell}).references == ["x", "y"]


def test_a_cell_may_hold_turns():
    asked, said = (json.dumps([turn]) for turn in chat()["messages"])
    row = {"image": "a.png", "prompt": asked, "completion": said}
    assert contents(one(row)) == ["<image>Colour?", "Red."]


# -------------------------------------------------------------------------------------------- nulls


def calling(name, arguments, schema=None):
    function = {"name": name, "parameters": {"type": "object", "properties": schema or {}}}
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    tools = [{"type": "function", "function": function}]
    return chat(answer="", turn={"tool_calls": [call]}, tools=tools)


def through_arrow(rows):
    """The same rows as Parquet, and as the JSONL that Arrow writes them back to."""
    write_parquet(
        "a.parquet", [dict.fromkeys(key for row in rows for key in row) | a for a in rows]
    )
    write({"a.jsonl": pytest.importorskip("pyarrow.parquet").read_table("a.parquet").to_pylist()})
    write({"plain.jsonl": rows})
    found = [load(name, reads=ALL)[0] for name in ("plain.jsonl", "a.parquet", "a.jsonl")]
    return [[own.as_record() for own in samples] for samples in found]


def test_arrows_padding_changes_no_tool_or_call():
    click = calling("click", {"at": [10, 20]}, {"at": {"type": "array"}})
    plain, *others = through_arrow([click, calling("say", {"text": "hi"}, {"text": {"type": "a"}})])
    assert len(plain) == 2 and others == [plain, plain]


def test_arrows_padding_changes_no_shape_of_row():
    listed = {"images": ["b.png"], "question": "?", "answers": ["x", "x"]}
    found = {"image": "a.png", "objects": {"ref": ["cat"], "bbox": [[1, 2, 3, 4]]}}
    rows = [GOOD, {"image": "a.png", "caption": "A tile."}, chat(), listed, found]
    plain, *others = through_arrow(rows)
    assert len(plain) == 5 and others == [plain, plain]


def test_a_null_that_means_something_stays():
    write_parquet("a.parquet", [GOOD | {"answer": {"total": 3, "tax": tax}} for tax in (1, None)])
    assert answers("a.parquet")[1] == '{"total": 3, "tax": null}'
    row = calling("say", {"text": None}, {"text": {"type": ["string", "null"]}})
    assert json.loads(one(row, reads=ALL).calls[-1])[0]["arguments"] == {"text": None}


def test_a_null_caption_is_not_replaced_by_another_column():
    write_parquet(
        "a.parquet", [{"image": "a.png", "caption": a, "title": "1"} for a in ("x", None)]
    )
    assert answers("a.parquet") == ["x"]


# -------------------------------------------------------------------------------------------- tools


def weather(*results):
    calls = [
        {"id": city, "function": {"name": "heat", "arguments": {}}} for city in ("oslo", "rio")
    ]
    row = chat(answer=None, turn={"tool_calls": calls})
    row["messages"] += [{"role": "tool", "tool_call_id": own, "content": own} for own in results]
    row["messages"].append({"role": "assistant", "content": "Done."})
    return row


def test_results_follow_the_order_of_their_calls():
    assert contents(one(weather("rio", "oslo"), reads=ALL))[2:4] == ["oslo", "rio"]
    assert "one to one" in reason(weather("rio"), reads=ALL)


def filled(row):
    return boxes.fill(one(row, reads=ALL), boxes.as_qwen_json, boxes.thousandths)


@pytest.mark.parametrize("form", [dict, json.dumps])
def test_a_point_in_a_call_is_scaled(form):
    row = calling("click", form({"at": "<bbox>", "on": "<ref-object>"}))
    sample = filled(row | {"objects": {"ref": ['a "b"'], "bbox": [[25, 25]]}})
    assert json.loads(sample.calls[-1])[0]["arguments"] == {"at": [250, 500], "on": 'a "b"'}
    assert sample.objects.in_last_answer == 1


@pytest.mark.parametrize(
    ("answer", "wanted"),
    [
        ('{"points": ["<bbox>", "<bbox>"]}', '{"points": [[250, 500], [500, 0]]}'),
        ('{"points": [<bbox>, <bbox>]}', '{"points": [[250, 500], [500, 0]]}'),
        ('Here: [["<bbox>"], ["<bbox>"]]', "Here: [[[250, 500]], [[500, 0]]]"),
        ('{"a": "} <bbox>", "b": "<bbox>"}', '{"a": "} [250, 500]", "b": [500, 0]}'),
        ("[<bbox><bbox>]", '[[{"point_2d": [250, 500]}, {"point_2d": [500, 0]}]]'),
    ],
)
def test_placeholders_anywhere_in_json_leave_it_valid(answer, wanted):
    row = GOOD | {"answer": answer, "objects": {"bbox": [[25, 25], [50, 0]]}}
    assert contents(filled(row))[-1] == wanted


@pytest.mark.parametrize(
    "row",
    [
        GOOD | {"answer": [{"points": [[1400, 900], [1800, 900]]}]},
        GOOD | {"answer": {"bbox": [1400, 900, 1800, 1040]}},
        GOOD | {"answer": {"polygon": [1400, 900, 1800, 900, 1800, 1040]}},
        calling("click", {"coordinate": [1800, 1040]}),
        calling("click", '{"coordinate": [1800, 1040]}'),
        calling("click", {"x": 1800, "y": 1040}),
    ],
)
def test_pixels_that_are_typed_under_any_usual_key_stop_the_run(row):
    Image.new("RGB", (1920, 1080)).save("a.png")
    assert "too large" in refusal(
        coordinates.require_scale, [one(row, reads=ALL)], boxes.thousandths
    )


def test_other_pairs_of_numbers_are_no_coordinates():
    write({"a.jsonl": [GOOD | {"answer": {"size": [1920, 1080], "x": 2019, "y": 5}}]})
    assert (
        QWEN_3.run("--mode", "check", "--data", "a.jsonl", "--out", "o") / "check.html"
    ).exists()


# ---------------------------------------------------------------------------------------- templates


def test_a_json_template_gives_json_and_blank_cells_give_no_question():
    write({"a.csv": 'image,ask,brand,size\na.png,A,"6"" heel\\",38\na.png,B,,\na.png,C,x,\n'})
    write({"a.csv": open("a.csv").read() + "a.png,D,x,XL\na.png, ,x,1\n"})  # noqa: SIM115
    columns = ["question=Item: {ask}", 'answer={"brand": "{brand}", "size": {size}}']
    assert list(map(json.loads, answers("a.csv", columns=columns))) == [
        {"brand": '6" heel\\', "size": 38},
        {"brand": "x", "size": None},
        {"brand": "x", "size": "XL"},
    ]
    assert [skip["reason"] for skip in skipped()] == ["empty answer", "empty question"]


def test_a_split_that_is_part_of_a_template_is_still_the_split():
    write({"train/1.png": None, "test/1.png": None})
    write({"a.jsonl": [GOOD | {"image": "1.png", "split": own} for own in ("train", "test")]})
    assert answers("a.jsonl", columns=["image={split}/{image}"]) == ["red"]


# ------------------------------------------------------------------------------------------ choices

WORDS, NUMBERS = ["red", "blue", "tan"], ["2", "1", "0"]


@pytest.mark.parametrize(
    ("rows", "wanted"),
    [
        ([(WORDS, 1), (WORDS, 0)], "B A"),
        ([(WORDS, 1), (WORDS, 3)], "A C"),
        ([(WORDS, 0), (NUMBERS, 2), (WORDS, "1.0"), (WORDS, -1), (WORDS, "n/a")], "A C B"),
        ([(NUMBERS, 2), (NUMBERS, 0)], "2 0"),
        ([(WORDS, "red"), (WORDS, "B"), (NUMBERS, 1)], "red B 1"),
    ],
    ids=["from 0", "from 1", "an index that is also a text", "texts", "mixed"],
)
def test_a_sets_answers_show_where_its_indices_start(rows, wanted):
    write({"a.jsonl": [GOOD | {"choices": own, "answer": answer} for own, answer in rows]})
    assert answers("a.jsonl") == wanted.split()


@pytest.mark.parametrize("indices", [(1, 2), (0, 3)])
def test_indices_that_may_start_anywhere_are_refused(indices):
    write({"a.jsonl": [GOOD | {"choices": WORDS, "answer": own} for own in indices]})
    assert "from 0 or from 1" in refusal(load, "a.jsonl")


@pytest.mark.parametrize("answer", ["2", "B"])
def test_columns_that_describe_a_row_are_no_options(answer):
    about = {"answer_type": "OPEN", "question_type": "COUNT", "tags": ["a", "b"]}
    assert one(GOOD | about | {"answer": answer}).references == [answer]


# --------------------------------------------------------------------------------- text stays text


@pytest.mark.parametrize("seed", range(5))
def test_the_card_shows_any_name_as_it_is(seed):
    markdown = pytest.importorskip("markdown_it").MarkdownIt().enable("strikethrough")
    pieces = ["<img src=x>", "![a](b)", "*", "_", "`", "\\", "&amp;", "~~", "a", "|", "[", "]"]
    name = "x" + "".join(random.Random(seed).choices(pieces, k=30))
    (inline,) = markdown.parseInline(cards.as_text(name))
    assert [(own.type, own.content) for own in inline.children] == [("text", name)]
