"""The report, the small random models, and the package."""

import json
import os
import subprocess
import sys
import tomllib
import zipfile
from html.parser import HTMLParser

import pytest
import torch
from harness import QWEN, QWEN_3, ROOT, SCRIPTS, lines, refusal, steps, write_lines

from tools import demo, gpu_check, random_model, report, shapes
from vltune.run import summary

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.sources = [], [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text.strip())


def test_the_report_is_self_contained_worst_first_and_keeps_text_as_text(captions, tmp_path):
    markup = '<script>alert("x")</script> & <b>'
    data = write_lines(
        captions, [*lines(captions), {"image": "0.png", "question": markup, "answer": markup}]
    )
    plain = QWEN.train(tmp_path / "<b>plain", "--val-data", data, data=data)
    turns = QWEN.train(tmp_path / "turns", "--continual", "--val-data", data, data=data)
    (tmp_path / "3.png").unlink()
    report.main([str(plain), str(turns), "--out", str(tmp_path / "page.html")])
    page = Page(tmp_path / "page.html")
    assert markup in page.texts and not {"script", "b", "link"} & set(page.tags)
    assert len(page.sources) == 14 and all(
        source.startswith("data:image/jpeg") for source in page.sources
    )
    assert page.tags.count("svg") == 5 and "Forgetting matrix: rougeL" in page.texts
    assert summary.cell(summary.read_metrics(plain / "before"), "loss") in page.texts
    cards = page.texts[page.texts.index("Answers, worst loss first") :]
    losses = [cards[i + 1] for i, text in enumerate(cards) if text == "loss"][:9]
    assert list(map(float, losses)) == sorted(
        (round(row["loss"], 3) for row in lines(plain / "predictions.jsonl")), reverse=True
    )
    assert "--out folder" in refusal(report.main, [str(tmp_path / "nothing")])


def test_f1_is_by_class_and_only_for_a_small_set_of_labels():
    pairs = [("Yes", "yes."), ("yes", "no"), ("yes", "maybe"), ("no", "no")]
    assert report.f1_scores([{"reference": r, "prediction": p} for r, p in pairs]) == {
        "no": 2 / 3,
        "yes": 0.5,
    }
    assert report.f1_scores([{"reference": str(i), "prediction": "1"} for i in range(99)]) == {}


@pytest.mark.parametrize("family", random_model.FAMILIES)
def test_each_demo_model_loads_and_learns(family, tmp_path):
    script = SCRIPTS.get(family, SCRIPTS["blip2-1"])
    data = shapes.write_task(tmp_path / "data.jsonl", 4, shapes.QUESTIONS["captions"])
    flags = ("--model", random_model.write(family, tmp_path / "model", [data]), "--max-steps", 15)
    if not script.contrastive:
        flags += ("--tune", "full")
    losses = steps(script.train(tmp_path / "run", *flags, data=data))
    assert losses[-1] < losses[0] - 1


def test_without_a_gpu_the_check_says_so_in_a_line(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    gpu_check.main([])
    (line,) = capsys.readouterr().out.splitlines()
    assert "no CUDA GPU" in line


def test_the_gpu_checks_table_has_both_paths(captions, tmp_path):
    with torch.compiler.set_stance("force_eager"):
        *_, plain, fast = gpu_check.compare_paths(QWEN_3.model, captions, tmp_path)
    plain, fast = plain.split(" | "), fast.split(" | ")
    assert "--no-compile" in plain[0] and float(fast[2]) > 0
    assert float(fast[3]) == pytest.approx(float(plain[3]), abs=0.01)
    assert "with compiled layers" in fast[5] and not gpu_check.stayed_fast(fast[5])


def test_the_gpu_check_notices_a_later_fall_back():
    start = "the decoder runs as CUDA graphs, checked against the eager pass in 9 s"
    assert gpu_check.stayed_fast(start)
    for later in ("the decoder runs eagerly", "generation runs eagerly"):
        assert not gpu_check.stayed_fast(f"{start}; {later}, as it failed")


def test_wandb_gets_the_logged_losses_offline(tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CACHE_DIR": tmp_path,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    run = QWEN.train(tmp_path / "run", "--report-to", "wandb")
    wandb.teardown()
    stored = next(run.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    assert all(json.dumps(loss)[:7].encode() in stored for loss in steps(run))


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install wandb" in refusal(QWEN.train, tmp_path, "--report-to", "wandb")


def test_the_package_and_the_checkout_have_the_same_requirements():
    listed = [
        line.partition("#")[0].strip()
        for line in (ROOT / "requirements.txt").read_text().splitlines()
    ]
    assert PROJECT["dependencies"] == [line for line in listed if line]


def test_the_wheel_holds_only_vltune_and_its_commands_run_elsewhere(tmp_path):
    builders = pytest.importorskip("hatchling.builders.wheel")
    with zipfile.ZipFile(
        next(builders.WheelBuilder(str(ROOT)).build(directory=str(tmp_path)))
    ) as wheel:
        assert {name.partition("/")[0] for name in wheel.namelist()} == {
            "vltune",
            f"vltune-{PROJECT['version']}.dist-info",
        }
        wheel.extractall(tmp_path / "site")
    (tmp_path / "common.py").write_text("MINE = 1")  # a user's own, which must stay theirs
    program = "import common, importlib.metadata, sys\nbefore = list(sys.path)\n"
    program += "for point in importlib.metadata.distribution('vltune').entry_points: point.load()\n"
    program += "from vltune.train_qwen2vl import main, __file__ as file\n"
    program += (
        "assert '/site/' in file and common.MINE and sys.path[: len(before)] == before\nmain()"
    )
    command = [sys.executable, "-c", program, *QWEN.argv(*QWEN.training("run"))]
    subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}, check=True
    )
    assert len(steps(tmp_path / "run")) == 3


def test_a_demo_that_cannot_download_names_the_one_that_needs_no_network(tmp_path, monkeypatch):
    monkeypatch.setattr(demo.train_smolvlm.Options, "model", "no-such/model")
    assert "make demo FAMILY=qwen2vl" in refusal(demo.main, ["--out", str(tmp_path / "demo")])
