"""JSON answers: their scores, each field's confidence, the thresholds, and the ways to review."""

import csv
import json
import math
import random
import re
import shutil

import pytest
from harness import BLIP_2, QWEN_3_5, SMOLVLM, lines, read_json, tiles, write_lines
from PIL import Image

from tools import report
from vltune import api, cli
from vltune.data import documents
from vltune.data.samples import question
from vltune.modes import spreadsheet
from vltune.scores import fields, scoring, thresholds
from vltune.tree.answers import Completion, Generation

# ------------------------------------------------------------------------------------------- scores


def record(prediction, reference, image="a", **confidences):
    found = {name: {"confidence": value} for name, value in confidences.items()}
    texts = [
        text if isinstance(text, str) else json.dumps(text) for text in (prediction, reference)
    ]
    line = {"prediction": texts[0], "reference": texts[1], "confidence": 0.5, "group": image}
    return line | {"fields": found}


@pytest.mark.parametrize(
    ("ours", "theirs", "wanted"),
    [('"3"', "3", 0), ('"true"', "true", 0), ("1", "true", 0), ('"null"', "null", 0)]
    + [("[]", '"[]"', 0), ("[]", "{}", 0), ("3.0", "3", 1), ("[]", "[]", 1), ("NaN", "NaN", 0)],
)
def test_a_field_is_right_only_in_the_right_type(ours, theirs, wanted):
    assert fields.json_f1(f'{{"a": {ours}}}', [f'{{"a": {theirs}}}']) == wanted


def test_each_top_level_field_is_scored_and_an_invalid_answer_has_all_wrong():
    truth = {"shop": "A", "items": [1, 2]}
    answers = [truth, {"shop": "A", "items": [1]}, {"items": [1, 2]}, '{"shop": "A"', "3"]
    scores = scoring.score_all([record(answer, truth) for answer in answers], ["json"])
    assert (scores["valid_json"], scores["field.shop"], scores["field.items"]) == (0.6, 0.4, 0.4)


def test_list_items_are_judged_against_their_most_similar_reference():
    ours = {"items": [{"name": "bun", "n": 9}, {"name": "tea", "n": 1}], "extra": 1}
    theirs = {"items": [{"name": "tea", "n": 1}, {"name": "bun", "n": 2}], "total": 3}
    judged = fields.of_record(record(ours, theirs), [json.dumps(theirs)])
    assert {field.name for field in judged if not field.is_right} == {"items.0.n", "extra", "total"}
    assert len(judged) == 6


# --------------------------------------------------------------------------------------- confidence


def generation(ids, logprobs):
    answer = Generation(question([], "?"), (-1,), math.inf, seed=0)
    for token, logprob in zip([*ids, -1], [*logprobs, -0.5], strict=True):
        answer.add(token, logprob)
    return answer


def tokens_of_fields(*pieces):
    """For an answer of these tokens: the indices of those that each field's confidence is of."""
    pieces = [piece.encode() if isinstance(piece, str) else piece for piece in pieces]

    def decode(ids):
        return b"".join(pieces[i] for i in ids).decode(errors="replace").strip()

    logprobs = [-(2**i) / 2**20 for i in range(len(pieces))]  # so their sum tells which they are
    reply = Completion.of(generation(range(len(pieces)), logprobs), decode)
    sums = {name: round(-math.log(f["confidence"]) * 2**20) for name, f in reply.fields.items()}
    return {name: [i for i in range(len(pieces)) if bits >> i & 1] for name, bits in sums.items()}


def test_a_token_that_spans_two_values_counts_for_both():
    pieces = (" {", '"a', '":', ' ["', "x", '", "', "y", '"],', ' "n', '":', " ", "3", "5", "}")
    assert tokens_of_fields(*pieces) == {"a.0": [3, 4, 5], "a.1": [5, 6, 7], "n": [11, 12, 13]}


def test_a_character_of_several_tokens_counts_with_all_of_them():
    pieces = ('{"', b"\xe5", b"\x90\x8d", '": ', b'"\xe4', b"\xb8", b"\xad", " ", '"', ', "b": ')
    assert tokens_of_fields(*pieces, "null", "}") == {"名": [4, 5, 6, 7, 8], "b": [10]}


@pytest.mark.parametrize(
    ("before", "after"),
    [("Here:\n```json\n", "\n```"), ('<think>{"a": "no"}\n```[1]```</think>\n', "")],
    ids=["fenced", "after reasoning"],
)
def test_the_text_around_the_json_counts_for_no_field(before, after):
    assert tokens_of_fields(before, '{"a": ', '"```"', "}", after) == {"a": [2]}


@pytest.mark.parametrize("text", ['{"a": 1', "{'a': 1}", "A cat.", "3", '{"a": 1} and more'])
def test_an_answer_that_is_no_json_document_has_no_fields(text):
    assert tokens_of_fields(text) == {}


def test_no_field_is_lost_to_a_dot_in_a_key_or_to_a_repeated_key():
    found = tokens_of_fields('{"a.b": ', "true", ', "a": {"x": 0}, "a": {"b": ', "[ ]", "}}")
    assert list(found.values()) == [[1], [3]]


def random_value(rng, depth=0):
    if depth > 2 or (depth and rng.random() < 0.5):
        return rng.choice(["", "a b", 'q"\\', "}],:", "é中", 3, -0.5, 1e30, True, None])
    items = [random_value(rng, depth + 1) for _ in range(rng.randint(1, 3))]
    return items if rng.random() < 0.4 else {f"k{n} é": item for n, item in enumerate(items)}


def test_each_byte_of_a_random_document_counts_for_the_right_field():
    for seed in range(100):
        rng = random.Random(seed)
        document = random_value(rng)
        text = json.dumps(document, ensure_ascii=seed % 2, indent=rng.choice([None, 1])).encode()

        def decode(ids, text=text):
            return bytes(text[i] for i in ids).decode(errors="replace").strip()

        reply = Completion.of(generation(range(len(text)), [-0.01] * len(text)), decode)
        values = [value for _, value in documents.leaves(document)]
        assert [field["value"] for field in reply.fields.values()] == values
        for field, value in zip(reply.fields.values(), values, strict=True):
            size = len(json.dumps(value, ensure_ascii=seed % 2).encode())
            size += type(value) in (int, float)
            assert field["confidence"] == pytest.approx(math.exp(-0.01 * size))


@pytest.mark.every_script
def test_a_doubtful_token_lowers_only_its_own_field(decoder):
    prompter = decoder.prompter()
    ids = prompter.encode('{"a": "red box", "b": ["blue", "green"]}')
    doubtful = next(i for i in range(len(ids)) if "blu" in prompter.shown(ids[: i + 1]))
    answer = generation(ids, [-1.0 if i == doubtful else 0.0 for i in range(len(ids))])
    reply = prompter.reply(question([], "?"), answer)
    if reply.fields or '{"' in reply:  # some of the tiny vocabularies have no braces
        confidences = {name: field["confidence"] for name, field in reply.fields.items()}
        assert confidences == {"a": 1, "b.0": math.exp(-1), "b.1": 1}
    assert reply.confidence == pytest.approx(math.exp(sum(reply.logprobs)))


def test_reasoning_counts_for_no_field():
    prompter = QWEN_3_5.prompter("--thinking")
    thought, text = prompter.encode('{"a": 2}\n</think>'), prompter.encode('\n\n{"a": "x"}')
    answer = generation(thought + text, [-1.0] * len(thought) + [0.0] * len(text))
    reply = prompter.reply(question([], "?"), answer)
    assert (reply, reply.fields) == ('{"a": "x"}', {"a": {"value": "x", "confidence": 1}})


# --------------------------------------------------------------------------------------- thresholds


def line_at(found, threshold):
    return next(line for line in found["thresholds"]["table"] if line["threshold"] == threshold)


def test_the_fields_of_an_invalid_answer_count_and_never_pass():
    truth = {"a": 1, "b": 2}
    records = [record({"a": 1, "b": 3}, truth, "x", a=0.95, b=0.6), record("{", truth, "y")]
    found = thresholds.of_records(records, "json")
    assert [line_at(found, t)["share"] for t in (0, 0.5, 0.9, 0.99)] == [1, 0.5, 0.25, 0]
    assert [line_at(found, t)["accuracy"] for t in (0, 0.5, 0.9, 0.99)] == [0.25, 0.5, 1, None]


def test_many_fields_of_few_images_promise_no_more_than_those_images():
    truth = {f"k{n}": n for n in range(100)}
    records = [record(truth, truth, image, **dict.fromkeys(truth, 0.999)) for image in "abcde"]
    line = line_at(thresholds.of_records(records, "json"), 0.99)
    assert (line["count"], line["images"], line["accuracy"]) == (500, 5, 1)
    assert line["interval"] == pytest.approx([0.566, 1], abs=1e-3)  # Wilson's, for 5 of 5


def test_short_answers_pass_by_their_own_confidence_and_long_ones_have_no_table():
    records = [record("yes", "yes") | {"confidence": 0.92}, record("no", "yes", "b")]
    found = thresholds.of_records(records, "exact_match")
    assert (line_at(found, 0.9)["share"], line_at(found, 0.9)["accuracy"]) == (0.5, 1)
    assert thresholds.of_records([record("a", "a red box on a wooden table")], "rougeL") == {}


# ---------------------------------------------------------------------------------- the whole way


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("receipts")
    data = tiles(folder, 12, lambda number, _: {"shop": "=a", "n": number % 2})
    flags = ("--tune", "full", "--lr", 1e-2, "--max-steps", 40, "--max-new-tokens", 40)
    return SMOLVLM.train(folder / "run", *flags, "--val-data", data, data=data), data


def test_json_is_scored_by_field_with_no_flag(trained, tmp_path, capsys):
    run, data = trained
    SMOLVLM.evaluate(tmp_path, "--init", run, "--max-new-tokens", 40, data=data)
    printed = capsys.readouterr().out
    assert "field.shop 1.00" in printed and "fields that pass" in printed and "rouge" not in printed

    metrics = read_json(run / "metrics.json")
    assert (metrics["primary"], metrics["valid_json"], metrics["field.shop"]) == ("json", 1, 1)
    for line in lines(run / "predictions.jsonl"):
        assert line["confidence"] == pytest.approx(math.exp(sum(line["logprobs"])))
        assert line["confidence"] < line["fields"]["n"]["confidence"] < 1


def test_predict_and_python_give_the_same_fields(trained, tmp_path):
    run, data = trained
    flags = ("--mode", "predict", "--init", run, "--data", data, "--max-new-tokens", 40)
    SMOLVLM.run(*flags, "--out", tmp_path)
    with (tmp_path / "predictions.csv").open(encoding="utf-8-sig", newline="") as file:
        table = list(csv.DictReader(file))
    answers = SMOLVLM.module.load(run).batch(row["image"] for row in table)
    assert len(table) == 12
    for row, answer in zip(table, answers, strict=True):
        assert (row["shop"], int(row["n"])) == ("'=a", answer.fields["n"]["value"])
        assert float(row["n_confidence"]) == pytest.approx(answer.fields["n"]["confidence"], 1e-3)

    (tmp_path / "predictions.csv").write_text("a person's corrections")
    SMOLVLM.run(*flags, "--out", tmp_path, "--resume")
    assert (tmp_path / "predictions.csv").read_text() == "a person's corrections"


def test_the_report_has_the_curve_and_marks_the_wrong_fields(trained):
    run, _ = trained
    predictions = lines(run / "predictions.jsonl")
    wrong = sum(line["prediction"] != line["reference"] for line in predictions)
    page = report.page([run], most=60)
    assert "<polygon" in page and page.count('<tr class="wrong">') == wrong

    hostile = predictions[0] | {"prediction": '{"<b>": "<i>"}', "fields": {}}
    assert not re.search("<[bi]>", report.document_card(hostile))


@pytest.mark.parametrize("text", ["=1+1", "+1", "-a", "@SUM(A1)", " =1", "\t1", "＝1", "-1+2"])
def test_no_cell_or_heading_is_a_formula(text, tmp_path):
    line = {"images": [text], "prompt": "?", "prediction": text, "truncated": False}
    field = {
        "fields": {text: {"value": text, "confidence": 1}, "n": {"value": "-3.50", "confidence": 1}}
    }
    source = write_lines(tmp_path / "a.jsonl", [line | {"input": {text: text}}, line | field])
    spreadsheet.write_csv(source, tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert [cell for cell in cells if cell.startswith(text)] == []
    assert cells.count(f"'{text}") == 6 and f"input.{text}" in cells and "-3.50" in cells


# ------------------------------------------------------------------------------------------- labels


def checked(script, folder, answers, *flags, questions=None):
    def more(number):
        return {"question": questions[number] if questions else "Read it."}

    data = tiles(folder, len(answers), lambda number, _: answers[number], more=more)
    script.run("--mode", "check", "--data", data, "--out", folder / "check", *flags)
    return {skip["row"]: skip["reason"] for skip in lines(folder / "check/skipped.jsonl")}


def test_broken_json_is_skipped_and_irregular_labels_are_listed(tmp_path, capsys):
    answers = [{"shop": "a", "total": f"{n}.00"} for n in range(6)]
    answers += [
        '{"shop": "a"',
        "unreadable",
        {"shop": "a", "totl": "1"},
        {"shop": None, "total": 2},
    ]
    assert list(checked(SMOLVLM, tmp_path, answers)) == [7, 8]
    findings = re.findall(r"^  .*: row \d+$", capsys.readouterr().out, re.MULTILINE)
    assert sorted(findings) == [
        "  'total' is usually of type string, but of type number in: row 10",
        "  the key 'totl' is in only 1 of 8 objects: row 9",
    ]


def test_a_key_that_is_given_twice_is_listed(tmp_path, capsys):
    answers = [{"total": "1"}] * 3 + ['{"total": "1", "total": "2"}']
    assert not checked(SMOLVLM, tmp_path, answers)
    assert "  the key 'total' is given twice in: row 4\n" in capsys.readouterr().out


def test_broken_json_in_an_earlier_turn_is_a_bad_row(tmp_path):
    def chat(answer):
        texts = ["Read it.", answer, "Is it paid?", "yes"]
        roles = ["user", "assistant"] * 2
        return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=True)]}

    data = write_lines(tmp_path / "rows.jsonl", map(chat, ['{"a": 1}', '{"a": 2', '{"a": 3}']))
    SMOLVLM.run("--mode", "check", "--data", data, "--out", tmp_path / "check")
    assert [skip["row"] for skip in lines(tmp_path / "check/skipped.jsonl")] == [2]


def test_another_task_in_a_file_of_json_keeps_its_text(tmp_path):
    answers = [{"a": n} for n in range(4)] + ["A receipt.", '{"a": ']
    questions = ["Read it."] * 4 + ["What is it?", "Read this one."]
    assert list(checked(SMOLVLM, tmp_path, answers, questions=questions)) == [6]


def test_an_answer_that_loses_its_line_break_is_a_bad_row(tmp_path):
    skipped = checked(BLIP_2, tmp_path, ["red", "blue  box", "red\nbox"])
    assert list(skipped) == [3] and "loses '\\n'" in skipped[3]


def test_a_character_that_the_vocabulary_lacks_is_named(tmp_path):
    model = shutil.copytree(SMOLVLM.model, tmp_path / "model")
    tokenizer = read_json(model / "tokenizer.json")
    tokenizer["model"]["vocab"]["<spare>"] = tokenizer["model"]["vocab"].pop("~")
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    skipped = checked(SMOLVLM, tmp_path, ["red", "blue", "~ 3 kg"], "--model", model)
    assert list(skipped) == [3] and "loses '~'" in skipped[3]


def test_broken_json_is_found_even_if_it_is_half_of_the_answers(tmp_path):
    answers = ['{"a": 1}', '{"a": 2}', "{'a': 3}", "{a: 4}"]
    assert list(checked(SMOLVLM, tmp_path, answers)) == [3, 4]


def test_documents_get_a_larger_image_than_other_answers(tmp_path):
    def defaults(answer_of):
        opts = SMOLVLM.options("--mode", "check", "--data", tiles(tmp_path, 4, answer_of))
        cli.resolve_options(opts)
        tile = opts.checkpoint.config.vision_config.image_size
        for number in range(4):
            Image.new("L", (tile, tile), 60 * number).save(tmp_path / f"{number}.png")
        opts.out = str(tmp_path / "out")
        api.read_data(opts, SMOLVLM.module.Prompter(opts))
        return opts.longest_edge // tile

    assert defaults(lambda number, _: {"shop": "a", "total": number}) == 2
    assert defaults(lambda number, _: f"class {number}") == 1
