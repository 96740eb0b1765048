"""What you trained is what you ship: exports and adapters, out to other software and in from it."""

import errno
import os
import shutil

import peft
import pytest
import torch
import transformers
from harness import (
    BLIP_1,
    BLIP_2,
    QWEN,
    QWEN_3,
    QWEN_3_5,
    VISUALGLM,
    XCOMPOSER,
    lines,
    refusal,
    weights,
    write_lines,
)
from PIL import Image
from safetensors.torch import save_file
from test_blip2 import small_t5
from test_internvl import edited, small_text_model
from test_internvl_shipping import assert_same_results, exported
from test_qwen2vl import QWEN_2_5, stock_losses, stock_model

from vltune.tree import packing

SYSTEM = ("--system", 'Say "{{ it }}".')
QWENS = {"2": QWEN, "2.5": QWEN_2_5, "3": QWEN_3, "3.5": QWEN_3_5}
each_qwen = pytest.mark.parametrize("qwen", QWENS.values(), ids=QWENS)

# ------------------------------------------------------------ an export, given no flags, is the run

SHAPING = {  # InternVL's are in test_internvl_shipping.py
    "qwen2vl": (QWEN, "--max-pixels", 3136, *SYSTEM, "--prompt", "Well?"),
    "qwen2.5 full": (QWEN_2_5, "--min-pixels", 20000, "--tune", "full", "--system", ""),
    "qwen3vl": (QWEN_3, "--max-pixels", 4096, *SYSTEM),
    "qwen3.5": (QWEN_3_5, "--thinking", "--train-vision"),
    "blip2-1": (BLIP_1, "--image-size", 42, "--max-length", 6),
    "blip2-2": (BLIP_2, "--image-size", 42, "--prompt", "Well?", "--train-vision"),
    "visualglm": (VISUALGLM, *SYSTEM, "--tune", "full", "--prompt", "Well?"),
    "xcomposer": (XCOMPOSER, "--image-size", 42, "--pad-square", *SYSTEM, "--train-vision"),
    "xcomposer crossed": (XCOMPOSER, "--vision-cross", "--tune", "plora"),
}


@pytest.mark.parametrize("name", SHAPING)
def test_an_export_without_flags_has_the_runs_losses_and_answers(name, captions, tmp_path):
    script, *flags = SHAPING[name]
    run = script.train(tmp_path / "run", *flags, "--val-data", captions, data=captions)
    export = exported(script, tmp_path / "out", "--init", run)
    shipped = script.evaluate(tmp_path / "eval", "--model", export, data=captions)
    for ours, theirs in zip(lines(run / "predictions.jsonl"), shipped, strict=True):
        assert theirs["loss"] == pytest.approx(ours["loss"], abs=1e-4)
        assert theirs["prediction"] == ours["prediction"]

    card = (export / "README.md").read_text()
    assert "--prompt" in card and "after step 3" in card


def test_a_system_prompt_that_all_rows_share_travels(chat, captions, tmp_path):
    rows = [row | {"system": "Be brief."} for row in lines(captions)]
    data = write_lines(tmp_path / "system.jsonl", rows)
    run = chat.train(tmp_path / "run", "--val-data", data, "--max-new-tokens", 0, data=data)
    logged = [row["loss"] for row in lines(run / "predictions.jsonl")]
    export = exported(chat, tmp_path / "out", "--init", run)
    for source in (("--init", run), ("--model", export)):
        assert chat.losses(tmp_path, *source, data=captions) == pytest.approx(logged, abs=1e-4)


def assert_stock_gives(ours, export, prompt, answer, image):
    """Through AutoProcessor, with no setting of ours. `prompt` takes the processor."""
    pytest.importorskip("torchvision", reason="AutoProcessor needs torchvision")
    processor = transformers.AutoProcessor.from_pretrained(export)
    pil = transformers.AutoImageProcessor.from_pretrained(export, backend="pil")
    processor.image_processor = pil  # torchvision's resizing rounds otherwise
    model = transformers.AutoModelForImageTextToText.from_pretrained(export)
    text = prompt(processor)
    inputs = processor(images=Image.open(image), text=text, return_tensors="pt")
    length = inputs["input_ids"].shape[1]
    is_t5 = model.config.text_config.is_encoder_decoder

    said = model.generate(**inputs, max_new_tokens=12)[0, 0 if is_t5 else length :]
    assert processor.decode(said, skip_special_tokens=True).strip() == ours["prediction"]
    assert len(said) < 12  # it stopped by itself

    if is_t5:
        ids = processor.tokenizer(answer, add_special_tokens=False)["input_ids"]
        labels = torch.tensor([[*ids, processor.tokenizer.eos_token_id]])
    else:
        inputs = processor(images=Image.open(image), text=text + answer, return_tensors="pt")
        labels = inputs["input_ids"].clone()
        labels[:, :length] = packing.IGNORE
    assert model(**inputs, labels=labels).loss.item() == pytest.approx(ours["loss"], abs=1e-4)


def overfit(script, captions, folder, *flags):
    """A run that has learnt one row by heart, its line of predictions.jsonl, and its export."""
    data = write_lines(captions, [{"image": "3.png", "question": "What?", "answer": "a box"}])
    flags += ("--tune", "full", "--lr", 1e-2, "--max-steps", 20, "--val-data", data)
    run = script.train(folder / "run", *flags, data=data)
    (line,) = lines(run / "predictions.jsonl")
    return line, exported(script, folder / "out", "--init", run)


@each_qwen
def test_a_qwen_export_is_the_run_in_stock_transformers(qwen, captions, tmp_path):
    def prompt(processor):
        content = [{"type": "image"}, {"type": "text", "text": "What?"}]
        chat = [{"role": "user", "content": content}]
        return processor.apply_chat_template(chat, add_generation_prompt=True)

    line, export = overfit(qwen, captions, tmp_path, "--min-pixels", 30000, *SYSTEM)
    assert_stock_gives(line, export, prompt, "a box<|im_end|>\n", tmp_path / "3.png")


@pytest.mark.parametrize("language", ["released", "opt", "llama", "t5"])
def test_a_blip2_export_is_the_run_in_stock_transformers(language, captions, tmp_path):
    flags, end = ("--image-size", 42), "\n"
    if language != "released":
        folder = tmp_path / "text"
        text = small_t5(folder) if language == "t5" else small_text_model(language, folder)
        flags += ("--stage", 2, "--model", BLIP_1.model, "--text-model", text)
        if language != "opt":
            end = (
                ""
                if language == "t5"
                else transformers.AutoTokenizer.from_pretrained(text).eos_token
            )
    line, export = overfit(BLIP_2, captions, tmp_path, *flags)
    prompt = "Question: What? Answer:"
    assert_stock_gives(line, export, lambda _: prompt, f" a box{end}", tmp_path / "3.png")


# ------------------------------------------------------------------------------ an export is strict


def test_a_trained_tensor_without_a_place_is_named(script, tmp_path):
    run = script.train(tmp_path / "run")
    tensors = {name: tensor.clone() for name, tensor in weights(run).items()}
    save_file(tensors | {"stray.weight": torch.zeros(1)}, next(run.glob("weights/*.safetensors")))
    assert "stray.weight" in refusal(exported, script, tmp_path / "out", "--init", run)
    assert sorted(os.listdir(tmp_path)) == ["run"]


def test_an_export_goes_through_a_link_whole_or_not_at_all(script, tmp_path, monkeypatch):
    def full(_file):
        raise OSError(errno.ENOSPC, "No space left on device")

    run = script.train(tmp_path / "run", "--max-steps", 1)
    (tmp_path / "volume").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "volume")
    with monkeypatch.context() as patches:
        patches.setattr(os, "fsync", full)
        assert "disk is full" in refusal(exported, script, tmp_path / "link", "--init", run)
    assert os.listdir(tmp_path / "volume") == []
    exported(script, tmp_path / "link", "--init", run)
    assert_same_results(script, run, tmp_path / "volume", tmp_path)


# ----------------------------------------------------------------------------- our adapters in peft


@each_qwen
def test_an_adapter_names_its_base_model(qwen, tmp_path):
    run = qwen.train(tmp_path / "run")
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        run / "weights", dtype="float32"
    )
    ours = qwen.losses(tmp_path / "eval", "--init", run)
    assert stock_losses(qwen, model) == pytest.approx(ours, abs=1e-4)


def test_peft_loads_the_whole_of_a_blip2_adapter_or_is_not_offered_it(tmp_path):
    stock = transformers.Blip2ForConditionalGeneration
    for name, flags in {"lora": ("--no-train-projector",), "all": ()}.items():
        run = BLIP_2.train(tmp_path / name, *flags)
        if name == "all" and not (run / "weights/adapter_config.json").exists():
            continue
        adapted = peft.PeftModel.from_pretrained(stock_model(BLIP_2.model), run / "weights")
        merged = stock.from_pretrained(exported(BLIP_2, run / "out", "--init", run))
        torch.testing.assert_close(adapted.merge_and_unload().state_dict(), merged.state_dict())


# ----------------------------------------------------------------------- other people's checkpoints


@pytest.mark.parametrize("qwen", [QWEN, QWEN_3], ids=["2", "3"])
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "down_proj"], "use_dora": True},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["proj"]},  # the tower's attention, and its patch embedding
        {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens"]},
        {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "merger"]},
        {
            "target_modules": "all-linear",
            "rank_pattern": {"k_proj": 5},
            "alpha_pattern": {"k_proj": 1},
        },
    ],
    ids=["dora", "tables", "patches", "saved embeddings", "saved head", "patterns"],
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_pefts_adapters_give_pefts_losses_and_export(qwen, settings, tmp_path):
    torch.manual_seed(0)
    model = peft.get_peft_model(stock_model(qwen.model), peft.LoraConfig(r=2, **settings))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    model.save_pretrained(tmp_path / "adapter")
    theirs = pytest.approx(stock_losses(qwen, model), abs=1e-4)

    flags = ("--init", tmp_path / "adapter", "--model", qwen.model)
    assert qwen.losses(tmp_path / "a", *flags) == theirs
    assert (
        qwen.losses(tmp_path / "b", "--model", exported(qwen, tmp_path / "out", *flags)) == theirs
    )


def test_an_adapters_file_is_read_with_the_config_beside_it(tmp_path):
    run = QWEN.train(tmp_path / "run", "--lora-alpha", 16)
    file = run / "weights/adapter_model.safetensors"
    assert QWEN.losses(tmp_path, "--init", file) == QWEN.losses(tmp_path, "--init", run)


@pytest.mark.parametrize("stock", [QWEN, QWEN_3_5, BLIP_2], ids=["qwen2vl", "qwen3.5", "blip2"])
def test_a_folder_saved_again_by_transformers_gives_the_same_losses(stock, tmp_path):
    pytest.importorskip("torchvision", reason="AutoProcessor needs torchvision")
    stock_model(stock.model).save_pretrained(tmp_path / "again")
    transformers.AutoProcessor.from_pretrained(stock.model).save_pretrained(tmp_path / "again")
    again = stock.losses(tmp_path / "a", "--model", tmp_path / "again")
    assert again == pytest.approx(stock.losses(tmp_path / "b"), abs=1e-4)


@pytest.mark.parametrize("method", ["awq", "bitsandbytes"])
def test_a_stored_quantised_checkpoint_is_refused_with_the_cure(script, method, tmp_path):
    model = edited(script.model, tmp_path / "model", quantization_config={"quant_method": method})
    message = refusal(script.train, tmp_path / "run", "--model", model)
    assert method in message.lower() and "--quantize" in message


def test_a_missing_tokenizer_is_an_error(script, tmp_path):
    ignore = shutil.ignore_patterns("tokenizer*", "vocab*", "merges*", "*.model")
    model = shutil.copytree(script.model, tmp_path / "model", ignore=ignore)
    assert "tokenizer" in refusal(script.train, tmp_path / "run", "--model", model)


def test_a_tokenizer_that_loads_empty_is_an_error(tmp_path):
    """Qwen3.5's class reads only tokenizer.json, and says nothing if it finds the older files."""
    ignore = shutil.ignore_patterns("tokenizer.json")
    model = shutil.copytree(QWEN_3_5.model, tmp_path / "model", ignore=ignore)
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(QWEN.model / name, model)
    try:
        encoded = QWEN_3_5.prompter("--model", model).encode("a red circle")
    except SystemExit as refused:
        assert "tokenizer" in refused.code
    else:
        assert encoded


def with_tokens(script, folder, tokens):
    shutil.copytree(script.model, folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.mark.parametrize("stock", [QWEN, QWEN_3, BLIP_2], ids=["qwen2vl", "qwen3vl", "blip2"])
def test_a_token_that_a_user_added_stays_whole_and_is_shown(stock, captions, tmp_path):
    folder = tmp_path / "model"
    tokenizer = with_tokens(stock, folder, [f"<defect{i}>" for i in range(200)])
    assert "resize_token_embeddings" in refusal(stock.train, tmp_path / "a", "--model", folder)

    for file in folder.glob("model*"):
        file.unlink()
    model = stock_model(stock.model)
    model.resize_token_embeddings(len(tokenizer))
    model.save_pretrained(folder)
    data = write_lines(captions, [{"image": "0.png", "question": "?", "answer": "<defect7>"}])
    flags = ("--model", folder, "--tune", "full", "--lr", 1e-2, "--max-steps", 20)
    run = stock.train(tmp_path / "run", *flags, "--val-data", data, data=data)
    (line,) = lines(run / "predictions.jsonl")
    assert (line["prediction"], line["tokens"]) == ("<defect7>", 3)
