"""InternVL's three families against the authors' numbers; other halves; probes and sums."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from harness import (
    INTERNVL,
    QWEN,
    REFERENCE,
    assert_identical,
    assert_matches_reference,
    assert_steps_on_the_meta_device,
    lines,
    needs_release,
    refusal,
    relative_error,
    steps,
    tensor_table,
    weights,
    write_lines,
)
from packaging.version import Version
from safetensors.torch import load_file

import train_internvl
from tools import random_model
from vltune.model import pretrained
from vltune.tree import packing

FAMILIES = {"phi3": INTERNVL} | {
    n: replace(INTERNVL, fixture=f"internvl/{n}") for n in ("internlm2", "qwen2")
}
CASES = [(family, case) for family in FAMILIES for case in ("", "half_tile")]
CASES += [("phi3", "long_context"), ("phi3", "custom_system")]
CASES += [("internlm2", "template_internvl2_5"), ("qwen2", "template_internvl2_5")]
IMAGES = [INTERNVL.folder / f"images/{i}.png" for i in range(3)]


def expected(family, case=""):
    content = json.loads((FAMILIES[family].folder / "expected.json").read_text())
    return content[case] if case else content


def edited(model, folder, **changes):
    shutil.copytree(model, folder)
    (folder / "config.json").write_text(
        json.dumps(json.loads((model / "config.json").read_text()) | changes)
    )
    return folder


@pytest.mark.parametrize(("family", "name"), CASES)
@pytest.mark.reference
def test_the_fixture_matches_the_authors_code(family, name, tmp_path):
    script, case = FAMILIES[family], expected(family, name)
    flags, data = ["--image-root", script.folder], None
    if name == "half_tile":
        flags += ["--image-size", case["options"]["image_size"], "--max-tiles", 1]
    if name == "template_internvl2_5":
        flags += ["--model", edited(script.model, tmp_path / "model", template="internvl2_5")]
    if "data" in case:
        system = {"system": case["options"]["system_message"]}
        data = write_lines(tmp_path / "data.jsonl", [row | system for row in case["data"]])
    slot = script.prompter().special["<IMG_CONTEXT>"]
    assert_matches_reference(script, case, tmp_path, *flags, data=data, slot=slot)


def test_gradients_match_the_authors_code():
    prompter = INTERNVL.prompter("--train-vision")
    model = train_internvl.load_model(prompter.opts).requires_grad_()
    train_internvl.token_losses(
        model, packing.merge_rows(INTERNVL.rows(prompter)[:1])
    ).mean().backward()
    theirs = {
        n[5:]: t
        for n, t in load_file(INTERNVL.folder / "expected.safetensors").items()
        if n.startswith("grad.")
    }
    assert theirs
    for name, gradient in theirs.items():
        for place, rows in train_internvl.native_rows(name, len(gradient), None).items():
            assert relative_error(model.get_parameter(place).grad, gradient[rows]) < 1e-4


@pytest.mark.reference
def test_a_row_past_the_long_rope_limit_leaves_its_neighbours_alone(tmp_path):
    long = expected("phi3", "long_context")
    data = write_lines(tmp_path / "data.jsonl", lines(INTERNVL.samples) + long["data"])
    losses = INTERNVL.losses(
        tmp_path, "--image-root", INTERNVL.folder, "--pack-tokens", 9999, data=data
    )
    assert losses == pytest.approx(
        [row["loss"] for row in expected("phi3")["samples"] + long["samples"]], abs=1e-4
    )


def test_internlm2s_other_name_for_its_end_token_stays_text():
    prompter = FAMILIES["internlm2"].prompter()
    text = f"a {prompter.tokenizer.id_to_piece(prompter.stops[0])} <ref>b</ref>"
    ids = prompter.encode(text)
    assert (
        prompter.stops[0] not in ids
        and prompter.special["<ref>"] in ids
        and prompter.decode(ids) == text
    )


@pytest.mark.parametrize("family", ["internlm2", "qwen2"])
def test_an_export_keeps_the_fused_layout_the_image_size_and_the_loss(family, tmp_path):
    script = FAMILIES[family]
    run = script.train(tmp_path / "run", "--train-vision", "--image-size", 56, "--max-tiles", 8)
    script.run("--mode", "export", "--init", run, "--out", tmp_path / "merged", "--dtype", "fp32")
    assert (
        load_file(tmp_path / "merged/model.safetensors").keys()
        == load_file(script.model / "model.safetensors").keys()
    )
    trained = script.losses(tmp_path / "a", "--init", run)
    assert script.losses(tmp_path / "b", "--model", tmp_path / "merged") == pytest.approx(
        trained, abs=1e-4
    )


@pytest.mark.reference
def test_the_hf_layout_loads_and_exports(tmp_path):
    script, folder = FAMILIES["qwen2"], tmp_path / "hf"
    opts = script.prompter().opts
    ours, config = train_internvl.load_model(opts), train_internvl.load_config(opts)
    halves = {"vision_config": config.vision_config, "text_config": config.text_config}
    stock = transformers.InternVLForConditionalGeneration(
        transformers.InternVLConfig(**halves, tie_word_embeddings=False)
    )
    stock.model.vision_tower, stock.model.multi_modal_projector = (
        ours.vision_tower,
        ours.multi_modal_projector,
    )
    stock.model.language_model, stock.lm_head = (
        ours.language_model.model,
        ours.language_model.lm_head,
    )
    stock.save_pretrained(folder)
    script.prompter().tokenizer.save_pretrained(folder)
    wanted = [row["loss"] for row in expected("qwen2", "template_internvl2_5")["samples"]]
    assert script.losses(tmp_path / "a", "--model", folder) == pytest.approx(wanted, abs=1e-4)
    run = script.train(tmp_path / "run", "--model", folder)
    script.run("--mode", "export", "--init", run, "--out", tmp_path / "merged")
    trained = script.losses(tmp_path / "b", "--init", run)
    assert script.losses(tmp_path / "c", "--model", tmp_path / "merged") == pytest.approx(
        trained, abs=1e-4
    )


def test_a_config_cut_short_and_a_size_that_does_not_divide_are_refused(tmp_path):
    short = edited(INTERNVL.model, tmp_path / "short", vision_config={"qk_normalization": True})
    assert "hidden_size" in refusal(INTERNVL.prompter, "--model", short)
    assert "multiple" in refusal(INTERNVL.prompter, "--image-size", 100)


def small_tower(kind, folder):
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 32,
    }
    tower = sizes | {"image_size": 32, "patch_size": 8}
    whole = {"vision_config": tower, "text_config": sizes} if kind in ("clip", "siglip") else tower
    loader = (
        transformers.AutoModelForImageClassification if kind == "vit" else transformers.AutoModel
    )
    loader.from_config(transformers.AutoConfig.for_model(kind, **whole)).save_pretrained(folder)
    return folder


def small_text_model(kind, folder):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 512}
    config = transformers.AutoConfig.for_model(
        kind, **sizes, intermediate_size=32, tie_word_embeddings=True
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    if kind == "llama":
        transformers.AutoTokenizer.from_pretrained(QWEN.model).save_pretrained(folder)
    else:  # no chat tokens
        random_model.write_bpe(folder, ["What is it?"], 300, ["<|endoftext|>"])
    return folder


@pytest.mark.parametrize(
    ("tower", "text"),
    [("dinov2", "llama"), ("vit", "gpt2"), ("clip", None), ("siglip", "llama"), (None, "gpt2")],
)
def test_other_halves_train_reload_and_export(tower, text, tmp_path):
    flags = [
        "--model",
        "nobody/nothing" if tower and text else INTERNVL.model,
        "--val-data",
        INTERNVL.samples,
    ]
    flags += (
        ["--vision-model", small_tower(tower, tmp_path / "tower"), "--image-size", 48]
        if tower
        else ["--pool"]
    )
    flags += ["--text-model", small_text_model(text, tmp_path / "text")] if text else []
    run = INTERNVL.train(tmp_path / "run", *flags, "--batch-size", 6)
    assert steps(run)[-1] < steps(run)[0] and any("projector" in name for name in weights(run))
    logged = pytest.approx([row["loss"] for row in lines(run / "predictions.jsonl")], abs=1e-4)
    INTERNVL.run("--resume", "--out", run, "--model", flags[1])
    assert INTERNVL.losses(tmp_path / "a", "--init", run) == logged
    INTERNVL.run("--mode", "export", "--init", run, "--out", tmp_path / "merged", "--dtype", "fp32")
    for part in ("tower", "text"):
        shutil.rmtree(tmp_path / part, ignore_errors=True)
    assert INTERNVL.losses(tmp_path / "b", "--model", tmp_path / "merged") == logged


def test_a_new_tower_on_an_earlier_run_gets_a_projector_that_trains(tmp_path):
    tower = ("--vision-model", small_tower("dinov2", tmp_path / "tower"))
    run = INTERNVL.train(tmp_path / "second", "--init", INTERNVL.train(tmp_path / "first"), *tower)
    assert any("projector" in name for name in weights(run))


def test_probes_are_logged_and_leave_the_training_alone(tmp_path, capsys):
    probes = ("--image", *IMAGES, "--weights", 1, 1, -1, "--eval-every", 2, "--temperature", 1)
    run = INTERNVL.train(tmp_path / "probed", *probes)
    assert_identical(weights(run), weights(INTERNVL.train(tmp_path / "plain")))
    logged = {line["step"]: line["probes"] for line in lines(run / "log.jsonl") if "probes" in line}
    assert list(logged) == [0, 2, 3] and [p["weights"] for p in logged[3]] == [
        [],
        [],
        [],
        [1, 1, -1],
    ]
    assert repr(logged[3][0]["answer"]) in capsys.readouterr().out


@pytest.mark.parametrize("pool", ["--pool", "--no-pool"])
def test_adding_an_image_and_taking_it_away_changes_nothing(pool, capsys):
    def ask(*flags):
        INTERNVL.run("--mode", "ask", pool, "--image", *flags)
        return capsys.readouterr().out

    a, b, _ = IMAGES
    assert ask(a) == ask(a, b, b, "--weights", 1, 1, -1) != ask(a, b, "--weights", -3, 1)
    assert "--weights" in refusal(ask, a, b, "--weights", 1)
    assert (INTERNVL.rows(INTERNVL.prompter(pool))[0].ids.count(-1) == 1) == (pool == "--pool")


@needs_release
def test_tiling_matches_the_authors_table():
    table = (REFERENCE / "internvl/release/tiling_448.tsv").read_text().splitlines()[1:]
    for width, height, most, columns, rows, _ in (map(int, line.split()) for line in table):
        assert train_internvl.tile_grid(width, height, most, 448) == (columns, rows)


@needs_release
@pytest.mark.parametrize("family", ["", "internlm2"])
def test_the_real_tokenizers_give_the_authors_ids(family):
    release = REFERENCE / "internvl" / family / "release"
    templates = {
        k: v for k, v in json.loads((release / "token_ids.json").read_text()).items() if k != "note"
    }
    assert templates
    for template, wanted in templates.items():
        prompter = INTERNVL.prompter("--model", release, "--template", template)
        prompter.picture = lambda *_, **__: packing.Picture("", 2, None, None)
        rows, slot = INTERNVL.rows(prompter), prompter.special["<IMG_CONTEXT>"]
        assert [
            {"input_ids": [slot if i < 0 else i for i in r.ids], "labels": r.labels} for r in rows
        ] == wanted


@needs_release
@pytest.mark.parametrize("family", ["", "internlm2", "qwen2"])
def test_the_real_config_builds_the_real_tensors_and_steps_on_the_meta_device(family):
    release = REFERENCE / "internvl" / family / "release"
    model = pretrained.on_meta(train_internvl.Model, INTERNVL.options("--model", release))
    config = model.config
    stored = {
        place: list(torch.empty(shape, device="meta")[rows].shape)
        for name, shape in tensor_table(release / "tensors.tsv").items()
        for place, rows in train_internvl.places(name, shape[0], config).items()
    }
    assert {name: list(parameter.shape) for name, parameter in model.named_parameters()} == stored
    prompter = INTERNVL.prompter("--train-vision")
    model.side = prompter.side
    if config.text_config.model_type == "phi3" and Version(transformers.__version__) < Version(
        "5.27"
    ):
        # There the library itself reads the last position, to choose Phi-3's frequencies.
        model.language_model.model.rotary_emb.rope_type = "default"

    assert_steps_on_the_meta_device(INTERNVL, model, prompter, INTERNVL.rows(prompter)[:2])
