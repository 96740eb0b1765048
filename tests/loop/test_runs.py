"""Finished work is safe, a resume is the same run, and the best weights are kept."""

import errno
import os
import shutil
import signal
import sys
from functools import partial

import pytest
import torch
from harness import (
    BLIP_1,
    QWEN,
    assert_identical,
    finish,
    launch,
    lines,
    read_json,
    refusal,
    start,
    steps,
    weights,
    write_lines,
)
from PIL import Image
from test_faults import at_step, send, wait_for_step

from vltune.model import cache_key
from vltune.run import checkpoints
from vltune.scores import scoring

# ---------------------------------------------------------------------------- finished work is safe


def test_the_cache_leaves_room_for_the_checkpoint(script, captions, tmp_path, monkeypatch):
    roomy = script.train(tmp_path / "roomy", data=captions)
    saves = sum(file.stat().st_size for file in roomy.glob("[wc][eh]*/*"))
    usage = shutil.disk_usage(tmp_path)._replace(total=0, free=saves)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    tight = script.train(tmp_path / "tight", data=captions)
    assert list(roomy.glob("cache/*")) and not list(tight.glob("cache/*"))
    assert_identical(weights(tight), weights(roomy))


def test_the_cache_gives_way_under_a_quota_that_cannot_be_seen(captions, tmp_path, monkeypatch):
    run, write_state = tmp_path / "run", checkpoints.write_state

    def write_within_quota(*args):
        if list(run.glob("cache/*")):
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        write_state(*args)

    monkeypatch.setattr(checkpoints, "write_state", write_within_quota)
    QWEN.train(run, data=captions)
    assert torch.load(run / "checkpoint/state.pt")["step"] == 3


def test_the_entries_of_an_older_library_make_room(captions, tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    QWEN.train(tmp_path / "old", "--cache-dir", cache, data=captions)
    old = set(cache.iterdir())
    space = 1.1 * sum(file.stat().st_size for file in old) / 1e9
    monkeypatch.setattr(cache_key, "versions", lambda: {"torch": "later"})
    QWEN.train(tmp_path / "new", "--cache-dir", cache, "--cache-gb", space, data=captions)
    assert len(set(cache.iterdir()) - old) == 4


def test_one_epoch_over_distinct_images_writes_no_cache(script, captions, tmp_path):
    data = write_lines(captions, lines(captions)[::2])
    assert not (script.train(tmp_path / "run", "--max-steps", 1, data=data) / "cache").exists()


def test_the_weights_are_written_before_a_checkpoint_that_fails(script, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints.Saver, "own_part", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        script.train(tmp_path / "run")
    assert weights(tmp_path / "run")


def test_a_signal_in_an_evaluation_leaves_at_once_and_saved(script, tmp_path, monkeypatch):
    def interrupted(*args):
        if steps(tmp_path / "run"):
            signal.raise_signal(signal.SIGTERM)
            pytest.fail("the evaluation went on")
        return results(*args)

    results = scoring.results
    monkeypatch.setattr(scoring, "results", interrupted)
    flags = ("--val-data", script.samples, "--eval-every", 2, "--max-new-tokens", 0)
    with pytest.raises(SystemExit) as stopped:
        script.train(tmp_path / "run", *flags)
    assert stopped.value.code == 128 + signal.SIGTERM
    assert torch.load(tmp_path / "run/checkpoint/state.pt")["step"] == 2
    assert read_json(tmp_path / "run/metrics.json")["step"] == 0


def test_a_live_folder_is_refused_and_a_killed_run_leaves_no_lock(captions, tmp_path):
    run, flags = tmp_path / "run", ("--max-steps", 3, "--resume")
    freeze = partial(at_step, 1, partial(send, signal.SIGSTOP))
    (first,) = start(QWEN, QWEN.training(run, *flags, data=captions), prepare=freeze)
    try:
        wait_for_step(run, 1, first.is_alive)
        assert "another run is writing" in refusal(QWEN.train, run, *flags, data=captions)
    finally:
        first.kill()
        finish([first])
    assert len(steps(QWEN.train(run, *flags, data=captions))) == 3


def close_the_output():
    sys.stdout.close()


def test_a_closed_output_does_not_end_a_run(captions, tmp_path):
    command = QWEN.training(tmp_path / "run", "--val-data", captions, data=captions)
    launch(QWEN, command, prepare=partial(at_step, 1, close_the_output))
    assert weights(tmp_path / "run")


def test_without_a_terminal_progress_is_plain_lines(tmp_path, capsys):
    QWEN.train(tmp_path / "run", "--val-data", QWEN.samples)
    printed = capsys.readouterr()
    assert "step 3 of 3" in printed.out and "\r" not in printed.out + printed.err


def test_the_skipped_list_is_appended_to(captions, tmp_path, monkeypatch):
    (tmp_path / "torn.png").write_text("no image")
    rows = [*lines(captions), {"image": "0.png"}, {"image": "torn.png", "caption": "a"}]
    written, replace = [], os.replace
    monkeypatch.setattr(os, "replace", lambda old, new: (written.append(new), replace(old, new)))
    run = QWEN.train(tmp_path / "run", "--max-steps", 6, data=write_lines(captions, rows))
    assert len(lines(run / "skipped.jsonl")) == 2
    assert written.count(run / "skipped.jsonl") == 1


# ------------------------------------------------------------------------- a resume is the same run


def test_a_run_that_died_before_its_first_save_starts_afresh_as_it_was(tmp_path):
    whole = QWEN.train(tmp_path / "whole")
    run = shutil.copytree(whole, tmp_path / "run", ignore=shutil.ignore_patterns("[wc][eh]*"))
    QWEN.module.main(["--resume", "--out", str(run), "--device", "cpu"])
    assert_identical(weights(run), weights(whole))


def test_an_image_that_was_replaced_is_named(script, stopped_after, captions, tmp_path):
    with stopped_after(2):
        script.train(tmp_path / "run", data=captions)
    Image.open(tmp_path / "1.png").rotate(180).save(tmp_path / "1.png")
    assert "images" in refusal(script.train, tmp_path / "run", "--resume", data=captions)


def test_a_moved_run_resumes_where_it_now_is(stopped_after, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with stopped_after(2):
        QWEN.train(tmp_path / "first")
    shutil.move(tmp_path / "first", tmp_path / "runs/qwen2vl")
    with (tmp_path / "runs/qwen2vl/log.jsonl").open("a") as log:
        log.write("\n")
    QWEN.module.main(["--resume", "--device", "cpu"])
    assert len(steps(tmp_path / "runs/qwen2vl")) == 3 and not (tmp_path / "first").exists()


def test_a_damaged_checkpoint_points_to_the_weights(stopped_after, tmp_path):
    with stopped_after(2):
        QWEN.train(tmp_path / "run")
    state = tmp_path / "run/checkpoint/state.pt"
    content = state.read_bytes()
    tensor = next(iter(weights(tmp_path / "run").values())).numpy().tobytes()
    state.write_bytes(content.replace(tensor, bytes(len(tensor))))
    assert "--init" in refusal(QWEN.train, tmp_path / "run", "--resume")


# -------------------------------------------------------------------------- a score is what it says


def test_eval_and_check_leave_a_finished_runs_files_alone(captions, tmp_path):
    run = QWEN.train(tmp_path / "run", "--val-data", captions, data=captions)
    before = {file: file.read_bytes() for file in run.glob("*.json*")}
    assert "does not use --resume" in refusal(QWEN.evaluate, run, "--resume", data=captions)
    write_lines(captions, [*lines(captions), {"image": "gone.png", "caption": "a"}])
    QWEN.run("--mode", "check", "--data", captions, "--out", run)
    assert {file: file.read_bytes() for file in before} == before


def test_an_evaluation_says_which_step_its_weights_are_from(script, tmp_path):
    script.losses(tmp_path / "eval", "--init", script.train(tmp_path / "run"))
    assert read_json(tmp_path / "eval/metrics.json")["step"] == 3


def test_a_run_that_diverged_does_not_offer_its_weights(script, tmp_path, capsys):
    assert "--lr" in refusal(script.train, tmp_path / "run", "--lr", 1e18, "--max-steps", 2)
    assert "use the weights" not in capsys.readouterr().out


def test_a_tiny_temperature_is_greedy(decoder, tmp_path):
    cold, greedy = (
        decoder.evaluate(tmp_path, "--temperature", temperature, "--max-new-tokens", 3)
        for temperature in (1e-50, 0)
    )
    assert cold == greedy


# ---------------------------------------------------------------------------- --best and --patience


def test_the_best_weights_and_the_patience_survive_a_resume(
    script, stopped_after, captions, tmp_path, monkeypatch
):
    run = tmp_path / "run"
    by_step = [0.1, 0.2, 0.9, 0.3, 0.4, 0.5, 1.0, 1.0, 1.0]
    monkeypatch.setitem(scoring.OF_ONE_ANSWER, "planned", lambda *_: by_step[len(steps(run))])
    flags = ("--val-data", captions, "--val-rows", 4, "--eval-every", 1, "--max-new-tokens", 1)
    flags += ("--best", "planned", "--patience", 3, "--max-steps", 8, "--resume")
    with stopped_after(4):
        script.train(run, *flags, data=captions)
    script.train(run, *flags, data=captions)

    assert len(steps(run)) == 5
    best = read_json(run / "best/metrics.json")
    assert (best["step"], best["planned"]) == (2, pytest.approx(0.9))
    kept = lines(run / "best/predictions.jsonl")
    again = script.evaluate(tmp_path / "eval", "--init", run / "best", data=captions)
    losses = {row["reference"]: row["loss"] for row in again}
    assert len(kept) == 4
    assert all(row["loss"] == pytest.approx(losses[row["reference"]], abs=1e-5) for row in kept)


def test_blip2_can_choose_by_recall(captions, tmp_path):
    flags = ("--val-data", captions, "--eval-every", 1, "--best", "t2i_r1", "--max-new-tokens", 0)
    run = BLIP_1.train(tmp_path / "run", *flags, data=captions)
    recalls = [line["val_t2i_r1"] for line in lines(run / "log.jsonl") if "val_loss" in line]
    assert read_json(run / "best/metrics.json")["step"] == recalls.index(max(recalls))
