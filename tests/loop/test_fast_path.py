"""All of the fast path that a CPU can run. A graph is faked by a tape of its operators."""

import math
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from harness import (
    QWEN,
    QWEN_3,
    QWEN_3_5,
    SMOLVLM,
    VISUALGLM,
    lines,
    random_pack,
    relative_error,
    steps,
)
from tape import Tape
from torch._dynamo.utils import counters
from torch.nn.attention import flex_attention

from vltune.model import fusion
from vltune.options import Options
from vltune.run import defaults
from vltune.tree import attention, compiling, flex, graphs, numerics, static_tree

RECIPE = ("--batch-size", 3, "--max-steps", 5, "--train-projector", "--lora-dropout", 0)


@pytest.fixture
def traced():
    """Layers are traced and differentiated as for a GPU, and then run without generated code."""
    torch.compiler.reset()
    counters.clear()
    with torch.compiler.set_stance(force_backend="aot_eager"):
        yield


@pytest.fixture
def replays(monkeypatch):
    """Fakes the recorder, and counts the replays."""
    count = []

    def capture(_recorder, run):
        tape = Tape()
        tape.capture(run)
        return lambda: (count.append(tape), tape.replay())

    monkeypatch.setattr(graphs.GraphPool, "__init__", lambda *_: None)
    monkeypatch.setattr(graphs.GraphPool, "works_on", staticmethod(lambda _device: True))
    monkeypatch.setattr(graphs.GraphPool, "warm_up", lambda _recorder, run: run())
    monkeypatch.setattr(graphs.GraphPool, "capture", capture)
    return count


@pytest.fixture
def uncompiled(monkeypatch):
    """The compiled path's own code runs, fused projections included, but nothing is traced."""
    monkeypatch.setattr(fusion, "is_faster_fused", lambda _x: True)
    with torch.compiler.set_stance("force_eager"):
        yield


# ------------------------------------------------------------------------------------- fixed shapes


def test_there_are_few_lengths_and_little_padding():
    lengths = np.array([static_tree.padded_length(tokens) for tokens in range(1, 16385)])
    assert len(set(lengths)) < 45 and not (lengths % attention.BLOCK).any()
    assert (lengths >= np.arange(1, 16385)).all()
    assert (lengths[1024:] / np.arange(1025, 16385)).max() < 1.13


@pytest.mark.parametrize("seed", range(20))
def test_the_block_lists_cover_what_torch_finds(seed):
    pack = random_pack(seed)
    length = static_tree.padded_length(len(pack.ids))
    ours = flex.block_mask(*static_tree.layout_of(pack, length, is_recurrent=False))
    theirs = flex_attention.create_block_mask(ours.mask_mod, None, None, length, length, "cpu")

    def blocks(mask, kind):
        counts, indices = getattr(mask, f"{kind}_num_blocks"), getattr(mask, f"{kind}_indices")
        return [
            sorted(own[:n].tolist()) for n, own in zip(counts[0, 0], indices[0, 0], strict=True)
        ]

    for kind in ("kv", "full_kv", "q", "full_q"):
        assert blocks(ours, kind) == blocks(theirs, kind)


# ----------------------------------------------------------------------------------------- training


def assert_same_training(script, flags, data, folder, gradients, tolerance=1e-4):
    plain = script.train(folder / "plain", *RECIPE, *flags, data=data)
    fast = script.train(folder / "fast", *RECIPE, *flags, "--compile", data=data)
    assert steps(fast) == pytest.approx(steps(plain), rel=tolerance)
    assert relative_error(gradients[6], gradients[1]) < 10 * tolerance


@pytest.mark.every_script
def test_recorded_passes_give_the_plain_training(
    chat, replays, uncompiled, captions, gradients, tmp_path, capsys
):
    assert_same_training(chat, (), captions, tmp_path, gradients)
    assert "as CUDA graphs" in capsys.readouterr().out
    assert len(replays) >= 2 * 5


@pytest.mark.parametrize(
    "flags",
    [
        ("--tune", "full"),
        ("--grad-checkpointing",),
        ("--train-vision", "--lora-vision"),
        ("--pack-tokens", 1),
        ("--quantize", "4bit"),
    ],
    ids=["full", "checkpointing", "tower", "several packs", "qlora"],
)
def test_each_way_of_tuning_is_recorded(
    flags, replays, uncompiled, captions, gradients, tmp_path, capsys
):
    if "--quantize" in flags:
        pytest.importorskip("bitsandbytes")
    assert_same_training(QWEN_3, flags, captions, tmp_path, gradients)
    assert "the decoder runs as CUDA graphs" in capsys.readouterr().out


def test_a_number_that_a_graph_freezes_would_show(
    replays, uncompiled, captions, gradients, tmp_path, monkeypatch
):
    usual, scales = QWEN_3.module.MLP.forward, [1.0]
    monkeypatch.setattr(QWEN_3.module.MLP, "forward", lambda *own: usual(*own) * scales[-1])
    monkeypatch.setattr(QWEN_3.module.common, "seed", lambda *own: scales.append(1.0 + own[1]))
    with pytest.raises(AssertionError):
        assert_same_training(QWEN_3, (), captions, tmp_path, gradients)
    assert replays


def test_packs_of_many_lengths_share_their_buffers_safely(
    replays, uncompiled, captions, gradients, tmp_path, monkeypatch
):
    monkeypatch.setattr(static_tree, "padded_length", lambda tokens: tokens + -tokens % 2)
    assert_same_training(QWEN_3, ("--pack-tokens", 40), captions, tmp_path, gradients)
    assert len(set(replays)) > 4


@pytest.mark.parametrize(("free_bytes", "captures"), [(math.inf, 3), (-1, 5)], ids=["room", "full"])
def test_a_longer_pack_drops_the_earlier_graphs_only_if_memory_is_short(
    free_bytes, captures, replays, uncompiled, captions, gradients, tmp_path, monkeypatch
):
    # The start-up check pads three packs, and then each step one.
    lengths = iter([256, 256, 256, 256, 384, 256, 512, 384])
    monkeypatch.setattr(static_tree, "padded_length", lambda _tokens: next(lengths))
    monkeypatch.setattr(graphs, "free_bytes", lambda _device: free_bytes)
    assert_same_training(QWEN_3, (), captions, tmp_path, gradients)
    assert len(set(replays)) == 2 * captures  # a forward and a backward graph each


@pytest.mark.parametrize(
    "qwen", [QWEN, pytest.param(QWEN_3_5, marks=pytest.mark.slow)], ids=["qwen2vl", "qwen3_5"]
)
def test_a_layer_compiles_once_for_all_depths_and_lengths(
    qwen, traced, captions, gradients, tmp_path, monkeypatch
):
    lengths = iter(range(384, 10**4, 128))
    monkeypatch.setattr(static_tree, "padded_length", lambda _tokens: next(lengths))
    assert_same_training(qwen, (), captions, tmp_path, gradients, tolerance=1e-3)
    assert counters["stats"]["unique_graphs"] == (2 if qwen is QWEN_3_5 else 1)


def test_flex_attention_traces_inside_the_layer(traced, captions, gradients, tmp_path, monkeypatch):
    monkeypatch.setattr(static_tree, "has_flex_attention", lambda _opts: True)
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    assert_same_training(QWEN_3, (), captions, tmp_path, gradients)
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("fault", ["wrong", "raises"])
def test_a_fast_path_that_fails_its_check_changes_nothing(
    fault, replays, uncompiled, captions, tmp_path, monkeypatch, capsys
):
    def attend(_tree, _layer, q, k, v, scale=None):
        assert fault == "wrong", "no kernel for this card"
        return attention.by_mask(q, k, v, None, scale=scale)  # every token sees all others

    plain = QWEN_3.train(tmp_path / "plain", *RECIPE, data=captions)
    monkeypatch.setattr(static_tree.StaticTree, "attend", attend)
    run = QWEN_3.train(tmp_path / "run", *RECIPE, "--compile", data=captions)
    assert steps(run) == steps(plain)
    said = capsys.readouterr().out
    assert "runs eagerly" in said and ("differ" if fault == "wrong" else "no kernel") in said


@pytest.mark.parametrize("fault", ["stale input", "stale tree", "overwrites", "one small gradient"])
def test_the_check_finds_a_faulty_graph(
    fault, replays, uncompiled, captions, tmp_path, monkeypatch, capsys
):
    fill, backward = graphs.CapturedPass.fill, graphs.CapturedPass.run_backward
    trained, flat_gradients = [], SMOLVLM.module.common.flat_gradients

    def stale_fill(captured, inputs):
        if hasattr(captured, "backward"):  # it has been recorded
            stale = 2 if fault == "stale input" else 1
            inputs = [*inputs[:stale], captured.inputs[stale], *inputs[stale + 1 :]]
        fill(captured, inputs)

    def faulty_backward(captured):
        for weight in trained if fault == "overwrites" else []:
            weight.grad.zero_()
        backward(captured)
        if fault == "one small gradient":
            trained[0].grad.mul_(0.97)

    def spy(parameters):
        trained.extend(parameters)
        return flat_gradients(parameters)

    monkeypatch.setattr(SMOLVLM.module.common, "flat_gradients", spy)
    if "stale" in fault:
        monkeypatch.setattr(graphs.CapturedPass, "fill", stale_fill)
    else:
        monkeypatch.setattr(graphs.CapturedPass, "run_backward", faulty_backward)
    SMOLVLM.train(tmp_path / "run", "--max-steps", 1, "--compile", data=captions)
    assert "capture failed (" in capsys.readouterr().out


def test_one_wrong_token_among_many_fails_the_check():
    wanted = torch.randn(4096, 64, generator=torch.Generator().manual_seed(0))
    found = wanted.clone()
    found[7] = wanted[8]
    opts = Options(dtype="bf16")
    with pytest.raises(numerics.Disagreement):
        numerics.require_close("outputs", found, wanted, opts, numerics.perturbed(wanted, opts))


@pytest.mark.parametrize(
    ("error", "of_a_perturbation", "agrees"),
    [(0.15, 0.1, True), (0.15, 0.01, False), (1, 0.9, False), (np.nan, 0.1, False)],
    ids=["magnified rounding", "more than rounding", "hopeless", "not a number"],
)
def test_the_check_allows_what_rounding_does_to_the_model(error, of_a_perturbation, agrees):
    wanted = torch.ones(8)
    found, if_perturbed = wanted * (1 + error), wanted * (1 - of_a_perturbation)
    with nullcontext() if agrees else pytest.raises(numerics.Disagreement):
        numerics.require_close("gradients", found, wanted, Options(dtype="bf16"), if_perturbed)


def test_a_layer_that_fails_under_checkpointing_leaves_nothing_behind(
    replays, uncompiled, captions, tmp_path, monkeypatch
):
    errors = []

    def attend(*_):
        errors.append(RuntimeError("no kernel for this card"))  # the compiler's live on too
        raise errors[-1]

    flags = (*RECIPE, "--grad-checkpointing")
    plain = QWEN_3.train(tmp_path / "plain", *flags, data=captions)
    monkeypatch.setattr(static_tree.StaticTree, "attend", attend)
    run = QWEN_3.train(tmp_path / "run", *flags, "--compile", data=captions)
    assert errors and steps(run) == steps(plain)


def test_what_cannot_be_recorded_runs_compiled(
    replays, uncompiled, captions, gradients, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(graphs.GraphPool, "capture", lambda *_: 1 / 0)
    assert_same_training(QWEN_3, (), captions, tmp_path, gradients)
    assert "with compiled layers" in capsys.readouterr().out


def test_two_passes_before_one_backward_pass_keep_their_gradients(
    replays, uncompiled, captions, gradients, tmp_path, monkeypatch
):
    usual = QWEN_3.module.token_losses
    monkeypatch.setattr(QWEN_3.module, "token_losses", lambda *own: usual(*own) * usual(*own))
    assert_same_training(QWEN_3, (), captions, tmp_path, gradients)


# --------------------------------------------------------------------------------------- generation


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    "script_",
    [QWEN_3_5, *(pytest.param(own, marks=pytest.mark.slow) for own in (QWEN_3, VISUALGLM))],
    ids=lambda own: own.fixture,
)
def test_captured_decoding_steps_give_the_plain_answers_as_rows_come_and_go(
    script_, replays, uncompiled, captions, tmp_path, capsys
):
    flags = ("--mode", "predict", "--data", captions, "--eval-batch-size", 3, "--temperature", 1)
    plain = lines(script_.run(*flags, "--out", tmp_path / "plain") / "predictions.jsonl")
    fast = lines(script_.run(*flags, "--out", tmp_path / "fast", "--compile") / "predictions.jsonl")
    assert [row["prediction"] for row in fast] == [row["prediction"] for row in plain]
    assert len(replays) > 20 and "eagerly" not in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_a_run_that_trains_and_answers_captures_them_for_two_purposes(
    replays, uncompiled, captions, tmp_path, monkeypatch
):
    purposes = set()
    monkeypatch.setattr(graphs.GraphPool, "__init__", lambda _, __, purpose: purposes.add(purpose))
    flags = ("--max-steps", 1, "--val-data", captions, "--max-new-tokens", 2, "--compile")
    QWEN_3.train(tmp_path / "run", *flags, data=captions)
    assert len(purposes) == 2


@pytest.mark.parametrize(
    ("can_compile", "steps", "flags", "compiles"),
    [
        (True, 150, {}, True),
        (True, 149, {}, False),
        (True, 1000, {"compile": False}, False),
        (True, 1000, {"shard": True}, False),
        (False, 1000, {}, False),
        (False, 1, {"compile": True}, True),
    ],
)
def test_a_long_run_on_a_recent_gpu_compiles_by_default(
    can_compile, steps, flags, compiles, monkeypatch
):
    monkeypatch.setattr(compiling, "can_compile", lambda _opts: can_compile)
    opts = Options(**flags)
    defaults.resolve_speed(opts, steps)
    assert opts.fast == compiles
