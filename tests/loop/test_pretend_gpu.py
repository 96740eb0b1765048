"""Every script on a pretend GPU: no tensor on the wrong device, and one wait in a step."""

import pretend_gpu
import pytest
import torch
from harness import steps

from vltune import transfers
from vltune.model import feature_cache
from vltune.run.runlog import RunLog


@pytest.fixture
def pretend(monkeypatch):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # a mode holds in one thread only
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
    monkeypatch.setattr(transfers, "COPIES_SAFELY", ("cpu",))
    checks = torch.utils.checkpoint._allowed_determinism_checks_to_fns
    monkeypatch.setitem(checks, "default", lambda tensor: {"shape": tensor.shape})  # not the device
    with pretend_gpu.Moves(), pretend_gpu.Rules():
        yield ("--device", "cpu:0")
        feature_cache.flush()


def test_a_misplaced_tensor_and_a_wait_are_noticed(pretend):
    there = torch.ones(2, device="cpu:0")
    with pytest.raises(AssertionError, match="mixes devices"):
        there + torch.ones(2)
    pretend_gpu.waits.clear()
    there.sum().item()
    assert pretend_gpu.waits.total() == 1


@pytest.mark.parametrize(
    "flags",
    [pytest.param((), marks=pytest.mark.every_script), ("--train-vision",)],
    ids=["cache", "tower"],
)
def test_a_step_waits_only_to_read_its_loss(
    script, flags, pretend, captions, tmp_path, monkeypatch
):
    """The first epoch misses the cache, and the second hits it. Evaluation may wait."""
    in_steps = []
    start, note, step = RunLog.start, RunLog.note, RunLog.step

    def from_here(method):
        return lambda *args, **how: (method(*args, **how), pretend_gpu.waits.clear())

    def up_to_here(*args):
        in_steps.append(dict(pretend_gpu.waits))
        note(*args)

    monkeypatch.setattr(RunLog, "start", from_here(start))
    monkeypatch.setattr(RunLog, "step", from_here(step))
    monkeypatch.setattr(RunLog, "note", up_to_here)
    flags = (*pretend, *flags, "--batch-size", 8, "--max-steps", 2, "--max-new-tokens", 2)
    run = script.train(tmp_path / "run", *flags, data=captions)
    assert len(steps(run)) == 2
    in_steps[0].pop("put: download", None)  # on CUDA, the cache's own thread waits for that
    assert in_steps == [{"train: tolist": 1}] * 2


def test_evaluation_and_generation_keep_to_the_device(script, pretend, tmp_path):
    rows = script.evaluate(tmp_path / "there", *pretend, "--max-new-tokens", 2)
    assert all(row["loss"] > 0 for row in rows) and rows
