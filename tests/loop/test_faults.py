"""Kills, signals, full disks and several ranks, for every script."""

import os
import random
import resource
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest
import safetensors.torch
import torch
from harness import (
    QWEN,
    ROOT,
    assert_identical,
    finish,
    launch,
    lines,
    refusal,
    relative_error,
    start,
    steps,
    weights,
    write_lines,
)

from vltune import ranks
from vltune.run.runlog import RunLog

KILLS = int(os.environ.get("VLTUNE_KILLS", 2))  # random kill points for each script


def wait_for_step(run, step, alive):
    deadline = time.monotonic() + 120
    log = run / "log.jsonl"
    while True:
        was_alive = alive()  # first, as it may write that step and end between two looks
        if log.exists() and log.read_bytes().count(b'"lr"') >= step:
            return
        assert was_alive and time.monotonic() < deadline
        time.sleep(0.002)


def at_step(step, act, _script):
    note = RunLog.step

    def noted(log, number, **values):
        note(log, number, **values)
        if number == step:
            act()

    RunLog.step = noted


def send(number):
    if ranks.rank() == ranks.world_size() - 1:
        os.killpg(0, number)  # as a terminal or a scheduler does: the loading processes get it too


def die_in_the_next_save():
    os.fsync = lambda _: send(signal.SIGKILL)


def fill_the_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


def test_kill_9_then_resume_gives_the_same_bits(script, captions, tmp_path):
    total, rng, run = 6 + 2 * KILLS, random.Random(0), tmp_path / "killed"
    flags = ("--max-steps", total, "--batch-size", 3, "--save-every", 2, "--workers", 1, "--resume")
    flags += ("--val-data", captions, "--eval-every", 4, "--max-new-tokens", 1)
    if not script.contrastive:
        flags += ("--lora-dropout", 0.2)
    launch(script, script.training(tmp_path / "whole", *flags, data=captions))
    command = script.training(run, *flags, data=captions)
    assert finish(start(script, command, prepare=partial(at_step, 3, die_in_the_next_save))) == [-9]
    for kill in range(KILLS):
        (process,) = start(script, command)
        wait_for_step(run, min(total, max(5 + kill, len(steps(run)) + 1)), process.is_alive)
        time.sleep(rng.random() * 0.05)
        if process.is_alive():
            os.killpg(process.pid, signal.SIGKILL)
        finish([process])
    launch(script, command)
    assert_identical(weights(run), weights(tmp_path / "whole"))
    logs = [
        [(line["step"], line.get("loss")) for line in lines(r / "log.jsonl")]
        for r in (run, tmp_path / "whole")
    ]
    assert logs[0] == logs[1] and steps(run, "step") == list(range(1, total + 1))


@pytest.mark.parametrize(
    ("number", "ranks"), [(signal.SIGINT, 1), (signal.SIGTERM, 2)], ids=["Ctrl-C", "SIGTERM x2"]
)
def test_a_signal_saves_and_exits(script, number, ranks, captions, tmp_path):
    whole, run = (
        script.training(tmp_path / n, "--max-steps", 4, "--workers", 1, data=captions) for n in "ab"
    )
    launch(script, whole, ranks)
    assert (
        finish(start(script, run, ranks, partial(at_step, 2, partial(send, number))))
        == [128 + number] * ranks
    )
    assert torch.load(tmp_path / "b/checkpoint/state.pt")["step"] == 2
    launch(script, (*run, "--resume"), ranks)
    assert_identical(weights(tmp_path / "a"), weights(tmp_path / "b"))


def test_a_full_disk_leaves_the_last_checkpoint_whole(script, captions, tmp_path):
    whole, run = (
        script.training(tmp_path / name, "--save-every", 1, data=captions) for name in "ab"
    )
    launch(script, whole)
    assert finish(start(script, run, prepare=partial(at_step, 2, fill_the_disk))) == [1]
    assert torch.load(tmp_path / "b/checkpoint/state.pt")["step"] == 1
    launch(script, (*run, "--resume"))
    assert_identical(weights(tmp_path / "a"), weights(tmp_path / "b"))


def test_a_full_disk_is_named(tmp_path, monkeypatch):
    def write(tensors, metadata):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(safetensors.torch, "save", write)
    assert "free some disk space" in refusal(QWEN.train, tmp_path / "run", "--cache-gb", 0)


def flat(run):
    return torch.cat([tensor.flatten() for _, tensor in sorted(weights(run).items())])


@pytest.mark.parametrize("tune", [pytest.param("lora", marks=pytest.mark.every_script), "full"])
def test_two_ranks_match_one_process(decoder, tune, captions, tmp_path):
    """A row each, so that ranks meet only text, only a damaged image, or no row at all."""
    (tmp_path / "torn.png").write_text("no image")
    odd = [{"question": "What is 1 + 1?", "answer": "2"}, {"image": "torn.png", "caption": "a"}]
    data = write_lines(captions, lines(captions)[:3] + odd)
    flags = (
        "--tune",
        tune,
        "--train-projector",
        "--lora-dropout",
        0,
        "--lr",
        1e-4,
        "--max-steps",
        6,
    )
    flags += ("--val-data", data, "--eval-batch-size", 1)
    if decoder.family != "blip2":  # which pads its rows, and has no packs
        flags += ("--pack-tokens", 1)  # the same packs in both runs, so that they round alike
    one = decoder.train(tmp_path / "one", *flags, "--batch-size", 2, data=data)
    two = tmp_path / "two"
    launch(decoder, decoder.training(two, *flags, "--batch-size", 1, data=data), ranks=2)
    assert [loss or 0 for loss in steps(two)] == pytest.approx(
        [loss or 0 for loss in steps(one)], rel=1e-5
    )
    assert steps(two, "grad_norm") == pytest.approx(steps(one, "grad_norm"), rel=1e-5)
    assert relative_error(flat(two), flat(one)) < 1e-5
    scored = [
        [(row["reference"], row["tokens"]) for row in lines(run / "predictions.jsonl")]
        for run in (one, two)
    ]
    assert scored[0] == scored[1] and len(scored[0]) == 5 - len(lines(one / "skipped.jsonl")) >= 3
    assert sorted(map(str, lines(two / "skipped.jsonl"))) == sorted(
        map(str, lines(one / "skipped.jsonl"))
    )


@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2)])
def test_a_run_resumes_on_another_number_of_ranks(decoder, before, after, captions, tmp_path):
    flags = ("--tune", "full", "--lora-dropout", 0, "--lr", 1e-4, "--max-steps", 4, "--resume")
    whole, run = decoder.train(tmp_path / "whole", *flags, data=captions), tmp_path / "moved"
    first, second = (
        decoder.training(run, *flags, "--batch-size", 4 // n, data=captions)
        for n in (before, after)
    )
    finish(start(decoder, first, before, partial(at_step, 2, partial(send, signal.SIGTERM))))
    assert len(steps(run)) == 2
    launch(decoder, second, after)
    assert steps(run) == pytest.approx(steps(whole), rel=1e-5)


def poison():
    backward = torch.Tensor.backward
    if ranks.rank() == ranks.world_size() - 1:
        torch.Tensor.backward = lambda loss: backward(loss * torch.nan)


def test_a_nan_on_one_rank_skips_the_step_on_all_and_a_run_of_them_stops(
    script, captions, tmp_path
):
    run = tmp_path / "run"
    flags = script.training(
        run, "--batch-size", 2, "--max-steps", 20, "--save-every", 1, data=captions
    )
    assert finish(start(script, flags, 2, partial(at_step, 2, poison))) == [1, 1]
    assert [norm is None for norm in steps(run, "grad_norm")] == [False] * 2 + [True] * 5
    state = torch.load(run / "checkpoint/state.pt")
    assert state["step"] == 7 and {int(own["step"]) for own in state["optimizer"].values()} == {2}
    assert flat(run).isfinite().all()


def test_when_one_rank_dies_the_other_exits(script, captions, tmp_path):
    flags = script.training(
        tmp_path / "run", "--batch-size", 2, "--max-steps", 50, "--workers", 1, data=captions
    )
    assert finish(start(script, flags, 2, partial(at_step, 2, partial(send, signal.SIGKILL)))) == [
        1,
        -9,
    ]


def test_sigterm_to_torchrun_saves_and_ends_every_process(captions, tmp_path):
    run = tmp_path / "run"
    flags = QWEN.argv(*QWEN.training(run, "--max-steps", 10_000, "--workers", 1, data=captions))
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    with subprocess.Popen(
        [*torchrun, ROOT / "train_qwen2vl.py", *flags], stderr=subprocess.DEVNULL
    ) as process:
        try:
            wait_for_step(run, 2, lambda: process.poll() is None)
            children = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.terminate()
    assert torch.load(run / "checkpoint/state.pt")["step"] == steps(run, "step")[-1] < 10_000
    assert not psutil.wait_procs(children, timeout=30)[1]


FAILS_WHILE_LOADING = """
from vltune.data import loader
from vltune.options import Options

batches = loader.load(range(9), [[n] for n in range(9)], list, Options(device="cpu", workers=1))
next(batches), next(batches)
raise SystemExit(3)
"""


def test_a_program_that_fails_does_not_wait_for_its_loading_processes():
    command = [sys.executable, "-c", FAILS_WHILE_LOADING]
    with subprocess.Popen(command, cwd=ROOT) as process:
        try:
            assert process.wait(timeout=120) == 3
        finally:
            process.kill()  # its workers notice, and go too
