"""What a command's options come to: on --resume, in a check, and where they have no effect."""

import json

import numpy as np
import pytest
from harness import (
    BLIP_1,
    BLIP_2,
    QWEN,
    QWEN_3,
    SMOLVLM,
    VISUALGLM,
    XCOMPOSER,
    assert_identical,
    lines,
    read_json,
    refusal,
    weights,
    write_lines,
)
from PIL import Image
from test_recipes import Recipe

from vltune.data import video

# ----------------------------------------------------------------------------------------- resuming


@pytest.fixture
def detections_and_questions(captions):
    boxed = {"image": "0.png", "objects": {"bbox": [[5, 5, 30, 30]], "category": ["cat"]}}
    asked = [{"image": f"{i}.png", "question": f"Is it {i}?", "answer": "yes"} for i in range(4)]
    boxes = write_lines(captions.with_name("boxes.jsonl"), [boxed] * 4)
    return "--data", boxes, "--box-format", "xyxy", write_lines(captions, asked)


@pytest.mark.parametrize("format_version", [3, 4])
def test_the_command_that_started_a_run_resumes_it(
    format_version, detections_and_questions, tmp_path, stopped_after
):
    *flags, questions = detections_and_questions
    whole = QWEN.train(tmp_path / "whole", *flags, data=questions)
    with stopped_after(1):
        QWEN.train(tmp_path / "run", *flags, "--resume", data=questions)
    if format_version == 3:
        config = read_json(tmp_path / "run/config.json") | {"format_version": 3}
        del config["given"]
        (tmp_path / "run/config.json").write_text(json.dumps(config))

    run = QWEN.train(tmp_path / "run", *flags, "--resume", data=questions)
    assert_identical(weights(run), weights(whole))


def test_validation_rows_are_asked_the_same_after_a_resume(captions, tmp_path, stopped_after):
    asked = [{"image": f"{i}.png", "question": "Which?", "answer": str(i)} for i in range(4)]
    data = write_lines(captions.with_name("asked.jsonl"), asked)
    with stopped_after(1):
        SMOLVLM.train(tmp_path / "run", "--val-data", captions, data=data)
    before = [row["prompt"] for row in lines(tmp_path / "run/predictions.jsonl")]
    SMOLVLM.module.main(["--resume", "--out", tmp_path / "run"])
    assert [row["prompt"] for row in lines(tmp_path / "run/predictions.jsonl")] == before


def test_a_resume_counts_as_given_only_what_was(tmp_path):
    run = SMOLVLM.train(tmp_path / "run", "--max-steps", 1)
    opts = SMOLVLM.options("--mode", "train", "--resume", "--out", run)
    assert "lr" in opts.given
    assert not {"eval_batch_size", "grad_checkpointing", "prompt"} & opts.given


# ----------------------------------------------------------------------------------------- refusals


@pytest.mark.every_script
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--tune", "full", "--quantize", "4bit"), "quantised weights cannot train"),
        (("--lora-targets", "nope"), "has no layer 'nope'"),
        (("--tune", "frozen", "--no-train-projector"), "nothing would train"),
    ],
)
def test_a_check_refuses_what_training_would(decoder, flags, words, tmp_path):
    command = decoder.training(tmp_path, *flags)
    assert words in refusal(decoder.run, *command, "--mode", "check")


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        (SMOLVLM, ("--val-fraction", 0.2, "--val-data", SMOLVLM.samples)),
        (SMOLVLM, ("--lora-alpha", 3, "--tune", "full")),
        (SMOLVLM, ("--vision-lr", 1e-5)),
        (SMOLVLM, ("--projector-lr", 1e-5)),
        (SMOLVLM, ("--top-k", 5)),
        (SMOLVLM, ("--shard-ranks", 2)),
        (QWEN, ("--experts", 2)),
        (VISUALGLM, ("--lora-layers", 0, "--tune", "full")),
        (XCOMPOSER, ("--caption-pool", "eot")),
        (BLIP_1, ("--tune", "lora")),
        (BLIP_1, ("--quantize", "4bit")),
        (BLIP_1, ("--pack-tokens", 99)),
        (BLIP_2, ("--rerank", 4)),
    ],
)
def test_a_flag_without_effect_is_refused(family, flags, tmp_path):
    assert f"{flags[0]} has no effect" in refusal(family.train, tmp_path, *flags)


def test_a_config_file_may_hold_options_without_effect(tmp_path):
    (tmp_path / "all.yaml").write_text("lora_alpha: 3\nshuffle_images: true\n")
    flags = "--config", tmp_path / "all.yaml", "--tune", "full", "--val-data", SMOLVLM.samples
    run = SMOLVLM.train(tmp_path / "run", *flags, "--max-steps", 1)
    assert "shuffled" not in read_json(run / "metrics.json")["on"]


def test_shuffling_images_is_no_flag_of_training(tmp_path):
    assert "--mode eval" in refusal(SMOLVLM.train, tmp_path, "--shuffle-images")


# ------------------------------------------------------------------------------------------ results


@pytest.mark.parametrize("mode", ["eval", "predict"])
def test_without_out_the_results_lie_inside_the_run_of_init(mode, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = SMOLVLM.train(tmp_path / "mine", "--max-steps", 1)
    assert SMOLVLM.run("--mode", mode, "--init", run, "--data", SMOLVLM.samples) == run / mode
    assert lines(run / mode / "predictions.jsonl") and not (tmp_path / "runs").exists()


@pytest.mark.parametrize("name", ["dpo", "grpo"])
def test_a_recipe_validates_on_its_labels(name, tmp_path):
    recipe = Recipe.of(name, SMOLVLM)
    flags = "--val-data", recipe.samples, "--labels", "yes", "no", "--max-steps", 1
    run = recipe.train(tmp_path / "run", *flags)
    assert {row["prediction"] for row in lines(run / "predictions.jsonl")} <= {"yes", "no"}


def test_a_labels_answer_has_every_attribute_of_the_manual(captions):
    ask = QWEN_3.module.load(QWEN_3.model, device="cpu")
    answer = ask(captions.with_name("0.png"), "Is it red?", labels=["yes", "no"])
    assert ask.prompter.decode(answer.ids) == answer
    assert answer.boxes == answer.box_labels == answer.points == answer.point_labels == []
    assert (answer.truncated, answer.thinking) == (False, "")


def test_frames_of_16_bits_are_stretched_as_images_are(tmp_path):
    scan = np.linspace(1000, 4000, 64).reshape(8, 8).astype(np.uint16)
    Image.fromarray(scan).save(tmp_path / "scan.png")
    clip = video.open_clip(video.write_frame_list([str(tmp_path / "scan.png")] * 2, 2, tmp_path))
    for frame in video.read_frames(clip, [0, 1]):
        assert frame.convert("L").getextrema() == (0, 255)


def test_a_video_of_16_bits_is_stretched_too(tmp_path):
    av = pytest.importorskip("av")
    scan = np.linspace(1000, 4000, 256).reshape(16, 16).astype(np.uint16)
    with av.open(str(tmp_path / "scan.mkv"), "w") as file:
        stream = file.add_stream("ffv1", rate=2, width=16, height=16, pix_fmt="gray16le")
        for frame in [*(av.VideoFrame.from_ndarray(scan, "gray16le") for _ in range(3)), None]:
            file.mux(stream.encode(frame))
    (frame,) = video.read_frames(video.open_clip(str(tmp_path / "scan.mkv")), [1])
    assert frame.convert("L").getextrema() == (0, 255)


def test_scores_after_a_sequence_of_tasks_count_the_images_that_it_trained_on(captions, tmp_path):
    second = write_lines(captions.with_name("second.jsonl"), lines(captions)[:2])
    flags = "--continual", "--data", second, "--val-data", captions, second, "--max-steps", 1
    run = QWEN.train(tmp_path / "run", *flags, "--max-new-tokens", 0, data=captions)
    QWEN.losses(tmp_path / "eval", "--init", run, data=captions)
    notes = read_json(tmp_path / "eval/metrics.json")["notes"]
    assert notes == ["4 of their 4 images were also trained on."]
