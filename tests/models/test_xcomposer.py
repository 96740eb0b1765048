"""XComposer2 and ImageGuard's additions against the authors' numbers; what each --tune changes."""

import json
import re
import shutil

import pytest
import torch
from harness import (
    REFERENCE,
    XCOMPOSER,
    assert_matches_reference,
    assert_steps_on_the_meta_device,
    learnt,
    lines,
    needs_release,
    relative_error,
    steps,
    tensor_table,
    write_lines,
)
from PIL import Image
from safetensors.torch import load_file

import train_xcomposer as xcomposer
from vltune.model import tuning
from vltune.tree import packing

EXPECTED = json.loads((XCOMPOSER.folder / "expected.json").read_text())
CASES = EXPECTED["extra_cases"]
CROSS = (
    "--model",
    XCOMPOSER.model,
    "--init",
    XCOMPOSER.folder / "vision_cross.safetensors",
    "--vision-cross",
)


@pytest.mark.parametrize("name", ["", "resize_pos", "resize_pos_down"])
@pytest.mark.reference
def test_the_fixture_matches_the_authors_code(name, tmp_path):
    flags = ("--image-size", CASES[name]["options"]["img_size"]) if name else ()
    assert_matches_reference(XCOMPOSER, CASES.get(name, EXPECTED), tmp_path, *flags, slot=-100)


def test_gradients_match_the_authors_code_under_checkpointing():
    prompter = XCOMPOSER.prompter("--train-vision", "--grad-checkpointing", "--lora-dropout", 0)
    model = xcomposer.load_model(prompter.opts).requires_grad_().train()
    xcomposer.token_losses(
        model, packing.merge_rows(XCOMPOSER.rows(prompter)[:1])
    ).mean().backward()
    theirs = load_file(XCOMPOSER.folder / "expected.safetensors")
    errors = [
        relative_error(model.get_parameter(n[5:]).grad, t)
        for n, t in theirs.items()
        if n.startswith("grad.")
    ]
    assert len(errors) == 5 and max(errors) < 1e-4


@pytest.mark.parametrize("case", CASES["use_caption"]["runs"], ids=["mean", "eot", "empty caption"])
@pytest.mark.reference
def test_the_caption_loss_matches_imageguard(case, tmp_path):
    rows = [
        row | {"caption": text}
        for row, text in zip(lines(XCOMPOSER.samples), case["captions"], strict=False)
    ]
    flags = (
        "--caption-loss",
        0.01,
        "--caption-pool",
        case["text_pool"].replace("avg", "mean"),
        "--lora-dropout",
        0,
    )
    data = write_lines(tmp_path / "data.jsonl", rows)
    run = XCOMPOSER.train(
        tmp_path / "run", *flags, "--image-root", XCOMPOSER.folder, "--max-steps", 1, data=data
    )
    assert steps(run) + steps(run, "loss_caption") == pytest.approx(
        [case["loss"], case["contrastive_loss"]], abs=1e-4
    )


def test_the_caption_loss_warns_at_batch_size_one(captions, tmp_path, capsys):
    run = XCOMPOSER.train(tmp_path / "run", "--caption-loss", 1, "--batch-size", 1, data=captions)
    assert "warning" in capsys.readouterr().out and steps(run, "loss_caption") == [0, 0, 0]


@torch.no_grad()
@pytest.mark.reference
def test_vision_cross_matches_imageguard_and_generates_as_it_trains(tmp_path):
    case, losses = CASES["vision_cross"], XCOMPOSER.losses(tmp_path, *CROSS)
    prompter = XCOMPOSER.prompter(*CROSS)
    model, rows = xcomposer.load_model(prompter.opts), XCOMPOSER.rows(prompter)
    for index, expected in zip(case["options"]["sample_indices"], case["samples"], strict=True):
        assert losses[index] == pytest.approx(expected["loss"], abs=1e-4)
        whole = rows[index].prompt()
        answer = XCOMPOSER.generated(model, prompter, [whole])[0].ids
        assert (
            answer[0] == expected["greedy_ids"][0]
        )  # the original leaves the module out from the second token on
        whole.add(answer, supervised=True)
        pack = packing.merge_rows([whole])
        assert model.output(model(pack)[pack.logit_positions]).argmax(1).tolist() == answer


def test_vision_cross_starts_as_a_no_op(tmp_path):
    assert XCOMPOSER.losses(tmp_path, "--vision-cross") == pytest.approx(
        XCOMPOSER.losses(tmp_path), abs=1e-5
    )


def test_vision_cross_shares_only_what_gives_the_same_gradients(captions, gradients, tmp_path):
    late = [
        {"image": "0.png", "question": f"{text} <image>", "answer": "a"}
        for text in ("What is", "What was")
    ]
    data = write_lines(captions, lines(captions) + late)
    for name, flags in (
        ("plain", ("--pack-tokens", 1)),
        ("fast", ("--pack-tokens", 4096, "--grad-checkpointing")),
    ):
        XCOMPOSER.train(
            tmp_path / name,
            *CROSS,
            "--lora-dropout",
            0,
            "--batch-size",
            10,
            "--max-steps",
            1,
            *flags,
            data=data,
        )
    assert relative_error(gradients[1], gradients[0]) < 1e-5
    prompter = XCOMPOSER.prompter(*CROSS)
    assert [
        len(p.samples) for p in packing.pack_rows(XCOMPOSER.rows(prompter, data), prompter.opts, 9)
    ] == [2] * 4 + [1] * 2


@pytest.mark.parametrize(
    ("flags", "pattern"),
    [
        ("--tune plora", r"Plora_|^output"),
        ("--tune plora --train-vision --train-projector", r"Plora_|^output|^vit|^vision_proj"),
        ("--tune plora --quantize 4bit", r"Plora_|^output"),
        ("--tune frozen --vision-cross", r"vision_crossattn"),
        (
            "--vision-cross --image-size 42 --pad-square",
            r"(attention|feed_forward)\.\w+\.lora_|vision_crossattn",
        ),
        ("--caption-loss 0.5", r"\.lora_|^vision_proj|tok_embeddings|logit_scale"),
        ("--lora-bias all", r"\.lora_|\.bias$"),
    ],
)
def test_exactly_the_intended_tensors_change_and_come_back(flags, pattern, captions, tmp_path):
    if "quantize" in flags:
        pytest.importorskip("bitsandbytes")
    run = XCOMPOSER.train(tmp_path / "run", *flags.split(), "--val-data", captions, data=captions)
    still = XCOMPOSER.train(tmp_path / "still", *flags.split(), "--lr", 0, data=captions)
    trained, start = learnt(run), learnt(still)
    names = tuning.named_weights(xcomposer.load_model(XCOMPOSER.prompter("--init", run).opts))
    assert trained.keys() == {name for name in names if re.search(pattern, name)}
    idle = [name for name in trained if torch.equal(trained[name], start[name])]
    assert all(name.endswith("k_proj.bias") for name in idle)  # which cancels in the softmax
    logged = pytest.approx([row["loss"] for row in lines(run / "predictions.jsonl")], abs=1e-4)
    assert XCOMPOSER.losses(tmp_path / "a", "--init", run, data=captions) == logged
    if "quantize" not in flags:
        XCOMPOSER.run(
            "--mode", "export", "--init", run, "--out", tmp_path / "merged", "--dtype", "fp32"
        )
        assert (
            XCOMPOSER.losses(tmp_path / "b", "--model", tmp_path / "merged", data=captions)
            == logged
        )


def test_pad_square_pads_with_black(tmp_path):
    Image.new("RGB", (100, 20), "white").save(tmp_path / "a.png")
    pixels = XCOMPOSER.prompter("--pad-square").picture(str(tmp_path / "a.png")).pixels
    assert pixels[:, :20].max() == pixels[:, -20:].max() == 0 and pixels[:, 33:37].min() == 255


@needs_release
def test_the_real_config_builds_the_real_tensors_and_steps_on_the_meta_device(tmp_path):
    release = REFERENCE / "xcomposer/release"
    shutil.copyfile(release / "config.vl-7b.reconstructed.json", tmp_path / "config.json")
    shutil.copyfile(release / "tokenizer.model", tmp_path / "tokenizer.model")
    check = ("--model", tmp_path, "--mode", "check", "--data", XCOMPOSER.samples)
    prompter, table = (
        XCOMPOSER.prompter(*check, "--train-vision"),
        tensor_table(release / "tensors.tsv"),
    )
    assert prompter.stops == [92542, 2] and 92542 not in prompter.encode(xcomposer.END)
    with torch.device("meta"):
        model = xcomposer.Model(prompter.opts)
    shapes = {name: list(parameter.shape) for name, parameter in model.named_parameters()}
    assert shapes == {name: shape for name, shape in table.items() if "post_layernorm" not in name}
    rows = XCOMPOSER.rows(prompter)[:2]
    assert rows[0].pictures[0].tokens == 1225
    assert_steps_on_the_meta_device(XCOMPOSER, model, prompter, rows)


def test_every_piece_of_the_vocabulary_decodes():
    prompter = XCOMPOSER.prompter()
    assert "\0" in prompter.decode(list(range(prompter.tokenizer.vocab_size() + 3)))
