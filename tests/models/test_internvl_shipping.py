"""InternVL's exports and adapters in stock transformers and peft, and theirs in vltune."""

import json
import re
import shutil

import peft
import pytest
import torch
import transformers
from harness import INTERNVL, lines, refusal, write_lines
from PIL import Image
from safetensors.torch import load_file, save_file
from test_internvl import FAMILIES, edited, small_text_model, small_tower

import train_internvl
from vltune.data.images import standardise
from vltune.tree import packing
from vltune.tree.answers import Generation

SCRIPT = FAMILIES["qwen2"]
Stock = transformers.InternVLForConditionalGeneration
LARGE_TOWER = {"use_qk_norm": True, "norm_type": "rms_norm", "attention_bias": False}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}


def hf_layout(folder, kind="qwen2", tower=None, tied=False):
    """A small random model, as transformers saves it."""
    torch.manual_seed(0)
    sizes = {"intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"model_type": kind, "hidden_size": 32, "num_key_value_heads": 1}
    text |= {"vocab_size": 640, "head_dim": 16} | (EXPERTS if "moe" in kind else {})
    vision = sizes | {"hidden_size": 16, "image_size": 56, "attention_bias": True} | (tower or {})
    tags = {"start_image_token": "<img>", "end_image_token": "</img>", "video_token": "<video>"}
    tags["context_image_token"] = "<IMG_CONTEXT>"
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        SCRIPT.model, config=transformers.Qwen2Config(), extra_special_tokens=tags
    )
    config = transformers.InternVLConfig(
        text_config=text,
        vision_config=vision,
        tie_word_embeddings=tied,
        image_token_id=tokenizer.context_image_token_id,
    )
    model = Stock(config)
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def original_layout(hf, folder):
    """The same model under the authors' names, for a decoder that they take from transformers."""
    shutil.copytree(hf, folder)
    names = {
        "vision_tower.encoder.layer": "vision_model.encoder.layers",
        "vision_tower": "vision_model",
        "cls_token": "class_embedding",
        "position_embeddings": "position_embedding",
        "patch_embeddings.projection": "patch_embedding",
        ".attention.projection_layer": ".attn.proj",
        ".attention.": ".attn.",
        "layernorm_before": "norm1",
        "layernorm_after": "norm2",
        "lambda_": "ls",
        "multi_modal_projector.layer_norm": "mlp1.0",
        "multi_modal_projector.linear_1": "mlp1.1",
        "multi_modal_projector.linear_2": "mlp1.3",
    }
    tensors = {}
    for name, tensor in load_file(hf / "model.safetensors").items():
        name = train_internvl.Model.current_name(name)
        for theirs, authors in names.items():
            name = name.replace(theirs, authors)
        tensors[name] = tensor
    for name in [name for name in tensors if ".attn.q_proj" in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{x}_proj")) for x in "qkv"]
        tensors[name.replace("q_proj", "qkv")] = torch.cat(parts)
    save_file(tensors, folder / "model.safetensors")

    config = json.loads((hf / "config.json").read_text())
    vision = config["vision_config"] | {"image_size": 56, "patch_size": 14}
    vision |= {
        "qk_normalization": vision.pop("use_qk_norm"),
        "qkv_bias": vision.pop("attention_bias"),
    }
    config = {"llm_config": config["text_config"], "vision_config": vision}
    config |= {"model_type": "internvl_chat", "template": "internvl2_5"}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def stock_losses(model, folder):
    """Of the fixture's rows, from our ids and tiles."""
    prompter = SCRIPT.prompter("--model", folder)
    losses = []
    for row in SCRIPT.rows(prompter):
        ids = torch.tensor([row.ids])
        inputs = {"input_ids": ids.where(ids >= 0, prompter.special["<IMG_CONTEXT>"])}
        if row.pictures:
            tiles = torch.cat([picture.pixels for picture in row.pictures])
            statistics = [train_internvl.PIXELS[name] for name in ("mean", "std")]
            inputs["pixel_values"] = standardise(tiles, *statistics)
        with torch.no_grad():
            losses.append(model.eval()(**inputs, labels=torch.tensor([row.labels])).loss.item())
    return pytest.approx(losses, abs=1e-4)


def exported(script, folder, *flags):
    script.run("--mode", "export", *flags, "--out", folder, "--dtype", "fp32")
    return folder


def assert_same_results(script, run, export, tmp_path):
    trained = script.evaluate(tmp_path / "a", "--init", run, "--max-new-tokens", 3)
    shipped = script.evaluate(tmp_path / "b", "--model", export, "--max-new-tokens", 3)
    assert [row["prediction"] for row in shipped] == [row["prediction"] for row in trained]
    losses = [row["loss"] for row in trained]
    assert [row["loss"] for row in shipped] == pytest.approx(losses, abs=1e-4)


# ------------------------------------------------------------------------ 3.5, and the larger tower


@pytest.mark.parametrize(("kind", "tower"), [("qwen3", LARGE_TOWER), ("qwen3_moe", None)])
def test_newer_designs_match_stock_transformers_in_both_layouts(kind, tower, tmp_path):
    hf = hf_layout(tmp_path / "hf", kind, tower)
    wanted = stock_losses(Stock.from_pretrained(hf), hf)
    assert SCRIPT.losses(tmp_path / "a", "--model", hf) == wanted
    assert SCRIPT.losses(tmp_path / "b", "--model", original_layout(hf, tmp_path / "o")) == wanted


@pytest.mark.parametrize("tune", ["lora", "full"])
def test_a_mixture_of_experts_exports_whole(tune, tmp_path):
    model = original_layout(hf_layout(tmp_path / "hf", "qwen3_moe", LARGE_TOWER), tmp_path / "o")
    run = SCRIPT.train(tmp_path / "run", "--model", model, "--tune", tune, "--train-vision")
    assert_same_results(SCRIPT, run, exported(SCRIPT, tmp_path / "out", "--init", run), tmp_path)


# ------------------------------------------------------------------------------------------ exports


@pytest.mark.parametrize(
    "flags",
    [
        ("--image-size", 56, "--max-tiles", 8, "--system", "Be brief.", "--train-vision"),
        ("--template", "plain", "--image-size", 140, "--max-tiles", 1),
        ("--pool", "--system", ""),
    ],
    ids=["tiles and system", "template", "pool"],
)
def test_an_export_without_flags_is_the_run(flags, tmp_path, capsys):
    run = INTERNVL.train(tmp_path / "run", *flags, "--max-steps", 1)
    export = exported(INTERNVL, tmp_path / "out", "--init", run)
    assert ("cannot load" in capsys.readouterr().out) == ("--train-vision" not in flags)
    assert_same_results(INTERNVL, run, export, tmp_path)

    # What the authors' code and vLLM read.
    opts, config = (json.loads((own / "config.json").read_text()) for own in (run, export))
    assert config["force_image_size"] == config["vision_config"]["image_size"] == opts["image_size"]
    assert (config["max_dynamic_patch"], config["template"]) == (
        opts["max_tiles"],
        opts["template"],
    )


def test_an_hf_export_is_the_run_in_stock_transformers(captions, tmp_path):
    pytest.importorskip("torchvision", reason="AutoProcessor needs torchvision")
    hf = hf_layout(tmp_path / "hf", tied=True)
    settings = {
        "image_processor_type": "GotOcr2ImageProcessor",
        "size": {"height": 56, "width": 56},
    }
    (hf / "preprocessor_config.json").write_text(json.dumps(settings))
    video = settings | {"video_processor_type": "InternVLVideoProcessor"}
    (hf / "video_preprocessor_config.json").write_text(json.dumps(video))

    data = write_lines(captions, [{"image": "3.png", "question": "What?", "answer": "a box"}])
    flags = ("--model", hf, "--tune", "full", "--train-vision", "--val-data", data)
    flags += ("--image-size", 28, "--max-tiles", 8, "--system", 'Say "{{ it }}".')
    run = SCRIPT.train(tmp_path / "run", *flags, "--lr", 1e-2, "--max-steps", 15, data=data)
    (ours,) = lines(run / "predictions.jsonl")
    export = exported(SCRIPT, tmp_path / "out", "--init", run)

    processor = transformers.AutoProcessor.from_pretrained(export)
    pil = transformers.AutoImageProcessor.from_pretrained(export, backend="pil")
    processor.image_processor = pil  # torchvision's resizing rounds otherwise
    model = transformers.AutoModelForImageTextToText.from_pretrained(export)
    content = [{"type": "image"}, {"type": "text", "text": "What?"}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    image = Image.open(tmp_path / "3.png")
    prompt = processor(images=image, text=text, return_tensors="pt")
    length = prompt["input_ids"].shape[1]
    said = model.generate(**prompt, max_new_tokens=12)[0, length:]
    assert processor.decode(said) == ours["prediction"] + "<|im_end|>" == "a box<|im_end|>"

    whole = processor(images=image, text=text + "a box<|im_end|>", return_tensors="pt")
    labels = whole["input_ids"].clone()
    labels[:, :length] = packing.IGNORE
    assert model(**whole, labels=labels).loss.item() == pytest.approx(ours["loss"], abs=1e-4)


def halves(tmp_path):
    tower = small_tower("dinov2", tmp_path / "tower")
    return "--vision-model", tower, "--text-model", small_text_model("llama", tmp_path / "text")


def test_a_joined_export_claims_no_type_that_transformers_has(tmp_path, capsys):
    run = INTERNVL.train(tmp_path / "run", *halves(tmp_path), "--max-steps", 1)
    export = exported(INTERNVL, tmp_path / "out", "--init", run)
    assert "other software cannot load" in capsys.readouterr().out
    with pytest.raises(ValueError, match="vltune_joined"):
        transformers.AutoConfig.from_pretrained(export)


# ----------------------------------------------------------------------------------------- adapters


def test_our_adapter_loads_whole_in_peft(tmp_path):
    hf = hf_layout(tmp_path / "hf")
    flags = ("--model", hf, "--train-projector", "--train-vision", "--lr", 1e-2)
    run = SCRIPT.train(tmp_path / "run", *flags)
    theirs = peft.PeftModel.from_pretrained(Stock.from_pretrained(hf), run / "weights")
    assert SCRIPT.losses(tmp_path / "a", "--init", run) == stock_losses(theirs, hf)


def test_an_adapter_that_peft_could_not_load_is_no_peft_folder(tmp_path):
    run = SCRIPT.train(tmp_path / "run", "--max-steps", 1)
    assert not list((run / "weights").glob("adapter_*"))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "up_proj", "linear_1", "projection"], "use_dora": True},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["up_proj"], "modules_to_save": ["lm_head", "multi_modal_projector"]},
    ],
    ids=["DoRA in every part", "tied ends", "saved modules"],
)
def test_pefts_adapters_give_pefts_losses_and_export(settings, tmp_path):
    hf = hf_layout(tmp_path / "hf", tied=True)
    theirs = peft.get_peft_model(Stock.from_pretrained(hf), peft.LoraConfig(r=2, **settings))
    for weight in theirs.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    theirs.save_pretrained(tmp_path / "adapter")

    wanted = stock_losses(theirs, hf)
    flags = ("--model", hf, "--init", tmp_path / "adapter")
    assert SCRIPT.losses(tmp_path / "a", *flags) == wanted
    export = exported(SCRIPT, tmp_path / "out", *flags)
    assert SCRIPT.losses(tmp_path / "b", "--model", export) == wanted
    assert stock_losses(Stock.from_pretrained(export), export).expected == wanted


# ---------------------------------------------------------------------------------- others' folders


def test_a_checkpoint_with_unmerged_lora_is_refused_with_the_cure(tmp_path):
    model = edited(FAMILIES["internlm2"].model, tmp_path / "model", use_llm_lora=4)
    tensors = {name: t.clone() for name, t in load_file(model / "model.safetensors").items()}
    layer = "language_model.base_model.model.model.layers.0.attention.wqkv"
    tensors[f"{layer}.lora_A.default.weight"] = torch.zeros(4, 60)
    save_file(tensors, model / "model.safetensors")
    assert "unmerged LoRA" in refusal(INTERNVL.losses, tmp_path / "a", "--model", model)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_missing_tokenizer_is_named(family, tmp_path):
    model = edited(FAMILIES[family].model, tmp_path / "model")
    for file in model.iterdir():
        if re.match("tokenizer|vocab|merges", file.name):
            file.unlink()
    assert re.search(
        "tokenizer.*from the original model", refusal(INTERNVL.prompter, "--model", model)
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_a_token_that_a_user_added_stays_whole_and_is_shown(family, tmp_path):
    model = edited(FAMILIES[family].model, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    number = config["llm_config"]["vocab_size"]
    listing = json.loads((model / "tokenizer_config.json").read_text())
    listing["added_tokens_decoder"][str(number)] = {"content": "<|cell|>", "special": True}
    (model / "tokenizer_config.json").write_text(json.dumps(listing))
    assert "resize_token_embeddings" in refusal(INTERNVL.prompter, "--model", model)

    config["llm_config"]["vocab_size"] += 1
    (model / "config.json").write_text(json.dumps(config))
    prompter = INTERNVL.prompter("--model", model)
    ids = prompter.encode("a<|cell|>b")
    assert number in ids and number not in prompter.reserved
    assert prompter.decode(ids) == "a<|cell|>b"


def test_a_tokenizer_saved_again_by_transformers_gives_the_same_ids(tmp_path):
    model = edited(SCRIPT.model, tmp_path / "model")
    SCRIPT.prompter().tokenizer.save_pretrained(model)
    again, released = (
        SCRIPT.rows(SCRIPT.prompter("--model", own)) for own in (model, SCRIPT.model)
    )
    assert [row.ids for row in again] == [row.ids for row in released]


# -------------------------------------------------------------------------------------------- boxes


def test_boxes_go_in_as_thousandths_and_come_back_as_pixels(captions, monkeypatch):
    objects = {"ref": ["cat"], "bbox": [[6, 12, 30, 60], [0, 0, 15, 3]]}  # in 60 x 60
    record = {"image": "0.png", "question": "Where?", "answer": "<ref-object><bbox><bbox>"}
    prompter = INTERNVL.prompter()
    (row,) = INTERNVL.rows(prompter, write_lines(captions, [record | {"objects": objects}]))
    ids = row.ids[row.prompt_length :]
    text = "<ref>cat</ref><box>[[100, 200, 500, 1000], [0, 0, 250, 50]]</box>"
    assert prompter.decode(ids) == text + "<|end|>" and prompter.special["<box>"] in ids

    answer = Generation(row.sample, (), len(ids), seed=0)
    answer.extend(ids[:-1])
    reply = prompter.reply(row.sample, answer)
    assert reply == text and reply.boxes == objects["bbox"]
