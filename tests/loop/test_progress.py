"""A run says what it is doing, in which type, and for how long."""

import re

import preload
import pytest
import torch
from harness import SMOLVLM, read_json, steps

from vltune import progress
from vltune.model import devices
from vltune.tree import answers


@pytest.fixture
def talkative(monkeypatch):
    """Every phase counts as long."""
    monkeypatch.setattr(progress, "FIRST_LINE", 0)
    monkeypatch.setattr(progress, "BETWEEN_LINES", 0)


@pytest.mark.every_script
def test_one_line_has_the_whole_recipe_and_the_tower_has_its_own_phase(
    script, talkative, captions, tmp_path, capsys
):
    script.train(tmp_path / "run", "--max-steps", 4, data=captions)
    said = capsys.readouterr().out
    (line,) = [own for own in said.splitlines() if own.startswith("training ")]
    assert ("projector" if script.contrastive else "LoRA of rank 4") in line
    assert "on cpu in fp32: learning rate 0.001, 2 epochs, 4 steps of 4 rows, images at " in line
    assert re.search(
        r"encoding image 3 of 4, \d+ s left\nstep 1 of 4: loss.*\nstep 2 of 4, \d+ s left", said
    )


@pytest.mark.parametrize(
    ("mode", "phase"),
    [("eval", "evaluating row"), ("predict", "answering row"), ("check", "checking row")],
)
def test_the_other_modes_say_their_time_left(mode, phase, talkative, captions, tmp_path, capsys):
    SMOLVLM.run("--mode", mode, "--data", captions, "--pack-tokens", 1, "--out", tmp_path / "out")
    assert re.search(rf"{phase} [1-7] of 8, \d+ s left", capsys.readouterr().out)


@pytest.mark.parametrize("mode", ["eval", "predict"])
def test_encoding_counts_as_progress_before_any_answer_is_finished(
    mode, talkative, captions, tmp_path, capsys, monkeypatch
):
    extend = answers.extend

    def announced(*args):
        print("decoding")
        return extend(*args)

    monkeypatch.setattr(answers, "extend", announced)
    SMOLVLM.run("--mode", mode, "--data", captions, "--pack-tokens", 1, "--out", tmp_path / "out")
    before, _ = capsys.readouterr().out.split("decoding", 1)
    assert re.search(r"row [3-6] of 8, \d+ s left", before)


def test_the_time_left_leaves_out_what_was_done_already(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: clock[0])
    bar = progress.Bar("encoding image", 100)
    bar.skip(50)
    clock[0] += 10
    bar.update(10)
    assert str(bar) == "encoding image 60 of 100, 40 s left"


def test_the_time_left_leaves_out_a_pause(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: clock[0])
    bar = progress.Bar("step", 1000, done=100)
    clock[0] += 500
    bar.resume()
    clock[0] += 60
    bar.update(6)
    assert str(bar) == "step 106 of 1,000, 2.5 hours left"


def test_a_short_run_encodes_only_the_images_that_it_reads(captions, tmp_path):
    flags = ("--max-steps", 1, "--batch-size", 2, "--cache-dir", tmp_path / "cache")
    SMOLVLM.train(tmp_path / "run", *flags, data=captions)
    assert len(list((tmp_path / "cache").iterdir())) == 1


def test_the_time_left_leaves_out_compilation_and_the_first_step(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(progress, "compile_seconds", 0.0)
    bar = progress.Bar("step", 302, warms_up=True)
    clock[0] += 6
    bar.update()
    assert str(bar) == "step 1 of 302"

    with progress.compilation():
        clock[0] += 30
    clock[0] += 0.05
    bar.update()
    assert str(bar) == "step 2 of 302, 15 s left"


@pytest.mark.parametrize(
    ("image_seconds", "row_seconds", "forecast"),
    [(400, 40, "2.0 hours"), (0, 10, "27 min"), (5, 0.1, None)],
)
def test_a_long_run_says_so_from_measured_times_before_its_images_are_all_encoded(
    image_seconds, row_seconds, forecast, talkative, captions, tmp_path, monkeypatch, capsys
):
    """80 rows at two passes each, and two images that are left when the forecast comes."""
    clock, model = [0.0], SMOLVLM.module.Model
    encode_images, forward = model.encode_images, model.forward

    def slow_encoder(self, images):
        clock[0] += image_seconds * len(images)
        return encode_images(self, images)

    def slow_forward(self, pack, tree=None):
        clock[0] += row_seconds * len(pack.samples)
        return forward(self, pack, tree)

    monkeypatch.setattr(progress.time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(model, "encode_images", slow_encoder)
    monkeypatch.setattr(model, "forward", slow_forward)
    SMOLVLM.run("--data", captions, "--out", tmp_path / "run", "--epochs", 10, "--batch-size", 4)

    said = capsys.readouterr().out.partition("\nstep ")[0]
    assert re.findall("will take about (.*) on cpu", said) == ([forecast] if forecast else [])
    assert ("or --epochs 1, or --max-steps 10 for about an hour" in said) == (row_seconds == 40)


# ------------------------------------------------------------------------------------ a CPU's type


@pytest.mark.parametrize(
    ("instructions", "has_bf16"),
    [({"avx512_bf16": True}, True), ({"amx_bf16": True}, True), ({"avx512_f": True}, False)],
)
def test_bf16_needs_the_instructions_for_it(instructions, has_bf16, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: instructions)
    has_kernels = torch.backends.mkldnn.is_available()
    has_kernels = has_kernels and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    assert preload.cpu_has_bf16.__wrapped__() == (has_bf16 and has_kernels)


def test_a_cpu_that_has_bf16_takes_it_and_a_stored_run_keeps_its_own_type(
    script, stopped_after, tmp_path, monkeypatch
):
    whole = script.train(tmp_path / "whole")
    with stopped_after(1):
        script.train(tmp_path / "stored")

    monkeypatch.setattr(devices, "cpu_has_bf16", lambda: True)
    assert read_json(script.train(tmp_path / "new") / "config.json")["dtype"] == "bf16"
    assert steps(script.train(tmp_path / "stored", "--resume")) == steps(whole)
