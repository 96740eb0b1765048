"""The edits that docs/hacking.md shows work as they are written there."""

import importlib
import json
import re
import shutil
import subprocess
import sys
import venv
from dataclasses import replace

import pytest
import torch
from harness import QWEN_3, ROOT, SMOLVLM, assert_identical, lines, refusal, steps, weights

from vltune import ranks
from vltune.data import images
from vltune.model import cache_key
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
        for diff in re.findall(r"```diff\n(.*?)```", SECTIONS[title] if title else "", re.DOTALL):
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


@pytest.mark.parametrize("title", ["Another optimizer", "An 8-bit optimizer", "An augmentation"])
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


# ------------------------------------------------------------------------------------------- slips


def slot_line(original):
    return "[SLOT] * self.tile_tokens" if original is SMOLVLM else "[SLOT] * rows * columns"


@pytest.mark.parametrize("mode", ["train", "check"])
@pytest.mark.parametrize("slip", ["[SLOT] + {}", "({})[1:]"], ids=["one more", "one fewer"])
def test_a_wrong_number_of_slots_is_an_error_that_names_the_row(
    slip, mode, edit, original, tmp_path
):
    edited = edit(None, (slot_line(original), slip.format(slot_line(original))))
    with pytest.raises(RuntimeError, match=r"samples.jsonl, row \d+ has \d+ image slots"):
        edited.train(tmp_path / "run", "--mode", mode)


def test_features_that_do_not_fill_the_slots_are_an_error(original, tmp_path, monkeypatch):
    model = original.module.Model
    usual = model.image_features
    monkeypatch.setattr(model, "image_features", lambda *given: usual(*given).repeat(2, 1))
    with pytest.raises(RuntimeError, match=r"row \d+ has \d+ image slots"):
        original.train(tmp_path / "run")


@pytest.mark.parametrize("workers", [0, 1])
def test_no_exception_passes_for_the_end_of_the_data(workers, edit, tmp_path):
    slip = ("image.rotate(np.random.uniform(-10, 10))", "next(iter([]))")
    with pytest.raises(RuntimeError, match="an iterator ran out"):
        edit("An augmentation", slip).train(tmp_path / "run", "--workers", workers)


def test_copies_of_an_image_may_be_augmented_to_different_sizes(edit, captions, tmp_path):
    for number in range(1, 4):
        shutil.copy(tmp_path / "0.png", tmp_path / f"{number}.png")
    resized = "image.resize(tuple(np.random.randint(20, 200, 2)))"
    edited = edit("An augmentation", ("image.rotate(np.random.uniform(-10, 10))", resized))
    run = edited.train(tmp_path / "run", "--batch-size", 8, "--max-steps", 4, data=captions)
    assert len(steps(run)) == 4 and weights(run)


# --------------------------------------------------------------------------------- the loop's lines

BASELINE = "    run.evaluate()  # the baseline\n"
IN_THE_LOOP = """\
        if run.is_due(opts.eval_every):
            run.evaluate()
        if run.is_due(run.val_loss_every):  # a short run gets a validation curve too
            run.evaluate(loss_only=True)
"""


def test_without_the_evaluate_lines_a_run_has_no_evaluation(edit, original, tmp_path):
    edited = edit(None, (BASELINE, ""), (IN_THE_LOOP, ""))
    run = edited.train(tmp_path / "run", "--val-data", original.samples)
    assert val_losses(run) == [] and not (run / "metrics.json").exists()
    assert_identical(weights(run), weights(original.train(tmp_path / "plain")))


def test_another_schedule_is_kept_across_a_stop(edit, original, tmp_path, stopped_after):
    edited = edit("Another evaluation schedule")
    flags = ("--val-data", original.samples, "--max-steps", 5, "--max-new-tokens", 0, "--resume")
    with stopped_after(2):
        edited.train(tmp_path / "run", *flags)
    log = lines(edited.train(tmp_path / "run", *flags) / "log.jsonl")
    assert [line["step"] for line in log if "val_loss" in line] == [0, 1, 2, 4, 5]


# ------------------------------------------------------------------------------------- a new module


def test_a_new_head_trains_resumes_reloads_and_goes_with_the_export(
    edit, original, tmp_path, stopped_after
):
    edited = edit("A new head with an auxiliary loss")
    edited.train(tmp_path / "check", "--mode", "check")
    whole = edited.train(tmp_path / "whole")
    trained = weights(whole)["length_head.weight"]
    assert not (whole / "weights/adapter_config.json").exists()  # peft would drop the head

    start = weights(edited.train(tmp_path / "start", "--lr", 0))["length_head.weight"]
    assert not start.any() and trained.any()  # it starts as __init__ left it

    with stopped_after(2):
        edited.train(tmp_path / "run", "--resume")
    assert_identical(weights(edited.train(tmp_path / "run", "--resume")), weights(whole))

    export = edited.run("--mode", "export", "--init", whole, "--out", tmp_path / "export")
    again = edited.run("--mode", "export", "--model", export, "--out", tmp_path / "again")
    for folder in (whole, export, again):
        model = edited.module.load(folder, device="cpu").model
        assert torch.equal(model.length_head.weight, trained)
    assert original.losses(tmp_path / "eval", "--model", export)


@pytest.mark.every_script
def test_any_script_takes_a_new_module(script, tmp_path, monkeypatch, capsys):
    usual = script.module.Model.__init__

    def with_a_head(model, opts):
        usual(model, opts)
        model.extra = torch.nn.Linear(3, 1)

    monkeypatch.setattr(script.module.Model, "__init__", with_a_head)
    run = script.train(tmp_path / "run")
    assert "extra.bias" in capsys.readouterr().out  # no loss uses it, which is only a warning

    export = script.run("--mode", "export", "--init", run, "--out", tmp_path / "export")
    model = script.module.load(export, device="cpu", seed=1).model
    assert torch.equal(model.extra.weight, weights(run)["extra.weight"])


# -------------------------------------------------------------------------------- the feature cache


def cache_after(script, tmp_path, name, *flags):
    script.train(tmp_path / name, "--cache-dir", tmp_path / "cache", "--max-steps", 2, *flags)
    return set((tmp_path / "cache").iterdir())


@pytest.mark.parametrize(
    "title",
    ["An extra loss term", "A flag", "A system prompt", "A new head with an auxiliary loss"],
)
def test_the_cache_survives_an_edit_that_cannot_change_the_features(
    title, edit, original, tmp_path
):
    entries = cache_after(original, tmp_path, "before")
    comment = ("class Tower(nn.Module):", "# A remark.\nclass Tower(nn.Module):")
    assert cache_after(edit(title, comment), tmp_path, "after", "--lr", 0.1) == entries


@pytest.mark.parametrize("original", [SMOLVLM], ids=["smolvlm"])
@pytest.mark.parametrize(
    "change",
    [
        ("Image.Resampling.LANCZOS", "Image.Resampling.NEAREST"),
        ("return edge, max(1,", "return edge, 2 + max(1,"),
        ('gelu="tanh"', 'gelu="none"'),
        ("self.heads = config.num_attention_heads", "self.heads = 1"),
        ("norm2 = nn.LayerNorm(width, config.layer_norm_eps)", "norm2 = nn.LayerNorm(width, 0.1)"),
        ("modality_projection.proj(features)", "modality_projection.proj(2 * features)"),
        ("    AUGMENTATIONS = AUG", "    BLENDS_ALPHA = False\n    AUGMENTATIONS = AUG"),
        ("    return model.ready()", "    model.model.vision_model.post_layernorm.bias += 1\n{}"),
        (
            "    return model.ready()",
            "    model.model.vision_model.register_forward_hook(lambda _m, _x, y: -y)\n{}",
        ),
    ],
    ids=lambda change: change[1].strip()[:30],
)
def test_an_edit_that_can_change_the_features_gets_new_ones(change, edit, original, tmp_path):
    old, new = change
    entries = cache_after(original, tmp_path, "before")
    assert len(cache_after(edit(None, (old, new.format(old))), tmp_path, "after")) == 2 * len(
        entries
    )


@pytest.mark.parametrize("original", [SMOLVLM], ids=["smolvlm"])
def test_a_constant_in_a_helper_module_counts_too(edit, tmp_path, monkeypatch):
    (tmp_path / "my_helper.py").write_text("GAINS = [1.0]\nscale = lambda x: GAINS[0] * x")
    imported = ("import math\n", "import math\nimport my_helper\n")
    edited = edit(None, imported, (".proj(features)", ".proj(my_helper.scale(features))"))
    entries = cache_after(edited, tmp_path, "before")
    sys.modules.pop("my_helper").GAINS[0] = 2.0
    monkeypatch.setitem(sys.modules, "my_helper", edited.module.my_helper)
    assert len(cache_after(edited, tmp_path, "after")) == 2 * len(entries)


@pytest.mark.parametrize("original", [SMOLVLM], ids=["smolvlm"])
def test_a_helper_may_import_a_package_that_is_missing(edit, tmp_path):
    helper = "def scale(x):\n    if x is None:\n        import absent.part\n    return x\n"
    (tmp_path / "lazy_helper.py").write_text(helper)
    imported = ("import math\n", "import math\nimport lazy_helper\n")
    edited = edit(None, imported, (".proj(features)", ".proj(lazy_helper.scale(features))"))
    assert cache_after(edited, tmp_path, "run")


def test_training_works_on_the_packages_of_another_environment(tmp_path):
    """`make install` reuses the machine's torch in this way."""
    venv.create(tmp_path / "venv", symlinks=True)
    (packages,) = (tmp_path / "venv/lib").glob("*/site-packages")
    inherited = [path for path in sys.path if path.endswith("-packages")]
    (packages / "machine.pth").write_text("\n".join(inherited))

    def cache_with(python, name):
        flags = ["--model", SMOLVLM.model, "--data", SMOLVLM.samples, "--max-steps", "1"]
        flags += ["--out", tmp_path / name, "--cache-dir", tmp_path / "cache"]
        subprocess.run([python, SMOLVLM.module.__file__, *flags], check=True)
        return set((tmp_path / "cache").iterdir())

    entries = cache_with(sys.executable, "own")
    assert entries and cache_with(tmp_path / "venv/bin/python", "inherited") == entries


@pytest.mark.every_script
def test_predict_and_load_read_the_cache_of_a_run(script, captions, tmp_path, monkeypatch):
    run = script.train(tmp_path / "run", data=captions)
    monkeypatch.setattr(images, "open_image", lambda *_: pytest.fail("an image was decoded"))
    flags = ("--init", run, "--data", captions, "--cache-dir", run / "cache")
    answers = lines(script.run("--mode", "predict", *flags) / "predictions.jsonl")

    ask = script.module.load(run, device="cpu", cache_dir=run / "cache")
    assert ask(tmp_path / "0.png") == answers[0]["prediction"]


@pytest.mark.every_script
def test_the_cache_does_not_depend_on_the_language_model(decoder):
    model, prompter = decoder.loaded()
    before = cache_key.encoder_digest(model, prompter)
    for name, weight in model.named_parameters():
        if model.part_of(name) == "language":
            weight.data += 1
    assert cache_key.encoder_digest(model, prompter) == before


def test_the_map_names_every_module():
    named = set(re.findall(r"`(\w+)`", PAGE.partition("## A map")[2]))
    assert {file.stem for file in ROOT.glob("vltune/**/[!_]*.py")} - named == set()
