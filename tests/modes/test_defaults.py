"""With no flags, a run learns, says whether it did, and ships what it learnt."""

import re
import shutil

import pytest
import torch
import transformers
from harness import (
    INTERNVL,
    QWEN,
    QWEN_3,
    QWEN_3_5,
    ROOT,
    SMOLVLM,
    lines,
    read_json,
    refusal,
    weights,
    write_lines,
)
from PIL import Image

from vltune.model import pretrained
from vltune.modes import exporting
from vltune.options import Options
from vltune.run import defaults, summary

CPU = ("--device", "cpu")
ASKED = "What colour is it?"


def colours(folder, count, name="rows.jsonl", **columns):
    """One question about each of so many different pictures."""
    rows = []
    for number in range(count):
        is_red = number % 2
        pixel = (255 * is_red, number, 255 * (1 - is_red))
        Image.new("RGB", (32, 32), pixel).save(folder / f"{number}.png")
        answer = "red" if is_red else "blue"
        rows.append({"image": f"{number}.png", "question": ASKED, "answer": answer} | columns)
    return write_lines(folder / name, rows)


def bare(script, *flags):
    """A command with none of the flags that the other tests give."""
    model = () if "--init" in flags else ("--model", script.model)
    return script.module.main([*model, *CPU, *flags])


def photos(folder):
    (folder / "photos").mkdir()
    Image.new("RGB", (32, 32), "red").save(folder / "photos/new.png")
    return folder / "photos"


# --------------------------------------------------------------------------------------- the recipe


def test_the_default_run_validates_and_ends_with_a_table_and_commands(tmp_path, capsys):
    run = bare(QWEN_3, "--data", colours(tmp_path, 100), "--out", tmp_path / "run")
    config, said = read_json(run / "config.json"), capsys.readouterr().out
    assert (config["lr"], config["lora_rank"], config["lora_dropout"]) == (3e-4, 16, 0)
    assert len(config["lora_targets"]) == 7 and config["epochs"] > 1
    assert config["labels"] == [] and config["prompt"] == ASKED

    scores = [read_json(run / own / "metrics.json") for own in ("before", "", "shuffled")]
    assert scores[1]["loss"] < scores[0]["loss"] and "label_accuracy" in scores[1]
    cells = " ".join(summary.cell(own, "loss") for own in scores)
    assert ["loss", *cells.split()] in map(str.split, said.splitlines())
    assert "held-out rows of rows.jsonl" in said and f"--mode export --init {run}" in said


def test_smaller_sets_get_more_epochs_and_smaller_batches():
    sizes = (1, 500, 1000, 5000, 100_000)
    assert [defaults.epochs_for(rows) for rows in sizes] == [10, 5, 4, 2, 1]
    assert [defaults.batch_size_for(rows, Options()) for rows in sizes] == [4, 4, 8, 16, 16]
    assert defaults.batch_size_for(100, Options(max_steps=50)) == 16


@pytest.mark.parametrize("model", [SMOLVLM, QWEN, QWEN_3, INTERNVL], ids=lambda own: own.family)
def test_a_tower_that_trains_gets_a_tenth_of_the_default_rate(model):
    opts = model.prompter("--train-vision").opts
    assert opts.vision_lr == pytest.approx(opts.lr / 10)
    assert model.prompter("--train-vision", "--lr", 1e-4).opts.vision_lr is None


def test_a_joined_tower_does_not_train_at_a_fresh_projectors_rate(tmp_path):
    transformers.Dinov2Config(hidden_size=32, num_attention_heads=2).save_pretrained(tmp_path)
    opts = INTERNVL.prompter("--train-vision", "--vision-model", tmp_path).opts
    assert (opts.lr, opts.vision_lr) == (5e-4, 3e-5)


@pytest.mark.parametrize("name", ["qwen", "internvl"])
def test_the_authors_recipes_are_files(name):
    script = {"qwen": QWEN, "internvl": INTERNVL}[name]
    opts = script.prompter("--config", ROOT / f"configs/{name}.yaml").opts
    assert (opts.lr, opts.lora_dropout) == ({"qwen": 1e-5, "internvl": 4e-5}[name], 0.05)


def test_a_run_that_gained_nothing_says_so_and_does_not_offer_step_0(captions, tmp_path, capsys):
    QWEN.train(tmp_path / "run", "--val-data", captions, "--best", "loss", "--lr", 0, data=captions)
    said = capsys.readouterr().out
    assert "no export is suggested" in said and "run/best" not in said


# ------------------------------------------------------------------------------------- what travels


def test_the_question_that_all_rows_share_travels(decoder, tmp_path):
    run = decoder.train(tmp_path / "run", "--max-steps", 1, data=colours(tmp_path, 4))
    export = decoder.run("--mode", "export", "--init", run, "--out", tmp_path / "export")
    alone = shutil.copytree(run / "weights", tmp_path / "alone")
    folder = photos(tmp_path)
    for number, source in enumerate([("--init", run), ("--init", alone), ("--model", export)]):
        out = decoder.run(
            "--mode", "predict", *source, "--data", folder, "--out", tmp_path / f"{number}"
        )
        (line,) = lines(out / "predictions.jsonl")
        assert line["prompt"].endswith(ASKED)
    ask = decoder.module.load(export, device="cpu")
    assert ask(folder / "new.png") == ask(folder / "new.png", ASKED)
    assert ASKED in (export / "README.md").read_text()


def test_after_many_questions_an_image_without_one_asks_for_a_prompt(tmp_path):
    run, folder = QWEN_3.train(tmp_path / "run", "--max-steps", 1), photos(tmp_path)
    predict = ("--mode", "predict", "--init", run, "--data", folder, "--out", tmp_path / "out")
    assert "--prompt" in refusal(QWEN_3.run, *predict)
    assert len(lines(QWEN_3.run(*predict, "--prompt", "Well?") / "predictions.jsonl")) == 1
    with pytest.raises(ValueError, match="give a prompt"):
        QWEN_3.module.load(run, device="cpu")(folder / "new.png")


def test_room_for_the_longest_answer_and_thinking_travel(tmp_path):
    data = colours(tmp_path, 2, answer="red and " * 200)
    run = bare(QWEN_3, "--data", data, "--max-steps", 1, "--out", tmp_path / "long")
    longest = len(QWEN_3.prompter().encode("red and " * 200))
    assert QWEN_3.module.load(run, device="cpu").opts.max_new_tokens > longest

    data = colours(tmp_path, 2, reasoning_content="It looks so.")
    run = bare(QWEN_3_5, "--data", data, "--max-steps", 1, "--out", tmp_path / "run")
    export = bare(QWEN_3_5, "--mode", "export", "--init", run, "--out", tmp_path / "export")
    assert QWEN_3_5.module.load(export, device="cpu").opts.thinking
    assert "--reasoning-parser" in (export / "README.md").read_text()


def test_the_weights_carry_the_pixel_limits_and_the_template(tmp_path):
    flags = ("--max-pixels", 8192, "--system", "Be brief.", "--max-steps", 1)
    folder = QWEN_3.train(tmp_path / "run", *flags) / "weights"
    pixels = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    assert pixels.size["longest_edge"] == 8192
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": "?"}]
    assert "Be brief." in tokenizer.apply_chat_template(chat, tokenize=False)


# ----------------------------------------------------------------------------------------- no leaks


def split_of(data, out, *flags):
    """The pictures' bytes on each side."""
    QWEN.run("--mode", "check", "--data", data, "--out", out, *flags)
    sides = (lines(out / name) for name in ("samples.jsonl", "val_samples.jsonl"))
    return [{(data.parent / row["images"][0]).read_bytes() for row in side} for side in sides]


def test_a_picture_keeps_its_side_under_any_name_and_in_any_part_of_the_data(tmp_path):
    rows = lines(colours(tmp_path, 40))
    for row in rows[:40]:
        shutil.copy(tmp_path / row["image"], tmp_path / f"copy of {row['image']}")
        rows.append(row | {"image": f"copy of {row['image']}"})
    data = write_lines(tmp_path / "all.jsonl", rows)
    train, val = split_of(data, tmp_path / "all", "--val-fraction", 0.3)
    assert val and not train & val

    part = write_lines(tmp_path / "part.jsonl", rows[55:])
    later_train, later_val = split_of(part, tmp_path / "part", "--val-fraction", 0.3, "--seed", 5)
    assert later_val <= val and later_train <= train


def test_training_rows_are_left_out_of_the_scores_and_shared_images_are_counted(tmp_path):
    rows = lines(colours(tmp_path, 6))
    train = write_lines(tmp_path / "train.jsonl", rows[:4])
    val = write_lines(tmp_path / "val.jsonl", [*rows[2:], rows[0] | {"question": "And now?"}])
    run = QWEN.train(tmp_path / "run", "--val-data", val, "--max-steps", 1, data=train)
    metrics = read_json(run / "metrics.json")
    assert metrics["rows"] == 3
    assert metrics["notes"][0].startswith("2 more are also training rows")

    export = QWEN.run("--mode", "export", "--init", run, "--out", tmp_path / "export")
    assert "1 of their 3 images were also trained on" in (export / "README.md").read_text()


# ---------------------------------------------------------------------------- the export is the run


def test_rounding_keeps_a_small_update_on_average_and_is_the_same_each_time():
    stored = torch.randn(200_000, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    update = stored.abs() * 1e-3  # an eighth of a step of bf16, or less
    merged = exporting.rounded(stored + update, torch.bfloat16, seed="a")
    assert (merged.float() - stored).sum().item() == pytest.approx(update.sum().item(), rel=0.02)
    assert torch.equal(merged, exporting.rounded(stored + update, torch.bfloat16, seed="a"))
    assert torch.equal(exporting.rounded(stored, torch.bfloat16, seed="a").float(), stored)


def test_an_export_is_greedy_everywhere_and_keeps_untrained_tensors_bit_for_bit(tmp_path):
    run = QWEN_3.train(tmp_path / "run", "--lora-targets", "q_proj")
    export = QWEN_3.run("--mode", "export", "--init", run, "--out", tmp_path / "export")
    old, new = (
        pretrained.read_tensors(*pretrained.weight_files(own)) for own in (QWEN_3.model, export)
    )
    changed = {name for name in old if not torch.equal(old[name], new[name])}
    assert changed == {name for name in old if ".q_proj.weight" in name}

    settings = transformers.GenerationConfig.from_pretrained(export)
    assert settings.do_sample is False
    settings.save_pretrained(tmp_path / "again")  # which refuses settings that contradict


# -------------------------------------------------------------------- no result is lost or misnamed


def test_an_evaluation_leaves_answers_and_earlier_scores_alone(captions, tmp_path):
    answers = QWEN.run("--mode", "predict", "--data", captions, "--out", tmp_path / "answers")
    before = (answers / "predictions.jsonl").read_bytes()
    for _ in range(2):
        scores = QWEN.run("--mode", "eval", "--data", captions, "--out", answers)
    assert (answers / "predictions.jsonl").read_bytes() == before
    assert read_json(scores / "metrics.json")["on"] == "rows of captions.jsonl"
    assert (scores / "earlier-1/metrics.json").exists()


@pytest.mark.parametrize(
    "flags",
    ["eval --val-fraction 0.2", "predict --lr 1", "export --temperature 1", "ask --data a.jsonl"],
)
def test_a_flag_that_a_mode_does_not_use_is_an_error(script, flags):
    assert f"does not use {flags.split()[1]}" in refusal(script.run, "--mode", *flags.split())


# ------------------------------------------------------------------------------------- what trains


def test_the_towers_adapters_train_and_export(decoder, captions, tmp_path):
    flags = ("--lora-vision", "--val-data", captions, "--max-new-tokens", 0)
    run = decoder.train(tmp_path / "run", *flags, data=captions)
    in_the_tower = re.compile(r"(vis|vit\.|eva).*lora_B")
    ups = [own for name, own in weights(run).items() if in_the_tower.search(name)]
    assert ups and all(up.any() for up in ups)

    decoder.run("--mode", "export", "--init", run, "--out", tmp_path / "out", "--dtype", "fp32")
    logged = [row["loss"] for row in lines(run / "predictions.jsonl")]
    shipped = decoder.losses(tmp_path / "eval", "--model", tmp_path / "out", data=captions)
    assert shipped == pytest.approx(logged, abs=1e-4)
    reloaded = decoder.losses(tmp_path / "again", "--init", run, data=captions)
    assert reloaded == pytest.approx(logged, abs=1e-4)


def test_a_trainable_tensor_without_a_gradient_stops_the_run_by_name(
    captions, tmp_path, monkeypatch
):
    always_cached = property(lambda _opts: True)
    monkeypatch.setattr(QWEN_3.module.Options, "frozen_tower", always_cached, raising=False)
    message = refusal(QWEN_3.train, tmp_path / "run", "--train-vision", data=captions)
    assert "get no gradient" in message and "model.visual.blocks.0" in message


def test_rows_without_images_explain_an_idle_projector(tmp_path, capsys):
    data = write_lines(tmp_path / "text.jsonl", [{"question": "1 + 1?", "answer": "2"}])
    QWEN_3.train(tmp_path / "run", "--train-projector", data=data)
    assert "No row has an image" in capsys.readouterr().out
