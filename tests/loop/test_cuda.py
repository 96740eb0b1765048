"""Every script on a GPU, against the authors' numbers and against itself on the CPU."""

import json

import pytest
import torch
from harness import (
    BLIP_2,
    QWEN,
    QWEN_3,
    QWEN_3_5,
    XCOMPOSER,
    assert_equals_the_mask,
    lines,
    random_pack,
    relative_error,
    steps,
    write_lines,
)

from recipes import dpo, grpo
from tools import random_model
from vltune.options import Options
from vltune.tree import static_tree

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
pytestmark = [needs_cuda, pytest.mark.every_script]
is_recent = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
needs_ampere = pytest.mark.skipif(not is_recent, reason="the fast path needs Ampere or newer")

CUDA = ("--device", "cuda", "--workers", 0)
LEARNING = (*CUDA, "--batch-size", 8, "--max-steps", 20, "--max-new-tokens", 3)


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 5e-3), ("bf16", 0.1), ("fp16", 0.05)])
def test_losses_agree_with_the_cpu(script, dtype, tolerance, tmp_path):
    expected = script.losses(tmp_path / "cpu")
    found = script.losses(tmp_path / "gpu", *CUDA, "--dtype", dtype)
    assert found == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bf16", 0.1), ("fp16", 0.05)])
def test_losses_agree_with_the_authors(decoder, dtype, tolerance, tmp_path):
    samples = json.loads((decoder.folder / "expected.json").read_text())["samples"]
    as_theirs = ("--caption-length", 32) if decoder is BLIP_2 else ()
    found = decoder.losses(tmp_path, *CUDA, *as_theirs, "--dtype", dtype)
    assert found == pytest.approx([sample["loss"] for sample in samples], abs=tolerance)


@needs_ampere
@pytest.mark.parametrize(("size", "small_tiles"), [(64, False), (256, False), (256, True)])
def test_flex_attention_equals_the_mask_on_random_trees(size, small_tiles):
    for pack in map(random_pack, range(10)):
        length = static_tree.padded_length(len(pack.ids))
        layout = [part.cuda() for part in static_tree.layout_of(pack, length, is_recurrent=False)]
        tree = static_tree.StaticTree(layout, Options(device="cuda"), draws_at_random=False)
        tree.is_cramped |= small_tiles
        assert_equals_the_mask(tree, pack, size, torch.float16, 5e-3, "cuda", length)


def test_the_tree_and_the_cache_give_the_plain_gradients(decoder, captions, gradients, tmp_path):
    flags = (*CUDA, "--dtype", "fp16", "--lora-dropout", 0, "--batch-size", 8, "--lr", 0)
    plain = ("--cache-gb", 0)
    if decoder is not BLIP_2:  # it pads its rows, and refuses the flags of packing
        plain += ("--no-share-prefix", "--pack-tokens", 1, "--attention", "dense")
    decoder.train(tmp_path / "plain", *flags, *plain, "--max-steps", 8, data=captions)
    decoder.train(tmp_path / "fast", *flags, "--max-steps", 8, data=captions)
    assert relative_error(gradients[15], gradients[7]) < 0.02  # by then fp16 has found its scale


@pytest.mark.parametrize(
    "flags",
    [
        ("--dtype", "bf16", "--workers", 2),
        ("--dtype", "fp16"),
        ("--train-vision", "--grad-checkpointing"),
    ],
    ids=["bf16", "fp16", "tower"],
)
def test_training_lowers_the_loss(script, flags, captions, tmp_path):
    flags = (*LEARNING, "--train-projector", "--val-data", captions, *flags)
    losses = steps(script.train(tmp_path / "run", *flags, data=captions))
    assert losses[-1] < losses[0] - 0.1


def test_a_stopped_run_resumes(script, captions, tmp_path, stopped_after):
    # In bf16 the tiny Qwen3.5 magnifies one rounding so much that no two runs stay together.
    dtype = "fp32" if script is QWEN_3_5 else "auto"
    flags = (*CUDA, "--dtype", dtype, "--max-steps", 6, "--resume")
    whole = script.train(tmp_path / "whole", *flags, data=captions)
    with stopped_after(3):
        script.train(tmp_path / "run", *flags, data=captions)
    assert len(steps(tmp_path / "run")) == 3

    # A GPU adds up some gradients in no fixed order, so the last bits may differ.
    resumed = script.train(tmp_path / "run", *flags, data=captions)
    assert steps(resumed) == pytest.approx(steps(whole), abs=0.02)


def test_a_run_records_the_pack_that_was_chosen_for_the_card(tmp_path, capsys):
    run = QWEN.train(tmp_path / "run", *CUDA)
    chosen = json.loads((run / "config.json").read_text())["pack_tokens"]
    assert f"chose --pack-tokens {chosen} " in capsys.readouterr().out
    assert lines(run / "log.jsonl")[-1]["peak_memory_gb"] > 0


@pytest.mark.parametrize("bits", ["4bit", "8bit"])
def test_qlora_lowers_the_loss(decoder, bits, captions, tmp_path):
    pytest.importorskip("bitsandbytes")
    flags = (*LEARNING, "--quantize", bits, "--val-data", captions)
    losses = steps(decoder.train(tmp_path / "run", *flags, data=captions))
    assert losses[-1] < losses[0] - 0.1


# ------------------------------------------------------------------------------------ the fast path


def small_model(script, data, folder):
    """The fixtures' heads are narrower than flex attention takes."""
    family = "qwen3_5" if script is QWEN_3_5 else script.family
    return "--model", random_model.write(family, folder / "model", [data], width=128, layers=4)


def assert_recorded_as_plain(script, flags, data, folder, capsys):
    flags = (*CUDA, *small_model(script, data, folder), "--max-steps", 12, *flags)
    flags += ("--lora-dropout", 0, "--train-projector", "--lr", 2e-4)
    plain = script.train(folder / "plain", *flags, "--no-compile", data=data)
    fast = script.train(folder / "fast", *flags, "--compile", data=data)
    said = [line for line in capsys.readouterr().out.splitlines() if "eager" in line]
    assert len(said) == 2 and "as CUDA graphs" in said[1], said
    assert steps(fast) == pytest.approx(steps(plain), abs=0.05)


@needs_ampere
def test_graphs_give_the_plain_training(chat, captions, tmp_path, capsys):
    assert_recorded_as_plain(chat, (), captions, tmp_path, capsys)


@needs_ampere
@pytest.mark.parametrize(
    "flags",
    [("--tune", "full"), ("--grad-checkpointing",), ("--dtype", "fp16"), ("--quantize", "4bit")],
    ids=["full", "checkpointing", "fp16", "qlora"],
)
def test_each_way_of_tuning_is_recorded(flags, captions, tmp_path, capsys):
    if "--quantize" in flags:
        pytest.importorskip("bitsandbytes")
    assert_recorded_as_plain(QWEN_3, flags, captions, tmp_path, capsys)


@needs_ampere
@pytest.mark.parametrize("recipe", [dpo, grpo], ids=["dpo", "grpo"])
def test_the_recipes_are_recorded(recipe, captions, tmp_path, capsys):
    flags = ["qwen3vl", *CUDA, *small_model(QWEN_3, captions, tmp_path), "--log-every", 1]
    rows = [{"image": row["image"], "question": "?", "answer": "a red"} for row in lines(captions)]
    if recipe is dpo:
        rows = [row | {"chosen": row.pop("answer"), "rejected": "a box"} for row in rows]
    else:
        (tmp_path / "mine.py").write_text("score = lambda answer, row: len(answer)")
        flags += ["--reward", f"{tmp_path}/mine.py:score", "--max-new-tokens", 6, "--samples", 4]
    flags += ["--data", write_lines(tmp_path / "rows.jsonl", rows), "--max-steps", 12, "--lr", 1e-3]

    run = recipe.main([*flags, "--compile", "--out", tmp_path / "run"])
    said = [line for line in capsys.readouterr().out.splitlines() if "eager" in line]
    assert len(said) == 1 and "as CUDA graphs" in said[0], said
    gains = steps(run, "margin" if recipe is dpo else "reward")
    assert max(gains[-3:]) > gains[0]


@needs_ampere
@pytest.mark.parametrize("model", [QWEN_3, QWEN_3_5, XCOMPOSER], ids=lambda own: own.fixture)
def test_captured_decoding_steps_give_the_plain_answers(model, captions, tmp_path, capsys):
    flags = (*CUDA, *small_model(model, captions, tmp_path), "--mode", "predict", "--dtype", "fp16")
    flags += ("--data", captions, "--eval-batch-size", 4, "--max-new-tokens", 5)
    plain, fast = (
        lines(model.run(*flags, flag, "--out", tmp_path / flag[2:]) / "predictions.jsonl")
        for flag in ("--no-compile", "--compile")
    )
    said = [line for line in capsys.readouterr().out.splitlines() if "eager" in line]
    assert said == []
    same = [a["prediction"] == b["prediction"] for a, b in zip(plain, fast, strict=True)]
    assert sum(same) >= 6  # rounding may tip a close call
