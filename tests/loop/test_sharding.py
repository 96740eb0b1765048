"""--shard gives one process's numbers, on any number of ranks and across a resume."""

import os
import random
import signal
import time
from functools import partial

import peft
import pytest
import torch
from harness import (
    QWEN,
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
from test_faults import KILLS, at_step, die_in_the_next_save, flat, poison, send, wait_for_step

from vltune import ranks
from vltune.errors import fail

STEADY = ("--lora-dropout", 0, "--lr", 1e-4, "--max-new-tokens", 3)
FULL = (*STEADY, "--tune", "full", "--train-projector")


@pytest.fixture
def uneven(captions):
    """Rows that leave a rank with only text, only a damaged image, fewer packs, or nothing."""
    (captions.parent / "torn.png").write_text("no image")
    odd = [{"question": "What is 1 + 1?", "answer": "2"}, {"image": "torn.png", "caption": "a"}]
    return write_lines(captions, lines(captions)[:5] + odd)


def assert_same_run(run, expected):
    assert steps(run) == pytest.approx(steps(expected), rel=1e-5)
    assert steps(run, "grad_norm") == pytest.approx(steps(expected, "grad_norm"), rel=1e-4)
    assert relative_error(flat(run), flat(expected)) < 1e-5


def compare(script, flags, ranks, data, folder, prepare=None):
    flags = (*flags, "--pack-tokens", 1, "--val-data", data, "--eval-batch-size", 2)
    one = script.train(folder / "one", *flags, "--batch-size", 2 * ranks, data=data)
    many = folder / "many"
    sharded = script.training(many, *flags, "--batch-size", 2, "--shard", data=data)
    launch(script, sharded, ranks, prepare)
    assert_same_run(many, one)
    for ours, theirs in zip(
        *(lines(run / "predictions.jsonl") for run in (many, one)), strict=True
    ):
        assert ours["prediction"] == theirs["prediction"]
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-5)


def test_lora_on_two_ranks_matches_one_process(chat, uneven, tmp_path):
    compare(chat, STEADY, 2, uneven, tmp_path)


def test_full_tuning_of_everything_on_three_ranks_matches_one_process(chat, uneven, tmp_path):
    compare(chat, (*FULL, "--train-vision", "--grad-checkpointing"), 3, uneven, tmp_path)


shards_bytes = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="this torch shards only floats"
)


@shards_bytes
def test_qlora_matches_one_process(chat, uneven, tmp_path):
    pytest.importorskip("bitsandbytes")
    compare(chat, (*STEADY, "--quantize", "4bit"), 2, uneven, tmp_path)


@shards_bytes
def test_qlora_in_half_precision_is_close_to_one_process(captions, tmp_path):
    pytest.importorskip("bitsandbytes")
    flags = (*STEADY, "--quantize", "4bit", "--dtype", "bf16")
    one = QWEN.train(tmp_path / "one", *flags, data=captions)
    sharded = (*flags, "--shard", "--batch-size", 2)
    launch(QWEN, QWEN.training(tmp_path / "two", *sharded, data=captions), 2)
    assert steps(tmp_path / "two") == pytest.approx(steps(one), rel=1e-2)


def expect_dora_to_be_refused(script):
    peft.LoraConfig = partial(peft.LoraConfig, use_dora=True)
    run = type(script).run

    def refused(self, *flags):
        assert "--quantize none" in refusal(run, self, *flags)

    type(script).run = refused


@shards_bytes
def test_quantized_dora_is_refused_with_its_cause(tmp_path):
    pytest.importorskip("bitsandbytes")
    flags = QWEN.training(tmp_path / "run", "--quantize", "4bit", "--shard")
    launch(QWEN, flags, 2, expect_dora_to_be_refused)


def two_to_a_node(_script):
    os.environ["LOCAL_WORLD_SIZE"] = "2"


def test_two_nodes_each_hold_a_copy_and_match_one_process(uneven, tmp_path):
    compare(QWEN, FULL, 4, uneven, tmp_path, two_to_a_node)
    parts = sorted((tmp_path / "many/checkpoint/step-3").iterdir())
    assert [bool(torch.load(part)["weights"]) for part in parts] == [True, True, False, False]


@pytest.mark.parametrize(
    ("before", "after"),
    [((2, "--shard"), (3, "--shard")), ((3, "--shard"), (1,)), ((2,), (2, "--shard"))],
    ids=["2 to 3", "3 to 1", "unsharded to sharded"],
)
def test_a_run_resumes_on_other_ranks_sharded_or_not(before, after, captions, tmp_path):
    flags = (*FULL, "--max-steps", 4, "--resume")
    whole = QWEN.train(tmp_path / "whole", *flags, "--batch-size", 6, data=captions)
    run = tmp_path / "moved"

    def command(ranks, shard="--no-shard"):
        return QWEN.training(run, *flags, shard, "--batch-size", 6 // ranks, data=captions)

    finish(start(QWEN, command(*before), before[0], partial(at_step, 2, partial(send, 15))))
    assert len(steps(run)) == 2
    launch(QWEN, command(*after), after[0])
    assert_same_run(run, whole)


def test_a_save_that_one_rank_does_not_finish_does_not_count(captions, tmp_path):
    flags = (*FULL, "--shard", "--batch-size", 2, "--max-steps", 4, "--save-every", 1, "--resume")
    whole, run = (QWEN.training(tmp_path / name, *flags, data=captions) for name in "ab")
    launch(QWEN, whole, 2)
    codes = finish(start(QWEN, run, 2, partial(at_step, 2, die_in_the_next_save)))
    assert codes == [1, -signal.SIGKILL]
    assert torch.load(tmp_path / "b/checkpoint/state.pt")["step"] == 1
    launch(QWEN, run, 2)
    assert_identical(weights(tmp_path / "a"), weights(tmp_path / "b"))
    assert sorted(os.listdir(tmp_path / "b/checkpoint")) == ["state.pt", "step-4"]


@pytest.mark.parametrize(("dtype", "tries"), [("fp32", 5), ("fp16", 20)])
def test_a_step_that_is_not_finite_on_one_rank_is_skipped_on_all(dtype, tries, captions, tmp_path):
    flags = (*FULL, "--shard", "--batch-size", 2, "--max-steps", 30, "--dtype", dtype)
    command = QWEN.training(tmp_path / "run", *flags, "--save-every", 4, data=captions)
    assert finish(start(QWEN, command, 2, partial(at_step, 2, poison))) == [1, 1]
    norms = steps(tmp_path / "run", "grad_norm")
    assert norms[-tries:] == [None] * tries and len(norms) <= 2 + tries
    assert flat(tmp_path / "run").isfinite().all()


def fail_on_the_last_rank():
    if ranks.rank() == ranks.world_size() - 1:
        fail("only here")


def test_an_error_on_one_rank_ends_all(captions, tmp_path):
    command = QWEN.training(tmp_path / "run", "--shard", "--max-steps", 50, data=captions)
    assert finish(start(QWEN, command, 2, partial(at_step, 2, fail_on_the_last_rank))) == [1, 1]


def test_kill_9_of_a_rank_then_resume_gives_the_same_bits(captions, tmp_path):
    total, rng = 3 + 2 * KILLS, random.Random(0)
    flags = (*FULL, "--shard", "--batch-size", 2, "--max-steps", total, "--save-every", 1)
    whole, run = (
        QWEN.training(tmp_path / name, *flags, "--resume", data=captions) for name in "ab"
    )
    launch(QWEN, whole, 2)
    for kill in range(KILLS):
        processes = start(QWEN, run, 2)
        done = len(steps(tmp_path / "b")) if kill else 0
        wait_for_step(tmp_path / "b", min(total, done + 1), processes[0].is_alive)
        time.sleep(rng.random() * 0.1)  # a step and its save take about as long
        rng.choice(processes).kill()
        finish(processes)
    launch(QWEN, run, 2)
    assert_identical(weights(tmp_path / "a"), weights(tmp_path / "b"))
