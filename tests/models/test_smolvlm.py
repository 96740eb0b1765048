"""train_smolvlm.py against transformers' own processor and model."""

import json
import os
import random
import re
import subprocess
import sys

import pytest
import torch
import transformers
from harness import (
    SMOLVLM,
    assert_matches_reference,
    lines,
    read_json,
    refusal,
    write_lines,
)
from PIL import Image

import train_smolvlm
from tools import random_model
from vltune import files
from vltune.model import pretrained
from vltune.tree.packing import IGNORE

RELEASE = train_smolvlm.Options.model


def stock_processor(folder, **size):
    """With Pillow's resizing, which is the authors'. torchvision's rounds otherwise."""
    images = transformers.Idefics3ImageProcessorPil.from_pretrained(folder, **size)
    return transformers.Idefics3Processor.from_pretrained(folder, image_processor=images)


def as_parts(message):
    """A message in transformers' form. The newline after a marker is no part of the text."""
    pieces = re.split("(<image>)\n?", message["content"])
    parts = [
        {"type": "image"} if own == "<image>" else {"type": "text", "text": own} for own in pieces
    ]
    return message | {"content": [part for part in parts if part.get("text") != ""]}


def remember_last(tower):
    """A row's loss and its answer need the same tiles, and a real one takes seconds."""
    forward, last = tower.forward, {}

    def remembering(pixel_values, **how):
        if not (last and torch.equal(last["pixels"], pixel_values)):
            last.update(pixels=pixel_values, output=forward(pixel_values, **how))
        return last["output"]

    tower.forward = remembering


@torch.no_grad()
def reference(folder, data, edge=None, template=train_smolvlm.CHAT_TEMPLATE):
    """What transformers computes on each row. With no `template`, by the checkpoint's own."""
    processor = stock_processor(folder, **({"size": {"longest_edge": edge}} if edge else {}))
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    remember_last(model.model.vision_model)
    stop = processor.tokenizer.convert_tokens_to_ids("<end_of_utterance>")

    def encoded(row, turns, is_prompt=False):
        chat = [as_parts(message) for message in row["messages"][:turns]]
        text = processor.apply_chat_template(
            chat, chat_template=template, add_generation_prompt=is_prompt
        )
        images = [Image.open(data.parent / name) for name in row["images"][: text.count("<image>")]]
        return processor(text=text, images=images or None, return_tensors="pt")

    samples = []
    for row in lines(data):
        turns = len(row["messages"])
        inputs = encoded(row, turns)
        labels = torch.full_like(inputs["input_ids"], IGNORE)
        for turn, message in enumerate(row["messages"]):
            if message["role"] == "assistant":  # up to the newline after its end token
                start = encoded(row, turn, is_prompt=True)["input_ids"].shape[1]
                end = encoded(row, turn + 1)["input_ids"].shape[1] - 1
                labels[:, start:end] = inputs["input_ids"][:, start:end]

        prompt = encoded(row, turns - 1, is_prompt=True)
        said = model.generate(**prompt, max_new_tokens=12, do_sample=False, eos_token_id=stop)
        said = said[0, prompt["input_ids"].shape[1] :].tolist()
        samples.append(
            {
                "input_ids": inputs["input_ids"][0].tolist(),
                "labels": labels[0].tolist(),
                "n_supervised": int((labels != IGNORE).sum()),
                "loss": model(**inputs, labels=labels).loss.item(),
                "greedy_ids": said,
                "greedy_text": processor.decode(said, skip_special_tokens=True),
            }
        )
    return {"samples": samples}


def assert_is_transformers(folder, edge, out):
    slot = read_json(folder / "config.json")["image_token_id"]
    expected = reference(folder, SMOLVLM.samples, edge)
    flags = ("--model", folder, "--longest-edge", edge)
    assert_matches_reference(SMOLVLM, expected, out, *flags, slot=slot)


# -------------------------------------------------------------------------------------- the numbers


@pytest.mark.parametrize("edge", [32, 128, 70], ids=["whole", "tiled", "no whole tiles"])
def test_ids_losses_and_answers_are_those_of_transformers(edge, tmp_path):
    assert_is_transformers(SMOLVLM.model, edge, tmp_path)


@pytest.mark.reference
def test_the_stored_losses_that_a_gpu_is_held_to_are_these_too(tmp_path):
    stored = [own["loss"] for own in read_json(SMOLVLM.folder / "expected.json")["samples"]]
    assert SMOLVLM.losses(tmp_path) == pytest.approx(stored, abs=1e-4)


def test_a_checkpoint_like_the_large_ones_is_too(tmp_path):
    """Patches leave a margin, three to a side make a token, and a tile's tags are plain text."""
    tower = {"image_size": 44, "patch_size": 7}
    folder = random_model.write(
        "smolvlm", tmp_path / "model", [SMOLVLM.samples], vision_config=tower, scale_factor=3
    )
    for file in folder.glob("tokenizer*.json"):
        text = re.sub(r"<row_(\d)_col_", r"<reserved_special_token_\1", file.read_text("utf-8"))
        file.write_text(text.replace("<global-img>", "<reserved_special_token_0>"), "utf-8")

    config = read_json(folder / "config.json") | {"model_type": "smolvlm"}
    config["vision_config"]["model_type"] = "smolvlm_vision"
    files.write_json(folder / "config.json", config)
    assert_is_transformers(folder, 88, tmp_path / "eval")


def test_the_tiles_are_the_processors_at_any_size():
    rng = random.Random(0)
    prompter, stock = SMOLVLM.prompter(), stock_processor(SMOLVLM.model).image_processor
    for _ in range(150):
        size = rng.choice([1, 33, 64, rng.randint(1, 300)]), rng.randint(1, 300)
        image = Image.frombytes("RGB", size, rng.randbytes(3 * size[0] * size[1]))
        edge = prompter.opts.longest_edge = rng.choice([32, 64, 96, rng.randint(8, 160)])
        grid = prompter.grid(*size)

        plain = {"do_normalize": False, "do_rescale": False, "return_row_col_info": True}
        theirs = stock(image, size={"longest_edge": edge}, return_tensors="pt", **plain)
        assert (grid.rows, grid.columns) == (theirs["rows"][0][0], theirs["cols"][0][0])
        assert torch.equal(prompter.pixels(image, grid).float(), theirs["pixel_values"][0])


@pytest.mark.slow
def test_the_released_weights_give_the_numbers_of_transformers(tmp_path):
    fetch = f"from vltune.model.pretrained import *; print(model_folder({RELEASE!r}, weights=True))"
    online = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}
    done = subprocess.run([sys.executable, "-c", fetch], env=online, capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"{RELEASE} needs the network: {done.stderr.strip()[-200:]}")
    folder = pretrained.model_folder(done.stdout.strip())
    slot = read_json(folder / "config.json")["image_token_id"]

    # A wide picture has few tiles, each of which takes seconds.
    Image.open(SMOLVLM.folder / "images/0.png").resize((300, 120)).save(tmp_path / "wide.png")
    data = write_lines(
        tmp_path / "row.jsonl", [lines(SMOLVLM.samples)[0] | {"images": ["wide.png"]}]
    )
    for edge in (512, 1024):
        flags = ("--model", folder, "--longest-edge", edge)
        (theirs,) = reference(folder, data, edge, template=None)["samples"]
        (ours,) = SMOLVLM.evaluate(tmp_path / str(edge), *flags, data=data)
        assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-4)
        assert ours["prediction"] == theirs["greedy_text"].strip()

        (row,) = SMOLVLM.rows(SMOLVLM.prompter(*flags), data)
        assert [slot if own < 0 else own for own in row.ids] == theirs["input_ids"]


# ------------------------------------------------------------------------------- the size of images


def sized(folder, *edges):
    for number, edge in enumerate(edges):
        Image.new("RGB", (edge // 2, edge), (number, 0, 0)).save(folder / f"{number}.png")
    rows = [{"image": f"{number}.png", "caption": number} for number in range(len(edges))]
    return write_lines(folder / "sized.jsonl", rows)


@pytest.mark.parametrize(
    ("edges", "chosen"),
    [([8, 32], 32), ([20, 33], 64), ([900], 128), ([30] * 10 + [900], 32), ([30] * 3 + [90], 96)],
    ids=["small", "just over", "the limit", "one large", "several large"],
)
def test_the_longest_edge_is_the_fewest_tiles_that_keep_the_detail(edges, chosen, tmp_path):
    data = sized(tmp_path, *edges)
    run = SMOLVLM.train(tmp_path / "run", "--max-steps", 1, data=data)
    assert read_json(run / "config.json")["longest_edge"] == chosen

    answers = SMOLVLM.run("--mode", "predict", "--data", data, "--out", tmp_path / "answers")
    assert read_json(answers / "predict.json")["longest_edge"] == chosen


def test_the_longest_edge_goes_with_the_weights_whatever_images_come_later(tmp_path):
    run = SMOLVLM.train(tmp_path / "run", data=sized(tmp_path, 40, 50))
    export = SMOLVLM.run("--mode", "export", "--init", run, "--out", tmp_path / "export")
    for folder in (run / "weights", export):
        assert stock_processor(folder).image_processor.size["longest_edge"] == 64

    large = sized(tmp_path, 900, 900)
    for number, source in enumerate([("--init", run), ("--model", export)]):
        more = SMOLVLM.train(tmp_path / f"more-{number}", *source, data=large)
        assert read_json(more / "config.json")["longest_edge"] == 64
    assert train_smolvlm.load(run / "weights", device="cpu").opts.longest_edge == 64


# --------------------------------------------------------------------------------------- the export


def test_the_export_is_the_run_in_stock_transformers(tmp_path):
    flags = ("--longest-edge", 64, "--system", 'Say "{{ it }}".', "--val-data", SMOLVLM.samples)
    run = SMOLVLM.train(tmp_path / "run", *flags)
    export = SMOLVLM.run("--mode", "export", "--init", run, "--out", tmp_path / "export")
    stock = reference(export, SMOLVLM.samples, template=None)["samples"]
    for ours, theirs in zip(lines(run / "predictions.jsonl"), stock, strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-4)
        assert ours["prediction"] == theirs["greedy_text"].strip()


# ----------------------------------------------------------------------------------------- refusals


def test_video_and_boxes_are_refused_by_name(captions, tmp_path):
    (clip := tmp_path / "clip.mp4").write_bytes(b"\0\0\0\x18ftypmp42")
    video = {"video": clip.name, "question": "What happens?", "answer": "Little."}
    boxes = {"image": "0.png", "question": "Where is the <ref-object>?", "answer": "<bbox>"}
    boxes["objects"] = {"ref": ["box"], "bbox": [[1, 1, 9, 9]]}
    for name, row in {"video": video, "boxes": boxes}.items():
        data = write_lines(tmp_path / "rows.jsonl", [row])
        assert name in refusal(SMOLVLM.train, tmp_path / "run", data=data).partition("\n")[2]
    assert "is a video" in refusal(SMOLVLM.run, "--mode", "ask", "--image", clip)


def test_a_checkpoint_with_other_layers_is_refused(tmp_path):
    folder = random_model.write("smolvlm", tmp_path / "m", [SMOLVLM.samples], hidden_act="relu")
    assert "hidden_act relu" in refusal(SMOLVLM.train, tmp_path / "run", "--model", folder)


if __name__ == "__main__":  # writes the fixture
    random_model.write("smolvlm", SMOLVLM.model, [SMOLVLM.samples], 32, vocabulary=440)
    losses = [{"loss": own["loss"]} for own in reference(SMOLVLM.model, SMOLVLM.samples)["samples"]]
    (SMOLVLM.folder / "expected.json").write_text(json.dumps({"samples": losses}) + "\n")


def test_an_export_answers_the_same_every_time_where_tokens_tie(tmp_path):
    export = SMOLVLM.run("--mode", "export", "--out", tmp_path / "export")
    model = transformers.AutoModelForImageTextToText.from_pretrained(export)
    model.lm_head.weight = torch.nn.Parameter(torch.zeros_like(model.lm_head.weight))
    answers = {str(model.generate(torch.tensor([[5, 6]]), max_new_tokens=4)) for _ in range(3)}
    assert len(answers) == 1
