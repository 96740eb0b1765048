"""The validation split does not leak, and does not starve training."""

import numpy as np
import pytest
from harness import SMOLVLM, lines, read_json, refusal, tiles, write_lines
from PIL import Image, ImageDraw

from vltune import files
from vltune.data import splits
from vltune.data.samples import Sample, Turn
from vltune.data.skips import Skips
from vltune.options import Options
from vltune.run import validation


def split_of(data, **options):
    opts = Options(data=[str(data)], out=str(data.parent / "out"), **options)
    return validation.read_to_train(opts, Skips(data.parent / "out"))


def images_of(samples):
    return {path for sample in samples for path in sample.images}


def count_images(folder):
    return len(set(splits.identities(map(str, folder.iterdir())).values()))


def caption(number, row):
    return f"caption {number} {row}"


# --------------------------------------------------------------------------------------- how much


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


def test_every_class_keeps_an_image_in_training(tmp_path):
    data = tiles(tmp_path, 120, lambda number, _: f"class {number // 2}" if number < 40 else "ok")
    split = split_of(data, val_fraction=0.9)
    assert len({sample.turns[-1].content for sample in split.train}) == 21


def test_a_few_images_with_many_questions_each_are_validated(tmp_path):
    data = split_of(tiles(tmp_path, 8, caption, rows_each=15))
    assert len(images_of(data.val.samples)) == 1 and len(data.train) == 105


# ----------------------------------------------------------------------------------------- copies


def photo(number):
    rng = np.random.default_rng(number)
    coarse = Image.fromarray(rng.integers(256, size=(6, 8, 3), dtype="uint8"))
    return coarse.resize((160, 120), Image.Resampling.BICUBIC)


@pytest.mark.parametrize("many_files", [4096, 0], ids=["threads", "processes"])
def test_resized_and_recompressed_copies_stay_on_one_side_and_count_once(
    many_files, tmp_path, monkeypatch
):
    monkeypatch.setattr(files, "MANY_FILES", many_files)
    rows = []
    for number in range(40):
        image = photo(number)
        image.save(tmp_path / f"{number}.png")
        image.save(tmp_path / f"{number}.jpg", quality=40)
        image.resize((100, 75)).save(tmp_path / f"{number}.webp")
        rows += [{"image": f"{number}.{kind}", "answer": kind} for kind in ("png", "jpg", "webp")]

    data = split_of(write_lines(tmp_path / "rows.jsonl", rows))
    trained, held = (
        {path.rpartition(".")[0] for path in images_of(side)}
        for side in (data.train, data.val.samples)
    )
    assert len(held) == 8 and not held & trained
    assert len({sample.group for sample in data.val.samples}) == 8


def test_scans_of_one_form_that_differ_in_a_digit_are_different_images(tmp_path):
    for number in range(10):
        form = Image.new("RGB", (600, 800), "white")
        draw = ImageDraw.Draw(form)
        for line in range(20):
            draw.text((40, 30 + 35 * line), f"Field {line}: ..........", "black", font_size=18)
        draw.text((400, 700), f"Total 1{number}", "black", font_size=18)
        form.save(tmp_path / f"{number}.jpg", quality=85)
    assert count_images(tmp_path) == 10


def test_large_scans_that_differ_in_their_middle_are_two_images(tmp_path, monkeypatch):
    monkeypatch.setattr(splits, "LARGE", 1000)
    for number in range(2):
        scan = np.zeros((400, 400), "uint16")
        scan[200, 100 + number] = 3000
        Image.fromarray(scan).save(tmp_path / f"{number}.tif")
    assert count_images(tmp_path) == 2


def test_other_spans_and_other_calls_are_other_rows():
    turns = Turn("user", "?"), Turn("assistant", "")
    train = [Sample((), turns, spans=((0, 1),)), Sample((), turns, calls=("", "[1]"))]
    val = [Sample((), turns, spans=((1, 2),)), Sample((), turns, calls=("", "[2]"))]
    assert splits.unseen_rows([*val, *train], train, {}) == val


# ------------------------------------------------------------------------------------- --split-by


def patient(number):
    return {"Patient": f"P{number // 4}" if number % 2 else f" p{number // 4}"}


def test_split_by_keeps_a_value_on_one_side_and_counts_it_once(tmp_path):
    data = split_of(tiles(tmp_path, 120, caption, more=patient), split_by="patient")
    trained, held = (
        {splits.column_value(sample, "patient") for sample in side}
        for side in (data.train, data.val.samples)
    )
    assert len(held) == 6 and not held & trained
    assert len({sample.group for sample in data.val.samples}) == 6


def test_split_by_names_the_columns_if_it_is_not_among_them(tmp_path):
    data = tiles(tmp_path, 8, caption, more=patient)
    assert "['Patient']" in refusal(
        SMOLVLM.run, *SMOLVLM.training(tmp_path / "run", "--split-by", "shop", data=data)
    )


# ---------------------------------------------------------------------------------- a second run


@pytest.mark.parametrize("start", ["--init", "--model"])
def test_a_second_run_keeps_the_first_ones_split(start, tmp_path):
    everything = tiles(tmp_path, 200, caption)
    half = write_lines(tmp_path / "half.jsonl", lines(everything)[:100])
    quick = "--max-steps", 1, "--max-new-tokens", 0
    first = weights = SMOLVLM.train(tmp_path / "first", *quick, data=half)
    if start == "--model":
        weights = SMOLVLM.run("--mode", "export", "--init", first, "--out", tmp_path / "merged")
    second = SMOLVLM.train(
        tmp_path / "second", start, weights, *quick, "--val-fraction", 0.3, data=everything
    )

    held_first, held_second = (
        {line["row"] for line in lines(run / "predictions.jsonl")} for run in (first, second)
    )
    assert held_first < held_second
    assert {row for row in held_second if row <= 100} == held_first
    assert not read_json(second / "metrics.json").get("notes")


def test_split_by_is_inherited_whatever_trains_and_may_be_missing_from_later_data(tmp_path):
    grouped = tiles(tmp_path, 8, caption, more=patient)
    quick = "--max-steps", 1, "--max-new-tokens", 0
    first = SMOLVLM.train(tmp_path / "first", *quick, "--split-by", "patient", data=grouped)

    rows = [{"image": row["image"], "answer": row["answer"]} for row in lines(grouped)]
    plain = write_lines(tmp_path / "plain.jsonl", rows)
    flags = "--init", first, "--train-projector", "--resume", *quick
    second = SMOLVLM.train(tmp_path / "second", *flags, data=plain)
    assert read_json(second / "config.json")["split_by"] == "patient"
    SMOLVLM.run("--resume", "--out", second)
