"""--mode predict and load(): first the plumbing with a stand-in model, then every script."""

import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from harness import QWEN, launch, lines, read_json, refusal, write_lines
from PIL import Image

import common
from vltune.errors import BadRow
from vltune.model import prompting
from vltune.modes import asking, evaluating
from vltune.run import runs
from vltune.tree import packing
from vltune.tree.answers import Completion, Generation

# ---------------------------------------------------------------------------------- with a stand-in


class Killed(Exception):
    pass


def predict(data, out, *flags, dies_after=None):
    """Predict with a model that says its image's name and a random number."""
    asked = []

    class Prompter(prompting.Prompter):
        def row(self, sample, training=False):
            common.open_image(sample.images[0])
            if sample.turns[-1].content:
                raise BadRow("the model was shown the reference")
            return packing.Row(sample, [1, 2], [-100, 2], prompt_length=1)

    def answer(_model, _prompter, packs, _rows):
        for sample in (sample for pack in packs for sample in pack.samples):
            if len(asked) == dies_after:
                raise Killed
            asked.append(sample)
            number = Generation(sample, (), 1, seed=0).draw()
            yield sample, Completion(f"{Path(sample.images[0]).stem} {number}")

    script = replace(QWEN.module.SCRIPT, Prompter=Prompter, load_model=lambda _opts: None)
    flags = ("--mode", "predict", "--data", data, "--out", out, "--eval-batch-size", 2, *flags)
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(QWEN.module, "SCRIPT", script)
        patches.setattr(evaluating, "answer", answer)
        QWEN.run(*flags)
    return asked


@pytest.fixture
def rows(tmp_path):
    """Nine rows. The second has a damaged image, and the fifth a missing one."""
    for i in range(9):
        Image.new("RGB", (8, 8), (i, 0, 0)).save(tmp_path / f"{i}.png")
    (tmp_path / "1.png").write_bytes(b"damaged")
    (tmp_path / "4.png").unlink()
    listed = [{"id": i, "image": f"{i}.png", "weight": 2.5, "tags": ["x"]} for i in range(9)]
    return write_lines(tmp_path / "rows.jsonl", listed)


def test_each_row_is_answered_in_order_with_its_columns_or_else_listed(rows, tmp_path, capsys):
    predict(rows, tmp_path / "out")
    found = lines(tmp_path / "out/predictions.jsonl")
    good = [0, 2, 3, 5, 6, 7, 8]
    assert [line["input"] for line in found] == [
        {"id": i, "weight": 2.5, "tags": ["x"]} for i in good
    ]
    assert [int(line["prediction"].split()[0]) for line in found] == good
    assert sorted(skip["row"] for skip in lines(tmp_path / "out/skipped.jsonl")) == [2, 5]
    assert "9 rows: 7 answered, 2 skipped" in capsys.readouterr().out


@pytest.mark.parametrize("lost", [0, 1, 400], ids=["whole", "a line's end", "more than a line"])
def test_a_killed_run_goes_on_to_the_same_files(lost, rows, tmp_path):
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    predict(rows, whole)
    with pytest.raises(Killed):
        predict(rows, killed, dies_after=6)
    path = killed / "predictions.jsonl"
    path.write_bytes(path.read_bytes()[: path.stat().st_size - lost])

    assert len(predict(rows, killed, "--resume")) < 7
    for name in ("predictions.jsonl", "skipped.jsonl"):
        assert (killed / name).read_bytes() == (whole / name).read_bytes()
    assert predict(rows, killed, "--resume") == []


def test_finished_answers_are_never_overwritten(rows, tmp_path):
    predict(rows, tmp_path / "out")
    before = (tmp_path / "out/predictions.jsonl").read_bytes()
    assert "--resume" in refusal(predict, rows, tmp_path / "out")
    for flags in (("--prompt", "Other?"), ("--temperature", 1)):
        assert flags[0] in refusal(predict, rows, tmp_path / "out", "--resume", *flags)
    write_lines(rows, lines(rows)[::-1])
    assert "--data rows" in refusal(predict, rows, tmp_path / "out", "--resume")

    (tmp_path / "out" / runs.PREDICTION).unlink()
    assert "an evaluation" in refusal(predict, rows, tmp_path / "out", "--resume")
    assert (tmp_path / "out/predictions.jsonl").read_bytes() == before


@pytest.mark.parametrize("table", ["image\n0.png\n2.png\n", "id;file_name\n7;0.png\n8;2.png\n"])
def test_a_table_needs_no_answers(table, rows, tmp_path):
    (tmp_path / "rows.csv").write_text(table)
    assert len(predict(tmp_path / "rows.csv", tmp_path / "out")) == 2
    assert [line["references"] for line in lines(tmp_path / "out/predictions.jsonl")] == [[], []]


def test_a_folder_is_answered_whole_unless_a_split_is_chosen(rows, tmp_path):
    for name in ("train/b.png", "test/c.PNG", "a.png"):
        (tmp_path / "new" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(tmp_path / "0.png", tmp_path / "new" / name)

    def names(out, *flags):
        return [Path(own.images[0]).stem for own in predict(tmp_path / "new", out, *flags)]

    assert names(tmp_path / "all") == ["a", "c", "b"]
    assert names(tmp_path / "some", "--split", "test") == ["c"]


def test_references_are_kept_from_the_model_and_scored_on_request(rows, tmp_path):
    write_lines(rows, [{"image": "0.png", "captions": ["x", "y", "x"]}, {"image": "2.png"}])
    predict(rows, tmp_path / "out", "--metrics", "relaxed")
    found = lines(tmp_path / "out/predictions.jsonl")
    assert [line["references"] for line in found] == [["x", "y", "x"], []]
    assert json.loads((tmp_path / "out/metrics.json").read_text())["relaxed"] == 0


@pytest.mark.parametrize(("image", "named"), [("4.png", "not found"), ("1.png", "cannot read")])
def test_a_file_with_no_usable_row_is_an_error(image, named, rows, tmp_path):
    other = write_lines(tmp_path / "other.jsonl", [{"image": image}])
    message = refusal(predict, rows, tmp_path / "out", "--data", other)
    assert "no row of" in message and named in message


@pytest.mark.parametrize("mode", ["RGBA", "P", "I;16", "CMYK", "F"])
def test_a_pil_image_reaches_the_model_as_its_file_would(mode, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = tmp_path / ("a.png" if mode in ("RGBA", "P", "I;16") else "a.tiff")
    Image.linear_gradient("L").resize((6, 4)).convert(mode).save(path, exif=exif)
    with path.open("rb") as file, Image.open(file) as image:
        copy = common.open_image(asking.as_file(image, tmp_path))
    assert copy.size == (4, 6) and copy.tobytes() == common.open_image(str(path)).tobytes()


# -------------------------------------------------------------------------------- with every script


def questions(captions):
    listed = [{"id": i, "image": f"{i % 4}.png", "question": f"What is {i}?"} for i in range(5)]
    return write_lines(captions.with_name("questions.jsonl"), listed)


def test_predict_and_load_give_the_answers_of_an_evaluation(decoder, captions, tmp_path):
    data = questions(captions)
    decoder.run("--mode", "predict", "--data", data, "--out", tmp_path / "new")
    predicted = lines(tmp_path / "new/predictions.jsonl")
    write_lines(data, [row | {"answer": "x"} for row in lines(data)])
    evaluated = decoder.evaluate(tmp_path / "eval", data=data)
    for key in ("input", "prompt", "prediction", "truncated"):
        assert [line[key] for line in predicted] == [line[key] for line in evaluated]

    settled = read_json(tmp_path / "new/predict.json")  # load() has no data to take a size from
    how = {name: settled[name] for name in decoder.module.Options.image_flags}
    ask = decoder.module.load(
        decoder.model, device="cpu", max_new_tokens=12, eval_batch_size=2, **how
    )
    pairs = [(tmp_path / row["image"], row["question"]) for row in lines(data)]
    assert ask.batch(pairs) == [line["prediction"] for line in evaluated]
    assert ask([Image.open(pairs[0][0])], pairs[0][1]) == evaluated[0]["prediction"]


def test_load_takes_a_run_and_its_best_weights(decoder, captions, tmp_path):
    flags = ("--val-data", captions, "--best", "loss", "--lr", 1e-2)
    run = decoder.train(tmp_path / "run", *flags, data=captions)
    for folder in (run, run / "best"):
        line = lines(folder / "predictions.jsonl")[0]
        ask = decoder.module.load(folder, device="cpu", max_new_tokens=12)
        assert ask(line["images"][0]) == line["prediction"]


def test_load_takes_an_export_and_an_adapter_that_names_its_model(captions, tmp_path):
    run = QWEN.train(tmp_path / "run", "--val-data", captions, "--lr", 1e-2, data=captions)
    QWEN.run("--mode", "export", "--init", run, "--out", tmp_path / "export")
    line = lines(run / "predictions.jsonl")[0]
    for folder in (tmp_path / "export", shutil.move(run / "weights", tmp_path / "adapter")):
        ask = QWEN.module.load(folder, device="cpu", max_new_tokens=12)
        assert ask(line["images"][0]) == line["prediction"]


def test_mistakes_from_python_are_ordinary_exceptions(script, captions, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="no_such"):
        script.module.load(script.model, no_such=1)
    with pytest.raises(ValueError, match="config.json"):
        script.module.load(tmp_path)

    ask = script.module.load(script.model, device="cpu", max_new_tokens=2)
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    image = Image.new("RGB", (8, 8))
    with pytest.raises(FileNotFoundError):
        ask([image, tmp_path / "absent.png"])
    with pytest.raises(ValueError, match="cannot read image"):
        ask(captions)
    with pytest.raises(TypeError):
        ask(3)
    assert isinstance(ask(image), str)
    assert not any((tmp_path / "temporary").iterdir())


def test_an_answer_that_the_limit_cuts_is_flagged(captions, tmp_path):
    flags = ("--mode", "predict", "--data", questions(captions), "--max-new-tokens", 1)
    QWEN.run(*flags, "--out", tmp_path / "out")
    assert all(line["truncated"] for line in lines(tmp_path / "out/predictions.jsonl"))


def test_two_ranks_with_workers_write_what_one_process_does(captions, tmp_path):
    flags = ("--mode", "predict", "--data", questions(captions), "--eval-batch-size", 2)
    flags += ("--temperature", 1)
    QWEN.run(*flags, "--out", tmp_path / "one")
    launch(QWEN, (*flags, "--out", tmp_path / "two", "--workers", 1), ranks=2)
    assert lines(tmp_path / "two/predictions.jsonl") == lines(tmp_path / "one/predictions.jsonl")
