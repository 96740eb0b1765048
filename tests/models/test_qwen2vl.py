"""Qwen2-VL and Qwen2.5-VL against the authors' numbers, real configs and the stock libraries."""

import json
import shutil
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from harness import (
    QWEN,
    REFERENCE,
    assert_matches_reference,
    assert_steps_on_the_meta_device,
    needs_release,
    refusal,
    relative_error,
    tensor_table,
    weights,
    write_lines,
)
from PIL import Image
from safetensors.torch import load_file, save_file

import train_qwen2vl
from vltune.model import pretrained
from vltune.tree import packing

QWEN_2_5 = replace(QWEN, fixture="qwen2vl/qwen2_5")
both = pytest.mark.parametrize("version", [QWEN, QWEN_2_5], ids=["2", "2.5"])
RELEASE = REFERENCE / "qwen2vl/release"


def expected(version):
    return json.loads((version.folder / "expected.json").read_text())


def as_released(tensors):
    """The script has the names of transformers 5, and the releases those of version 4."""
    shorter = {"model.language_model.": "model.", "model.visual.": "visual."}
    for new, old in shorter.items():
        tensors = {name.replace(new, old): tensor for name, tensor in tensors.items()}
    return tensors


@both
@pytest.mark.parametrize("flags", [(), ("--train-projector",), ("--train-vision",)])
def test_the_fixture_matches_the_authors_code(version, flags, tmp_path):
    slot = json.loads((version.model / "config.json").read_text())["image_token_id"]
    assert_matches_reference(version, expected(version), tmp_path, *flags, slot=slot)


@both
def test_positions_match_the_authors_code(version):
    positions = [row.positions.tolist() for row in version.rows(version.prompter())]
    assert positions == [sample["position_ids"] for sample in expected(version)["samples"]]


def test_gradients_match_the_authors_code():
    prompter = QWEN.prompter("--train-vision")
    model = train_qwen2vl.load_model(prompter.opts).requires_grad_()
    train_qwen2vl.token_losses(model, packing.merge_rows(QWEN.rows(prompter)[:1])).mean().backward()
    ours = as_released({name: weight.grad for name, weight in model.named_parameters()})
    theirs = {
        n[5:]: t
        for n, t in load_file(QWEN.folder / "expected.safetensors").items()
        if n.startswith("grad.")
    }
    assert len(theirs) == 3 and all(
        relative_error(ours[name], theirs[name]) < 1e-4 for name in theirs
    )


def stock_losses(version, model):
    processor, losses = transformers.Qwen2VLImageProcessorPil.from_pretrained(version.model), []
    for row, sample in zip(
        version.rows(version.prompter()), expected(version)["samples"], strict=True
    ):
        ids, images = (
            torch.tensor([sample["input_ids"]]),
            [Image.open(path) for path in row.sample.images],
        )
        inputs = dict(processor(images, return_tensors="pt")) if images else {}
        inputs |= {"mm_token_type_ids": (ids == model.config.image_token_id).int()}
        losses.append(
            model.eval()(
                input_ids=ids, labels=torch.tensor([sample["labels"]]), **inputs
            ).loss.item()
        )
    return losses


def stock_model(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


@both
def test_weights_load_in_stock_peft_and_an_export_in_stock_transformers(version, tmp_path):
    run = version.train(
        tmp_path / "run", "--train-projector", "--lora-targets", "q_proj", "up_proj"
    )
    assert not any("visual" in name and "lora" in name for name in weights(run))
    ours = pytest.approx(version.losses(tmp_path / "eval", "--init", run), abs=1e-4)
    assert (
        stock_losses(
            version, peft.PeftModel.from_pretrained(stock_model(version.model), run / "weights")
        )
        == ours
    )
    version.run("--mode", "export", "--init", run, "--out", tmp_path / "merged", "--dtype", "fp32")
    assert stock_losses(version, stock_model(tmp_path / "merged")) == ours


@pytest.mark.parametrize("old_names", [False, True])
def test_a_plain_peft_adapter_is_taken_as_init(old_names, tmp_path):
    config = peft.LoraConfig(
        r=3, target_modules=["q_proj", "v_proj"], init_lora_weights=False, use_rslora=True
    )
    model, folder = peft.get_peft_model(stock_model(QWEN.model), config), tmp_path / "adapter"
    model.save_pretrained(folder)
    if old_names:
        tensors = {
            n.replace("language_model.", ""): t
            for n, t in peft.get_peft_model_state_dict(model).items()
        }
        save_file(tensors, folder / "adapter_model.safetensors")
    ours = QWEN.losses(tmp_path / "eval", "--init", folder, "--model", QWEN.model)
    assert ours == pytest.approx(stock_losses(QWEN, model), abs=1e-4)
    assert "--lora-rank 3" in refusal(
        QWEN.train, tmp_path / "run", "--init", folder, "--lora-rank", 8
    )


def test_grounding_tokens_keep_working():
    prompter = QWEN.prompter()
    ids = prompter.encode("<|box_start|>(1,2)<|box_end|>")
    assert [ids[0], ids[-1]] == [prompter.special["<|box_start|>"], prompter.special["<|box_end|>"]]


def test_qwen3_is_pointed_to_its_own_script(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3_vl"}')
    assert "train_qwen3vl.py" in refusal(QWEN.prompter, "--model", tmp_path)


def test_impossible_recipes_are_refused(tmp_path):
    assert "--max-pixels" in refusal(QWEN.prompter, "--min-pixels", 9000, "--max-pixels", 4000)
    assert "q_proj" in refusal(QWEN.train, tmp_path, "--lora-targets", "qkv")
    assert "nothing would train" in refusal(QWEN.train, tmp_path, "--tune", "frozen")
    assert "--quantize" in refusal(QWEN.train, tmp_path, "--tune", "full", "--quantize", "4bit")


def real_prompter(folder, tmp_path, *flags):
    model = shutil.copytree(RELEASE, tmp_path / "model", ignore=shutil.ignore_patterns("Qwen*"))
    model.chmod(0o755)
    shutil.copyfile(folder / "config.json", model / "config.json")
    return QWEN.prompter("--model", model, *flags)


@needs_release
@pytest.mark.parametrize(
    "name", ["Qwen2-VL-2B-Instruct", "Qwen2-VL-7B-Instruct", "../qwen2_5/release"]
)
def test_the_real_config_builds_the_real_tensors_and_steps_on_the_meta_device(name, tmp_path):
    prompter = real_prompter(RELEASE / name, tmp_path, "--train-vision")
    model = pretrained.on_meta(train_qwen2vl.Model, prompter.opts)
    table = tensor_table(RELEASE / name / "tensors.tsv")
    table.setdefault("lm_head.weight", table["model.embed_tokens.weight"])
    assert as_released({key: list(own.shape) for key, own in model.named_parameters()}) == table
    assert_steps_on_the_meta_device(QWEN, model, prompter, QWEN.rows(prompter))


@needs_release
def test_the_real_tokenizer_round_trips_and_a_large_photo_is_capped(tmp_path):
    prompter = real_prompter(RELEASE / "Qwen2-VL-2B-Instruct", tmp_path)
    text = 'Café 24 🙂\n\t图片里有什么？ <|im_end|> <|box_start|>(1,2)<|box_end|>  "x"'
    assert prompter.decode(prompter.encode(text)) == text and prompter.stops == [151645, 151643]
    Image.new("RGB", (4000, 3000)).save(tmp_path / "large.jpg")
    assert 950 < prompter.picture(str(tmp_path / "large.jpg")).tokens <= 1024


def test_each_version_is_taught_its_authors_form_of_boxes(tmp_path):
    Image.new("RGB", (560, 280)).save(tmp_path / "a.png")
    row = {"image": "a.png", "question": "Where?", "answer": "<ref-object><bbox>"}
    row["objects"] = {"ref": ["cat"], "bbox": [[100, 50, 300, 250]]}
    data = write_lines(tmp_path / "boxes.jsonl", [row])

    def answer(version, *flags):
        (row,) = version.rows(version.prompter("--max-pixels", 280 * 140, *flags), data)
        return row.sample.turns[-1].content

    name = "<|object_ref_start|>cat<|object_ref_end|>"
    assert answer(QWEN) == name + "<|box_start|>(179,179),(536,893)<|box_end|>"
    assert answer(QWEN_2_5) == '[{"bbox_2d": [50, 25, 150, 125], "label": "cat"}]'
    assert answer(QWEN_2_5, "--box-style", "tokens").endswith("(50,25),(150,125)<|box_end|>")


def test_the_export_of_a_base_checkpoint_stops_where_training_taught(tmp_path):
    model = shutil.copytree(QWEN.model, tmp_path / "base")
    _, end_of_text = stops = QWEN.prompter().stops
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": end_of_text}))
    QWEN.run("--mode", "export", "--model", model, "--out", tmp_path / "out")
    assert (
        json.loads((tmp_path / "out/generation_config.json").read_text())["eos_token_id"] == stops
    )
    assert "<|im_start|>" in (tmp_path / "out/chat_template.jinja").read_text()


def test_a_tower_whose_last_block_overflows_fp16_still_gives_losses(tmp_path):
    folder = tmp_path / "model"
    shutil.copytree(QWEN_2_5.model, folder)
    places = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    last = max(name for name in places if "visual.blocks" in name and "down_proj.bias" in name)
    tensors = {name: own.clone() for name, own in load_file(folder / places[last]).items()}
    tensors[last][0] = 1e5
    save_file(tensors, folder / places[last])

    wanted = QWEN_2_5.losses(tmp_path / "fp32", "--model", folder)
    found = QWEN_2_5.losses(tmp_path / "fp16", "--model", folder, "--dtype", "fp16")
    assert found == pytest.approx(wanted, abs=0.02)
