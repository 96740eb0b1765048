"""The edits that docs/hacking.md shows work as they are written there."""

import importlib
import json
import re
import sys
from dataclasses import replace

import pytest
from harness import QWEN_3, ROOT, SMOLVLM, assert_identical, lines, refusal, steps, weights

from vltune import ranks
from vltune.scores import scoring

PAGE = (ROOT / "docs/hacking.md").read_text()
SECTIONS = dict(re.findall(r"^### (.*?)\n(.*?)(?=^##)", PAGE, re.MULTILINE | re.DOTALL))


@pytest.fixture(params=[SMOLVLM, QWEN_3], ids=["smolvlm", "qwen3vl"])
def original(request):
    return request.param


@pytest.fixture
def edit(original, tmp_path, monkeypatch):
    """Makes a copy of the script with the diffs of one section, and any more replacements."""

    def edited(title, *replacements):
        replacements = list(replacements)
        for diff in re.findall(r"```diff\n(.*?)```", SECTIONS[title], re.DOTALL):
            marked = diff.splitlines(keepends=True)
            sides = ("".join(line[1:] for line in marked if line[0] != other) for other in "+-")
            replacements.insert(0, tuple(sides))
        source = (ROOT / f"train_{original.family}.py").read_text()
        for old, new in replacements:
            assert source.count(old) == 1
            source = source.replace(old, new)
        (tmp_path / "train_edited.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        importlib.invalidate_caches()
        return replace(original, family="edited")

    monkeypatch.setattr(scoring, "OF_ONE_ANSWER", dict(scoring.OF_ONE_ANSWER))
    yield edited
    sys.modules.pop("train_edited", None)


def val_losses(run):
    return [line["val_loss"] for line in lines(run / "log.jsonl") if "val_loss" in line]


@pytest.mark.parametrize("title", ["Another optimiser", "An 8-bit optimiser", "An augmentation"])
def test_an_edit_changes_the_training_and_resumes_exactly(
    title, edit, original, tmp_path, stopped_after
):
    if "8-bit" in title:
        pytest.importorskip("bitsandbytes")
    edited, flags = edit(title), ("--tune", "full", "--resume")
    whole = edited.train(tmp_path / "whole", *flags)
    assert steps(whole) != steps(original.train(tmp_path / "plain", *flags))

    with stopped_after(2):
        edited.train(tmp_path / "run", *flags)
    assert_identical(weights(edited.train(tmp_path / "run", *flags)), weights(whole))


def test_an_augmentation_is_drawn_afresh_and_only_in_training(edit, original, captions, tmp_path):
    flags = ("--lr", 0, "--batch-size", 8, "--val-data", captions, "--max-new-tokens", 0)
    plain = original.train(tmp_path / "plain", *flags, data=captions)
    run = edit("An augmentation").train(tmp_path / "run", *flags, data=captions)
    assert len({round(loss, 4) for loss in [*steps(run), steps(plain)[0]]}) == 4
    assert val_losses(run) == pytest.approx(val_losses(plain), abs=1e-6)


def test_an_extra_loss_term_leaves_the_validation_loss_alone(edit, original, tmp_path):
    flags = ("--val-data", original.samples, "--max-new-tokens", 0)
    plain = original.train(tmp_path / "plain", *flags)
    run = edit("An extra loss term").train(tmp_path / "run", *flags)
    assert steps(run)[0] > steps(plain)[0] + 0.01
    assert val_losses(run)[0] == val_losses(plain)[0]


def test_a_metric_of_ones_own_is_scored_and_chooses_the_best(edit, original, tmp_path):
    flags = ("--val-data", original.samples, "--best", "same_length", "--max-new-tokens", 2)
    best = edit("A metric").train(tmp_path / "run", *flags) / "best"
    rows = lines(best / "predictions.jsonl")
    share = sum(len(row["prediction"]) == len(row["reference"]) for row in rows) / len(rows)
    assert json.loads((best / "metrics.json").read_text())["same_length"] == share


def test_a_flag_may_be_a_pair_a_path_or_a_negative_number(edit, original, tmp_path):
    edited = edit("A flag")
    flags = ("--betas", 0.1, 0.5, "--notes", tmp_path / "notes.txt", "--shift", "-1e-3")
    run = edited.train(tmp_path / "run", *flags)
    assert steps(run) != steps(original.train(tmp_path / "plain"))
    config = json.loads((run / "config.json").read_text())
    assert config["betas"] == [0.1, 0.5] and config["shift"] == -0.001
    assert config["notes"] == str(tmp_path / "notes.txt")
    edited.run("--resume", "--out", run)
    assert "2 values" in refusal(edited.train, tmp_path / "other", "--betas", 0.1)


@pytest.mark.parametrize("title", ["A system prompt", "DoRA"])
def test_an_edit_survives_an_export_by_the_unedited_script(title, edit, original, tmp_path):
    run = edit(title).train(tmp_path / "run", "--val-data", original.samples)
    assert steps(run) != pytest.approx(steps(original.train(tmp_path / "plain")), abs=1e-5)
    original.run("--mode", "export", "--init", run, "--out", tmp_path / "out", "--dtype", "fp32")
    logged = [row["loss"] for row in lines(run / "predictions.jsonl")]
    shipped = original.losses(tmp_path / "eval", "--model", tmp_path / "out")
    assert shipped == pytest.approx(logged, abs=1e-4)


def test_the_original_warns_of_a_copys_run_and_an_export_names_the_copy(
    edit, original, tmp_path, capsys
):
    ranks.warn_once.cache_clear()
    edited = edit("DoRA")
    run = edited.train(tmp_path / "run", "--max-steps", 1)
    edited.run("--mode", "export", "--init", run, "--out", tmp_path / "out")
    assert "python train_edited.py --mode ask" in (tmp_path / "out/README.md").read_text()
    assert "warning" not in capsys.readouterr().out

    original.losses(tmp_path / "eval", "--init", run)
    assert "that run is of train_edited.py" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("slip", "error"),
    [("open('nowhere.txt')", FileNotFoundError), ("image.rotate('left')", TypeError)],
)
def test_an_error_in_an_edit_keeps_its_traceback(slip, error, edit, tmp_path):
    edited = edit("An augmentation", ("image.rotate(np.random.uniform(-10, 10))", slip))
    with pytest.raises(error) as raised:
        edited.train(tmp_path / "run")
    assert any(entry.name == "tilt" for entry in raised.traceback)


def test_the_map_names_every_module():
    named = set(re.findall(r"`(\w+)`", PAGE.partition("## A map")[2]))
    assert {file.stem for file in ROOT.glob("vltune/**/[!_]*.py")} - named == set()
