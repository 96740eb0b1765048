"""What users stored with a released version resumes, evaluates and exports.

The folders here were written by the commits that released their formats, and are never edited.
"""

import json
import shutil
from dataclasses import replace

import PIL
import pytest
from harness import INTERNVL, QWEN, QWEN_3, ROOT, launch, lines, read_json, refusal, steps

from recipes import dpo, grpo
from tools import report

HERE = ROOT / "tests/stored_runs"
LOSSES = {n: read_json(HERE / f"format_{n}/losses.json") for n in (1, 2, 3, 4)}
RUNS = [(n, name) for n in LOSSES for name in LOSSES[n] if (HERE / f"format_{n}" / name).exists()]
ROWS = HERE / "data/rows.jsonl"


def stored(version, name, folder):
    """A run that was stopped after step 2 of 4, and its script."""
    run = shutil.copytree(HERE / f"format_{version}" / name, folder / name)
    for file in run.rglob("*.json*"):
        file.write_text(file.read_text().replace("{ROOT}", json.dumps(str(ROOT))[1:-1]))
    family = read_json(run / "config.json")["family"]
    return run, replace(QWEN, family=family, fixture=family + "/opt" * (name == "blip2-2"))


def plain_run(script, *flags):
    """With no flag but these, as a user would resume."""
    return script.module.main([*flags, "--device", "cpu"])


class Resuming:
    def __init__(self, script):
        self.script = script

    def run(self, *flags):
        plain_run(self.script, *flags)


def resume(script, run):
    if recipe := {"dpo": dpo, "grpo": grpo}.get(run.name):
        recipe.main([script.family, "--resume", "--out", run, "--device", "cpu"])
    elif run.name in ("sharded", "two-ranks"):
        launch(Resuming(script), ["--resume", "--out", run], ranks=2)
    else:
        plain_run(script, "--resume", "--out", run)


@pytest.mark.parametrize(("version", "name"), RUNS)
def test_a_stored_run_evaluates_exports_and_resumes_with_its_own_recipe(version, name, tmp_path):
    if version == 1 and int(PIL.__version__.split(".")[0]) < 13:
        pytest.skip("its numbers are from Pillow 13, and earlier ones resize a little otherwise")
    run, script = stored(version, name, tmp_path)
    expected = {key: pytest.approx(own, abs=1e-4) for key, own in LOSSES[version][name].items()}
    task = ("--task", "other") if name == "moelora" else ()

    def losses(*source):
        data = script.samples if version == 1 else ROWS
        flags = (
            "--mode",
            "eval",
            "--data",
            data,
            "--max-new-tokens",
            0,
            "--out",
            tmp_path / "eval",
        )
        return [
            row["loss"] for row in lines(plain_run(script, *flags, *source) / "predictions.jsonl")
        ]

    saved = run / "task-0" if name == "continual" else run
    assert losses("--init", saved, *task) == expected["stored"]
    export = ("--mode", "export", "--init", saved, "--out", tmp_path / "merged", "--dtype", "fp32")
    assert losses("--model", plain_run(script, *export, *task)) == expected["stored"]
    report.main([str(saved), "--out", str(tmp_path / "page.html")])

    resume(script, run)
    assert steps(run) == expected["steps"]
    assert losses("--init", run, *task) == expected["finished"]
    if version > 1:
        assert steps(run, "lr") == pytest.approx(LOSSES[version][name]["rates"])
        validated = [line["val_loss"] for line in lines(run / "log.jsonl") if "val_loss" in line]
        assert validated == expected["validation"]


@pytest.mark.parametrize("version", [2, 3])
def test_a_script_that_orders_its_modules_otherwise_resumes_with_the_right_moments(
    version, tmp_path, monkeypatch
):
    """k_proj and v_proj have one shape, so their moments would load in each other's place."""
    run, _ = stored(version, "qwen3vl", tmp_path)
    usual = QWEN_3.module.Attention.__init__

    def with_keys_last(attention, config):
        usual(attention, config)
        attention._modules["k_proj"] = attention._modules.pop("k_proj")

    monkeypatch.setattr(QWEN_3.module.Attention, "__init__", with_keys_last)
    resume(QWEN_3, run)
    assert steps(run) == pytest.approx(LOSSES[version]["qwen3vl"]["steps"], abs=1e-4)


def test_rows_that_a_mended_fault_reads_otherwise_are_named_as_the_cause(tmp_path):
    run, script = stored(2, "qwen3vl", tmp_path)
    data = shutil.copytree(HERE / "data", tmp_path / "data") / "rows.jsonl"
    data.write_text(
        data.read_text().replace('"question"', '"hint": "Look.", "question"')
    )  # unread then
    message = refusal(plain_run, script, "--resume", "--out", run, "--data", data)
    assert "mended" in message and f"--init {run}" in message


@pytest.mark.parametrize("version", LOSSES)
def test_a_stored_export_opens_trains_on_and_exports(version, tmp_path):
    export = HERE / f"format_{version}/joined-export"
    wanted = pytest.approx(read_json(export.with_suffix(".json")), abs=1e-4)
    assert INTERNVL.losses(tmp_path / "a", "--model", export, data=ROWS) == wanted

    run = INTERNVL.train(tmp_path / "run", "--model", export, "--lr", 0, data=ROWS)
    INTERNVL.run("--mode", "export", "--init", run, "--out", tmp_path / "again")
    assert INTERNVL.losses(tmp_path / "b", "--model", tmp_path / "again", data=ROWS) == wanted


def test_a_run_of_a_later_format_is_refused(tmp_path):
    run, script = stored(2, "qwen3vl", tmp_path)
    config = read_json(run / "config.json") | {"format_version": 99}
    (run / "config.json").write_text(json.dumps(config))
    assert "newer vltune" in refusal(resume, script, run)
