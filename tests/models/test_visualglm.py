"""VisualGLM against the authors' numbers and the real files; its turns, layers and schedule."""

import json

import pytest
import torch
from harness import (
    REFERENCE,
    ROOT,
    VISUALGLM,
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
from safetensors.torch import load_file

import train_visualglm as visualglm
from vltune.tree import packing

EXPECTED = json.loads((VISUALGLM.folder / "expected.json").read_text())
RELEASE = REFERENCE / "visualglm/release"


@pytest.mark.parametrize("flags", [(), ("--train-projector",)])
def test_the_fixture_matches_the_authors_code(flags, tmp_path):
    assert_matches_reference(
        VISUALGLM, EXPECTED, tmp_path, *flags, slot=EXPECTED["options"]["image_placeholder_id"]
    )


def test_positions_and_gradients_match_the_authors_code():
    prompter, theirs = (
        VISUALGLM.prompter("--train-vision"),
        load_file(VISUALGLM.folder / "expected.safetensors"),
    )
    model, pack = (
        visualglm.load_model(prompter.opts).requires_grad_(),
        packing.merge_rows(VISUALGLM.rows(prompter)[:1]),
    )
    assert pack.positions.tolist() == theirs["position_ids"].tolist()
    visualglm.token_losses(model, pack).mean().backward()
    errors = [
        relative_error(model.get_parameter(n[5:]).grad, t)
        for n, t in theirs.items()
        if n.startswith("grad.")
    ]
    assert len(errors) == 3 and max(errors) < 1e-4


@torch.no_grad()
def test_cached_batched_generation_equals_uncached():
    prompter = VISUALGLM.prompter()
    model, rows = visualglm.load_model(prompter.opts), VISUALGLM.rows(prompter)
    replies = VISUALGLM.generated(model, prompter, [row.prompt() for row in rows])
    answers = [reply.ids for reply in replies]
    for row, answer in zip(rows, answers, strict=True):
        whole = row.prompt()
        whole.add(answer, supervised=True)
        last, index = row.prompt_length - 2, torch.arange(len(whole.ids))
        whole.positions = torch.stack([index.clamp(max=last), (index - last).clamp(min=0)]).numpy()
        pack = packing.merge_rows([whole])
        assert model.lm_head(model(pack)[pack.logit_positions]).argmax(1).tolist() == answer


def test_a_chat_trains_as_one_sample_per_turn_and_is_evaluated_on_its_last(captions, tmp_path):
    messages = [
        {"role": role, "content": f"{role} {i}"}
        for i in range(25)
        for role in ("user", "assistant")
    ]
    data, prompter = (
        write_lines(captions, [{"image": "0.png", "messages": messages}]),
        VISUALGLM.prompter(),
    )
    rows = [
        prompter.row(sample)
        for sample in prompter.training_rows([VISUALGLM.rows(prompter, data)[0].sample])
    ]
    supervised = [[i for i in row.labels if i >= 0] for row in rows]
    assert [prompter.decode(ids) for ids in supervised] == [f"assistant {i}" for i in range(25)]
    assert {(ids[0], ids[-1]) for ids in supervised} == {
        (prompter.config.bos_token_id, *prompter.stops)
    }
    run = VISUALGLM.train(
        tmp_path / "run", "--val-data", data, "--max-steps", 1, "--batch-size", 5, data=data
    )
    assert steps(run, "epoch") == [0.2]
    assert [row["reference"] for row in lines(run / "predictions.jsonl")] == ["assistant 24"]


def test_two_images_and_a_question_that_does_not_fit_are_skipped(captions, tmp_path):
    rows = [
        {"images": ["0.png", "1.png"], "question": "?", "answer": "a"},
        {"img": "0.png", "prompt": "why " * 99, "label": "a"},
    ]
    data = write_lines(captions, rows + lines(captions))
    VISUALGLM.run("--mode", "check", "--data", data, "--out", tmp_path, "--max-length", 99)
    first, second = (skip["reason"] for skip in lines(tmp_path / "skipped.jsonl"))
    assert "one image" in first and "too long" in second


def test_the_mindformers_recipe_adapts_two_layers_at_its_rates(tmp_path):
    recipe = (
        "--config",
        ROOT / "configs/mindformers.yaml",
        "--data",
        VISUALGLM.samples,
        "--out",
        tmp_path,
    )
    opts = VISUALGLM.prompter(*recipe).opts
    table = {
        0: 0,
        1: 1e-7,
        5: 5e-7,
        99: 5e-7,
        100: 1e-5,
        475: 8.681981e-6,
        850: 5.5e-6,
        1225: 2.318019e-6,
        1499: 1.100305e-6,
    }
    rates = {
        step: opts.lr * visualglm.annealing_schedule(step, opts.max_steps, opts.warmup)
        for step in table
    }
    assert rates == pytest.approx(table, rel=1e-6)
    VISUALGLM.run(*recipe, "--max-steps", 2, "--log-every", 1)
    assert steps(tmp_path, "lr") == pytest.approx([0, 5e-7])
    adapted = {
        name.split("layers.")[1].split(".lora")[0]: min(tensor.shape)
        for name, tensor in weights(tmp_path).items()
    }
    assert adapted == {
        f"{layer}.attention.{name}": 10
        for layer in (0, 14)
        for name in ("query_key_value", "dense")
    }
    assert "0 to 27" in refusal(VISUALGLM.train, tmp_path / "b", "--lora-layers", 28)


def test_a_sat_checkpoint_is_refused_with_the_release_to_use(tmp_path):
    (tmp_path / "model_config.json").write_text("{}")
    assert "THUDM/visualglm-6b" in refusal(VISUALGLM.prompter, "--model", tmp_path)


@needs_release
def test_the_real_tokenizer_gives_the_authors_ids():
    prompter = VISUALGLM.prompter("--model", RELEASE)
    rows, pad = VISUALGLM.rows(prompter), prompter.config.pad_token_id
    ours = [
        {"input_ids": [pad if i < 0 else i for i in row.ids], "labels": row.labels} for row in rows
    ]
    assert ours == json.loads((RELEASE / "sample_ids.json").read_text())


@needs_release
def test_the_real_config_builds_the_real_tensors_and_steps_on_the_meta_device():
    prompter = VISUALGLM.prompter("--model", RELEASE, "--train-vision")
    with torch.device("meta"):
        model = visualglm.Model(prompter.opts)
    shapes = {name: list(parameter.shape) for name, parameter in model.named_parameters()}
    shapes["lm_head.weight"] = shapes["transformer.word_embeddings.weight"]
    assert shapes == {
        n: shape
        for n, shape in tensor_table(RELEASE / "tensors.tsv").items()
        if "inv_freq" not in n
    }
    assert_steps_on_the_meta_device(VISUALGLM, model, prompter, VISUALGLM.rows(prompter))
