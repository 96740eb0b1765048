"""No part of a question is lost, and no answer is changed."""

import base64
import re
import shlex
from pathlib import Path

import pytest
from harness import refusal
from PIL import Image
from test_data_faults import GOOD, answers, chat, contents, folder, one, reason, write  # noqa: F401

import common
from vltune.data.images import open_header
from vltune.errors import BadRow


def asked(row, **options):
    return contents(one({"image": "a.png"} | row, **options))[-2].removeprefix("<image>\n")


@pytest.mark.parametrize(
    ("row", "wanted"),
    [
        ({"problem": "How many?", "solution": "3"}, "How many?"),
        (
            {"question": "Why?", "hint": "Look.", "context": "A lab.", "ground_truth": "x"},
            "A lab.\nLook.\nWhy?",
        ),
        (
            {"question": "Who?", "option_1": "me", "option_2": "you", "answer": "B"},
            "Who?\nA. me\nB. you",
        ),
        (
            {
                "prompt": [{"role": "user", "content": "Sum?"}],
                "reward_model": {"ground_truth": "4"},
            },
            "Sum?",
        ),
    ],
    ids=["problem", "context", "numbered options", "verl"],
)
def test_the_usual_columns_are_read(row, wanted):
    assert asked(row) == wanted


def test_an_index_into_columns_that_count_from_0_becomes_its_letter():
    row = {"image": "a.png", "question": "Who?", "a0": "me", "a1": "you", "answer": 1}
    assert contents(one(row)) == ["<image>\nWho?\nA. me\nB. you", "B"]


def test_a_template_joins_any_columns():
    row = {"table": "1 | 2", "ask": "Sum {them}?", "answer": "3"}
    assert asked(row, columns=[r"question={table}\n{ask}"]) == "1 | 2\nSum {them}?"


def advice(message):
    return [shlex.split(re.search(r"--columns (\w+='[^']*'|\S+?)[;,]? ", message + " ")[1])[0]]


def test_an_unknown_question_stops_the_run_and_the_advice_works():
    row = {"task_text": "Is it red?", "answer": "yes"}
    message = refusal(asked, row)
    assert "'task_text'" in message
    assert asked(row, columns=advice(message)) == "Is it red?"
    assert asked(row, prompt="Mine?") == "Mine?"


def test_a_bare_letter_is_not_trained_without_its_options_and_the_advice_works():
    row = GOOD | {"left_text": "tea", "right_text": "jam", "answer": "B"}
    assert asked(row, columns=advice(reason(row))) == "Colour?\nA. tea\nB. jam"


def test_an_unknown_answer_column_is_named():
    assert "'verdict'" in reason({"image": "a.png", "question": "?", "verdict": "fine"})


def test_tags_train_whole_and_0_is_a_class():
    write(
        {"a.jsonl": [GOOD | {"answer": ["cat", "sofa"]}], "b.csv": "image,label\na.png,0\nb.png,1"}
    )
    assert answers("a.jsonl", "b.csv") == ['["cat", "sofa"]', "0", "1"]


def test_a_line_may_be_a_bare_list_of_turns():
    assert contents(one(chat("Sum?")["messages"])) == ["Sum?", "Red."]


def test_bare_base64_is_an_image():
    content = Path("a.png").read_bytes()
    sample = one(GOOD | {"image": base64.b64encode(content).decode()})
    assert Path(sample.images[0]).read_bytes() == content


def test_a_heic_photo_is_read_or_its_extra_is_named(monkeypatch):
    pytest.importorskip("pillow_heif").from_pillow(Image.new("RGB", (64, 32), "red")).save("a.heic")
    assert common.open_image("a.heic").size == (64, 32)
    monkeypatch.setattr("importlib.util.find_spec", lambda _name: None)
    with pytest.raises(BadRow, match="pillow-heif"), open_header("a.heic"):
        pass


def turns(*texts):
    return [{"from": ("human", "gpt")[i % 2], "value": text} for i, text in enumerate(texts)]


@pytest.mark.parametrize(
    "row",
    [
        {"image": "a.png", "chosen": turns("Hm?", "good"), "rejected": turns("Hm?", "bad")},
        {
            "input": {"messages": [{"role": "user", "content": "<img>a.png</img>\nHm?"}]},
            "preferred_output": [{"role": "assistant", "content": "good"}],
            "non_preferred_output": [{"role": "assistant", "content": "bad"}],
        },
    ],
    ids=["ShareGPT", "OpenAI"],
)
def test_pairs_in_other_trainers_forms(row):
    sample = one(row, reads=("pairs",))
    assert (*contents(sample), sample.rejected) == ("<image>\nHm?", "good", "bad")


def test_a_pair_of_equal_answers_teaches_nothing():
    row = {"image": "a.png", "question": "?", "chosen": "a", "rejected": "a"}
    assert "equal" in refusal(one, row, reads=("pairs",))
