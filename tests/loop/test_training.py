"""What every script's loop must do, in one process."""

import json
import math
import os
import shutil
import subprocess
import sys
import warnings

import pytest
import torch
from harness import (
    QWEN,
    QWEN_3_5,
    ROOT,
    SMOLVLM,
    assert_identical,
    learnt,
    lines,
    refusal,
    relative_error,
    steps,
    weights,
    write_lines,
)
from PIL import Image, ImageOps
from safetensors.torch import save_file

from vltune.data import images
from vltune.model import pretrained, tuning
from vltune.options import DTYPES
from vltune.tree import packing

STEADY = ("--lora-dropout", 0, "--batch-size", 8)
PLAIN = ("--cache-gb", 0, "--no-share-prefix", "--pack-tokens", 1)


@pytest.fixture
def little_rounding(request, monkeypatch):
    """Runs the tiny Qwen3.5 in fp64. It magnifies the rounding of fp32 to 1e-5 of a gradient."""
    if QWEN_3_5 not in request.node.callspec.params.values():
        return
    module = QWEN_3_5.module
    load_model, standardise = module.load_model, images.standardise

    def load_doubled(opts):
        return load_model(opts).double()

    def doubled(function):
        def call(*args):
            with monkeypatch.context() as patches:
                patches.setattr(torch, "float32", torch.float64)
                return function(*args)

        return call

    warnings.filterwarnings("ignore", "In CPU autocast")  # it has no fp64, and stays off
    monkeypatch.setitem(DTYPES, "fp32", torch.float64)
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)
    monkeypatch.setattr(module, "load_model", load_doubled)
    monkeypatch.setattr(images, "standardise", lambda *a, **k: standardise(*a, **k).double())
    monkeypatch.setattr(module, "token_losses", doubled(module.token_losses))
    monkeypatch.setattr(torch.Tensor, "backward", doubled(torch.Tensor.backward))


@pytest.mark.usefixtures("little_rounding")
@pytest.mark.parametrize(
    "fast",
    [("--cache-gb", 1), ("--grad-checkpointing",)],
    ids=["cache", "checkpointing"],
)
def test_speed_measures_give_the_plain_gradients(decoder, fast, captions, gradients, tmp_path):
    assert_plain_gradients(decoder, fast, captions, gradients, tmp_path)


@pytest.mark.usefixtures("little_rounding")
@pytest.mark.parametrize(
    "prefix",
    [pytest.param("--share-prefix", marks=pytest.mark.every_script), "--no-share-prefix"],
)
def test_packed_rows_give_the_plain_gradients(
    chat, prefix, captions, gradients, tmp_path, monkeypatch
):
    packs, merge_rows = [], packing.merge_rows
    monkeypatch.setattr(
        packing, "merge_rows", lambda *own: packs.append(merge_rows(*own)) or packs[-1]
    )
    assert_plain_gradients(chat, (prefix, "--pack-tokens", 4096), captions, gradients, tmp_path)

    # The last pack has a whole step, and those before the last two each had a row of one.
    assert len(packs[-1].samples) == 8
    apart = sum(len(pack.ids) for pack in packs[-10:-2])
    assert (len(packs[-1].ids) < apart) == (prefix == "--share-prefix")


def plain(script):
    """BLIP-2 has no tree to turn off."""
    return ("--cache-gb", 0) if script.family == "blip2" else PLAIN


def assert_plain_gradients(script, fast, data, gradients, folder):
    start = script.train(folder / "start", *STEADY, "--train-projector", data=data)  # so B is not 0
    for name, flags in (("plain", plain(script)), ("fast", (*plain(script), *fast))):
        still = ("--init", start, *STEADY, "--lr", 0, "--max-steps", 2)
        script.train(folder / name, *still, *flags, data=data)
    assert relative_error(gradients[-1], gradients[-3]) < 1e-5  # second steps, which hit the cache


@pytest.mark.usefixtures("little_rounding")
def test_chunked_loss_gives_the_plain_gradients(
    decoder, captions, gradients, tmp_path, monkeypatch
):
    decoder.train(tmp_path / "plain", *STEADY, *plain(decoder), "--max-steps", 1, data=captions)
    monkeypatch.setattr(packing, "LOSS_CHUNK", 3)
    decoder.train(tmp_path / "chunked", *STEADY, "--max-steps", 1, data=captions)
    assert relative_error(gradients[1], gradients[0]) < 1e-5


@pytest.mark.usefixtures("little_rounding")
def test_accumulation_does_not_change_the_gradients(decoder, captions, gradients, tmp_path):
    for size in (8, 2):
        split = ("--batch-size", size, "--grad-accum", 8 // size)
        decoder.train(tmp_path / str(size), *STEADY, "--max-steps", 1, *split, data=captions)
    assert relative_error(gradients[1], gradients[0]) < 1e-5


def test_the_step_loss_is_the_mean_over_all_supervised_tokens(decoder, captions, tmp_path):
    run = decoder.train(
        tmp_path / "run", *STEADY, "--max-steps", 1, "--val-data", captions, data=captions
    )
    before, first = lines(run / "log.jsonl")[:2]
    assert first["loss"] == pytest.approx(before["val_loss"], abs=1e-5)


def test_packed_rows_do_not_see_each_other(decoder, captions, tmp_path):
    rows = lines(captions)
    packed = () if decoder.family == "blip2" else ("--pack-tokens", 4096)
    before = decoder.evaluate(tmp_path / "a", *packed, data=captions)
    rows[2] = {"image": "1.png", "question": "And now?", "answer": "something else entirely"}
    after = decoder.evaluate(tmp_path / "b", *packed, data=write_lines(captions, rows))
    assert before.pop(2)["loss"] != after.pop(2)["loss"]
    assert [row["loss"] for row in after] == pytest.approx(
        [row["loss"] for row in before], abs=1e-5
    )
    assert [row["prediction"] for row in after] == [row["prediction"] for row in before]


def test_a_frozen_tower_sees_each_image_once(script, captions, tmp_path, monkeypatch):
    opened, upright = [], ImageOps.exif_transpose
    monkeypatch.setattr(ImageOps, "exif_transpose", lambda own: opened.append(0) or upright(own))
    script.train(tmp_path / "one", "--batch-size", 8, "--max-steps", 1, data=captions)
    first_epoch = len(opened)
    cached = script.train(tmp_path / "three", "--batch-size", 8, data=captions)
    assert len(opened) == 2 * first_epoch and len(list((cached / "cache").iterdir())) == 4
    plain = script.train(tmp_path / "plain", "--batch-size", 8, "--cache-gb", 0, data=captions)
    assert_identical(weights(cached), weights(plain))


def test_the_cache_never_serves_a_stale_or_damaged_entry(script, captions, tmp_path):
    shared = ("--cache-dir", tmp_path / "cache")
    script.train(tmp_path / "first", *shared, data=captions)
    entries = sorted((tmp_path / "cache").iterdir())
    entries[0].write_bytes(entries[0].read_bytes()[:-8] + b"\1" * 8)
    entries[1].write_bytes(entries[1].read_bytes()[:100])
    stat = (tmp_path / "0.png").stat()
    Image.open(tmp_path / "0.png").rotate(180).save(tmp_path / "0.png")
    os.utime(tmp_path / "0.png", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    tower = script.train(tmp_path / "tower", "--train-vision", data=captions)
    for i, flags in enumerate([(), ("--dtype", "bf16"), ("--init", tower, "--no-train-vision")]):
        warm = script.train(tmp_path / f"warm{i}", *flags, *shared, data=captions)
        cold = script.train(tmp_path / f"cold{i}", *flags, "--cache-gb", 0, data=captions)
        assert_identical(weights(warm), weights(cold))


def test_the_cache_keeps_within_its_space(script, captions, tmp_path):
    sizes = [
        file.stat().st_size
        for file in (script.train(tmp_path / "all", data=captions) / "cache").iterdir()
    ]
    run = script.train(tmp_path / "half", "--cache-gb", sum(sizes) * 0.6 / 1e9, data=captions)
    assert 0 < sum(file.stat().st_size for file in (run / "cache").iterdir()) <= sum(sizes) * 0.6
    assert_identical(weights(run), weights(tmp_path / "all"))


@pytest.mark.parametrize("dtype", [pytest.param("bf16", marks=pytest.mark.every_script), "fp16"])
def test_low_precision_trains_with_fp32_weights_and_unscaled_gradients(
    script, dtype, captions, tmp_path
):
    flags = ("--batch-size", 8, "--train-projector", "--warmup", 0)
    exact = script.train(tmp_path / "fp32", *flags, "--max-steps", 1, data=captions)
    run = script.train(tmp_path / dtype, *flags, "--dtype", dtype, "--max-steps", 12, data=captions)
    assert steps(run)[-1] < steps(run)[0] - 0.1
    assert {tensor.dtype for tensor in weights(run).values()} == {torch.float32}
    norm = next(norm for norm in steps(run, "grad_norm") if norm is not None)
    assert norm == pytest.approx(
        steps(exact, "grad_norm")[0], rel=0.5 if script.contrastive else 0.1
    )


@pytest.mark.parametrize(
    ("flags", "parts"),
    [
        ((), {"adapter"}),
        pytest.param(
            ("--train-projector", "--train-vision", "--grad-checkpointing"),
            {"adapter", "projector", "vision"},
            marks=pytest.mark.every_script,
        ),
        (("--tune", "frozen", "--train-projector", "--grad-checkpointing"), {"projector"}),
        (("--tune", "frozen", "--train-vision", "--grad-checkpointing"), {"vision"}),
        pytest.param(("--tune", "full"), {"language"}, marks=pytest.mark.every_script),
    ],
    ids=["lora", "lora+tower", "projector", "vision", "full"],
)
def test_exactly_the_intended_tensors_change_and_come_back(decoder, flags, parts, tmp_path, capsys):
    run = decoder.train(
        tmp_path / "run", "--no-train-projector", *flags, "--val-data", decoder.samples
    )
    counts = next(
        line for line in capsys.readouterr().out.splitlines() if line.startswith("trainable")
    )
    assert {
        part.split()[0] for part in counts.partition(": ")[2].split("; ") if " 0 of" not in part
    } == parts
    base = tuning.named_weights(decoder.parts.load_model(decoder.prompter().opts))
    trained, part_of = learnt(run), decoder.part_of
    assert {part_of(name) for name in trained} == parts
    assert {name for name in base if part_of(name) in parts} == trained.keys() & base.keys()
    assert not any(
        torch.equal(t, base.get(name, torch.zeros_like(t)))
        for name, t in trained.items()
        if t.ndim > 1
    )
    logged = [row["loss"] for row in lines(run / "predictions.jsonl")]
    assert decoder.losses(tmp_path / "again", "--init", run) == pytest.approx(logged, abs=1e-5)


def test_parts_train_at_their_own_rates(decoder, tmp_path):
    run = decoder.train(
        tmp_path / "run", "--train-projector", "--train-vision", "--projector-lr", 0
    )
    base = tuning.named_weights(decoder.parts.load_model(decoder.prompter().opts))
    moved = {
        name for name, t in learnt(run).items() if name in base and not torch.equal(t, base[name])
    }
    assert {decoder.part_of(name) for name in moved} == {"vision"}


def test_a_run_started_from_another_keeps_what_that_one_learnt(decoder, tmp_path):
    first = decoder.train(tmp_path / "first", "--tune", "full", "--train-projector")
    flags = (
        "--init",
        first,
        "--tune",
        "lora",
        "--no-train-projector",
        "--val-data",
        decoder.samples,
    )
    second = decoder.train(tmp_path / "second", *flags)
    before = learnt(first)
    shutil.rmtree(first)
    assert_identical(before, {n: t for n, t in learnt(second).items() if ".lora_" not in n})
    logged = [row["loss"] for row in lines(second / "predictions.jsonl")]
    assert decoder.losses(tmp_path / "eval", "--init", second) == pytest.approx(logged, abs=1e-5)


@pytest.mark.every_script
def test_an_export_has_the_release_layout_and_the_same_loss(decoder, tmp_path):
    run = decoder.train(tmp_path / "run", "--train-projector", "--train-vision")
    decoder.run("--mode", "export", "--init", run, "--out", tmp_path / "stored")
    assert set(os.listdir(tmp_path / "stored")) >= {*os.listdir(decoder.model), "README.md"}
    for file in pretrained.weight_files(decoder.model):
        layouts = [
            pretrained.read_tensors(path) for path in (file, tmp_path / "stored" / file.name)
        ]
        released, exported = (
            {n: (t.shape, t.dtype) for n, t in layout.items()} for layout in layouts
        )
        assert exported == released
    decoder.run("--mode", "export", "--init", run, "--out", tmp_path / "fp32", "--dtype", "fp32")
    expected = decoder.losses(tmp_path / "a", "--init", run)
    assert decoder.losses(tmp_path / "b", "--model", tmp_path / "fp32") == pytest.approx(
        expected, abs=1e-4
    )
    assert decoder.losses(tmp_path / "c", "--model", tmp_path / "stored") == pytest.approx(
        expected, abs=0.1
    )
    assert "not empty" in refusal(decoder.run, "--mode", "export", "--init", run, "--out", run)


@pytest.mark.parametrize("bits", ["4bit", "8bit"])
def test_qlora_trains_reloads_and_exports_onto_the_weights_that_it_trained_on(
    decoder, bits, captions, tmp_path
):
    pytest.importorskip("bitsandbytes")
    flags = (
        "--quantize",
        bits,
        "--train-projector",
        "--batch-size",
        8,
        "--val-data",
        captions,
        "--eval-every",
        2,
    )
    run = decoder.train(
        tmp_path / "run", *flags, "--max-steps", 4, "--max-new-tokens", 2, data=captions
    )
    assert steps(run)[3] < steps(run)[2] < steps(run)[0]
    model = decoder.parts.load_model(decoder.prompter("--init", run).opts)
    quantised = [
        name for name, weight in model.named_parameters() if not weight.is_floating_point()
    ]
    assert {decoder.part_of(name) for name in quantised} == {"language"}
    logged = [row["loss"] for row in lines(run / "predictions.jsonl")]
    assert decoder.losses(tmp_path / "a", "--init", run, data=captions) == pytest.approx(
        logged, abs=1e-5
    )
    decoder.run("--mode", "export", "--init", run, "--out", tmp_path / "merged", "--dtype", "fp32")
    shipped = decoder.losses(tmp_path / "b", "--model", tmp_path / "merged", data=captions)

    # An 8-bit layer also rounds its input, which no export does.
    assert shipped == pytest.approx(logged, abs=1e-4 if bits == "4bit" else 0.15)


def test_an_overfitted_model_reloaded_stops_by_itself(decoder, captions, tmp_path, capsys):
    data = write_lines(
        captions, [{"image": "0.png", "question": "What is it?", "answer": "a red circle"}]
    )
    run = decoder.train(
        tmp_path / "run", "--tune", "full", "--lr", 5e-3, "--max-steps", 50, data=data
    )
    capsys.readouterr()
    decoder.run(
        "--mode", "ask", "--init", run, "--image", tmp_path / "0.png", "--prompt", "What is it?"
    )
    assert capsys.readouterr().out.strip() == "a red circle"


def test_the_run_folder_holds_what_the_docs_say(script, captions, tmp_path):
    run = script.train(
        tmp_path / "run", "--val-fraction", 0.5, "--eval-every", 2, "--profile", data=captions
    )
    config, log = json.loads((run / "config.json").read_text()), lines(run / "log.jsonl")
    assert (
        config["format_version"] == 5
        and config["dtype"] == "fp32"
        and "torch" in config["versions"]
    )
    assert [line["step"] for line in log if "val_loss" in line] == [0, 2, 3]
    keys = {
        "step",
        "epoch",
        "loss",
        "lr",
        "grad_norm",
        "samples_per_s",
        "tokens_per_s",
        "peak_memory_gb",
    }
    assert [line["step"] for line in log if keys <= line.keys()] == [1, 2, 3]
    metrics, predictions = (
        json.loads((run / "metrics.json").read_text()),
        lines(run / "predictions.jsonl"),
    )
    assert {"loss", "rouge1", "rouge2", "rougeL", "exact_match"} <= metrics.keys()
    columns = {"images", "prompt", "reference", "prediction", "loss", "tokens", "group"}
    columns |= {"input", "references", "truncated", "file", "row", "confidence"}
    if script.contrastive:
        columns.add("scores")
    assert all(row.keys() == columns for row in predictions)

    # The split depends on the bytes of the images, which differ between PNG encoders.
    held_out = (run / "held-out.txt").read_text().split()
    assert 0 < len(held_out) < 4
    assert len({row["images"][0] for row in predictions}) == len(held_out)
    assert len(predictions) == 2 * len(held_out)

    mean = sum(row["loss"] * row["tokens"] for row in predictions) / sum(
        row["tokens"] for row in predictions
    )
    assert metrics["loss_lm" if script.contrastive else "loss"] == pytest.approx(mean)
    assert any(
        "mm" in event["name"]
        for event in json.loads((run / "trace.json").read_text())["traceEvents"]
    )


def test_shuffled_images_change_every_loss(script, captions, tmp_path):
    right = script.evaluate(tmp_path / "a", data=captions)
    wrong = script.evaluate(tmp_path / "b", "--shuffle-images", data=captions)
    assert all(
        a["images"] != b["images"] and a["loss"] != b["loss"]
        for a, b in zip(right, wrong, strict=True)
    )


def test_evaluating_and_sampling_leave_the_training_alone(script, captions, tmp_path):
    quiet = script.train(tmp_path / "quiet", data=captions)
    busy = script.train(
        tmp_path / "busy",
        "--val-data",
        captions,
        "--eval-every",
        1,
        "--temperature",
        1,
        data=captions,
    )
    assert_identical(weights(quiet), weights(busy))


@pytest.mark.every_script
def test_over_25_turns_exactly_the_answers_are_supervised(chat, captions):
    if chat.family == "visualglm":
        pytest.skip("it trains one sample per turn, which test_visualglm.py checks")
    turns = [(("user", f"assistant {i}?"), ("assistant", f"it is <image> {i}")) for i in range(25)]
    messages = [{"role": role, "content": text} for pair in turns for role, text in pair]
    prompter = chat.prompter()
    (row,) = chat.rows(prompter, write_lines(captions, [{"image": "0.png", "messages": messages}]))
    supervised = prompter.decode([label for label in row.labels if label != packing.IGNORE])
    space = " " if chat is SMOLVLM else ""
    assert supervised.removesuffix("\n" * (chat.family == "xcomposer")) == "".join(
        f"{space}it is <image> {i}{chat.end}" for i in range(25)
    )
    assert len(row.pictures) == 1


@pytest.mark.every_script
def test_control_tokens_that_a_user_types_stay_text(decoder, captions):
    rows = [
        {"image": "0.png", "question": f"a {text} b", "answer": f"c {text} d"}
        for text in ("", decoder.controls)
    ]
    prompter = decoder.prompter()
    plain, typed = decoder.rows(prompter, write_lines(captions, rows))
    special = {-1, *prompter.stops, *getattr(prompter, "special", {}).values()}
    assert [i for i in typed.ids if i in special] == [i for i in plain.ids if i in special]
    assert prompter.decode([i for i in typed.ids if i >= 0]).count(decoder.controls) == 2


def test_bad_rows_are_skipped_named_and_counted(script, captions, tmp_path, capsys):
    (tmp_path / "torn.png").write_bytes((tmp_path / "0.png").read_bytes()[:200])
    bad = {
        "cannot read image": {"image": "torn.png", "caption": "a"},
        "not found": {"image": "gone.png", "caption": "a"},
        "empty answer": {"image": "0.png", "caption": " "},
        "markers": {"image": "0.png", "question": "<image><image>", "answer": "a"},
        "too long": {
            "image": "0.png",
            "question": "?",
            "answer": "word " * (300_000 if not script.chat else 9000),
        },
    }
    data = write_lines(captions, lines(captions) + list(bad.values()))
    run = script.train(tmp_path / "run", "--max-steps", 6, data=data)
    skipped = sorted(lines(run / "skipped.jsonl"), key=lambda skip: skip["row"])
    assert [(skip["file"], skip["row"]) for skip in skipped] == [
        (str(data), row) for row in range(9, 14)
    ]
    assert all(reason in skip["reason"] for reason, skip in zip(bad, skipped, strict=True))
    assert "skipped 5 rows" in capsys.readouterr().out and len(steps(run)) == 6
    script.run("--mode", "check", "--data", data, "--out", tmp_path / "check")
    assert (
        len(lines(tmp_path / "check/samples.jsonl")) == 8
        and len(lines(tmp_path / "check/skipped.jsonl")) == 5
    )
    assert "[[" in capsys.readouterr().out


def test_training_stops_if_most_rows_are_bad(script, captions, tmp_path):
    for i in range(3):
        (tmp_path / f"{i}.png").write_text("no image")
    assert "6 of 8 rows are unusable" in refusal(script.train, tmp_path / "run", data=captions)


def test_very_thin_and_very_large_images_train(script, captions, tmp_path):
    for name, size in (("0.png", (3000, 1)), ("1.png", (2, 900)), ("2.png", (8660, 5774))):
        Image.new("RGB", size, "red").save(tmp_path / name, "JPEG")
    run = script.train(
        tmp_path / "run", "--max-steps", 2, data=write_lines(captions, lines(captions)[::2])
    )
    assert lines(run / "skipped.jsonl") == [] and all(map(math.isfinite, steps(run)))


def test_loading_is_strict(script, tmp_path):
    run = script.train(tmp_path / "run")
    file, tensors = (
        next((run / "weights").glob("*.safetensors")),
        {n: t.clone() for n, t in weights(run).items()},
    )
    save_file(tensors | {"stray.weight": torch.zeros(1)}, file)
    assert "left over" in refusal(script.evaluate, tmp_path / "a", "--init", run)
    save_file(dict(list(tensors.items())[1:]), file)
    assert "missing" in refusal(script.evaluate, tmp_path / "a", "--init", run)
    model = shutil.copytree(script.model, tmp_path / "model")
    shard = pretrained.weight_files(model)[0]
    stored = {name: tensor.clone() for name, tensor in pretrained.read_tensors(shard).items()}
    del stored[next(name for name in stored if name.endswith("weight"))]
    (save_file if shard.suffix == ".safetensors" else torch.save)(stored, shard)
    assert "missing" in refusal(script.evaluate, tmp_path / "a", "--model", model)
    shard.write_bytes(shard.read_bytes()[:1000])
    assert "again" in refusal(script.evaluate, tmp_path / "a", "--model", model)
    shard.unlink()
    assert shard.name in refusal(script.evaluate, tmp_path / "a", "--model", model)


def test_mistakes_get_a_short_message_with_the_cure(script, tmp_path, monkeypatch):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/config.json").write_text('{"model_type": "llava"}')
    assert "llava" in refusal(script.train, tmp_path / "a", "--model", tmp_path / "other")
    assert "network" in refusal(script.train, tmp_path / "a", "--model", "nobody/nothing")
    assert "--warmup" in refusal(script.train, tmp_path / "a", "--warmup", 2)
    assert "--device cpu" in refusal(script.train, tmp_path / "a", "--device", "cuda:99")
    assert "another --out" in refusal(script.train, tmp_path / "other")
    assert "--resume" in refusal(script.train, script.train(tmp_path / "a"))
    monkeypatch.setattr(torch.Tensor, "backward", lambda *_: torch.empty(2**50))
    for _ in range(2):  # a run that never took a step does not keep its folder from the next try
        assert "--grad-checkpointing" in refusal(script.train, tmp_path / "b")


def test_resuming_with_other_data_or_options_is_refused(script, captions, tmp_path):
    run = script.train(tmp_path / "run", "--resume", data=captions)
    before = weights(run)
    message = refusal(script.train, run, "--resume", "--lr", 0.5, data=captions)
    assert "--lr was 0.001 and is 0.5" in message and "--init" in message
    assert "--batch-size" in refusal(
        script.train, run, "--resume", "--batch-size", 3, data=captions
    )
    script.run("--resume", "--out", run, "--log-every", 5)  # a finished run stays as it is
    assert_identical(weights(run), before)
    assert "--data" in refusal(
        script.train, run, "--resume", data=write_lines(captions, lines(captions)[1:])
    )
    shutil.rmtree(run / "checkpoint")
    assert "another --out" in refusal(script.train, run, "--resume")


def test_neither_eval_nor_check_overwrites_what_is_not_theirs(captions, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = QWEN.train(tmp_path / "runs/qwen2vl", "--val-data", captions, data=captions)
    scores, mine = (
        (run / "metrics.json").read_text(),
        shutil.copy(captions, tmp_path / "samples.jsonl"),
    )
    QWEN.run("--mode", "eval", "--data", captions)
    assert (run / "metrics.json").read_text() == scores != (run / "eval/metrics.json").read_text()
    QWEN.run("--mode", "check", "--data", mine, "--out", tmp_path)
    assert mine.read_text() == captions.read_text()


def test_tensorboard_gets_the_logged_losses(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = QWEN.train(tmp_path / "run", "--report-to", "tensorboard")
    board = events.EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("loss")] == pytest.approx(steps(run))


def test_a_script_and_common_alone_train_in_an_empty_folder(tmp_path):
    script = SMOLVLM
    name = f"train_{script.family}.py"
    for file in (name, "common.py"):
        shutil.copy(ROOT / file, tmp_path)
    shutil.copytree(ROOT / "vltune", tmp_path / "installed/vltune")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "installed")}
    command = [
        sys.executable,
        name,
        *script.argv(*script.training("run", "--val-data", script.samples, "--dtype", "fp32")),
    ]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, capture_output=True)
    logged = [row["loss"] for row in lines(tmp_path / "run/predictions.jsonl")]
    assert script.losses(tmp_path / "eval", "--init", tmp_path / "run") == pytest.approx(
        logged, abs=1e-5
    )
