"""Qwen3-VL and Qwen3.5: the reference values, the recurrent layers, thinking, video and exports."""

import itertools
import json
import re
import shlex
import shutil

import pytest
import torch
import transformers
from harness import (
    QWEN_3,
    QWEN_3_5,
    REFERENCE,
    assert_identical,
    assert_matches_reference,
    generated_as,
    launch,
    lines,
    needs_release,
    refusal,
    relative_error,
    steps,
    write_lines,
)
from PIL import Image

import train_qwen3vl as qwen3
from vltune.data import video
from vltune.data.samples import Sample, Turn, question
from vltune.model import memory, pretrained
from vltune.tree import packing
from vltune.tree.answers import Generation

both = pytest.mark.parametrize("qwen", [QWEN_3, QWEN_3_5], ids=["qwen3vl", "qwen3_5"])
RELEASE = REFERENCE / "qwen3vl"


def expected(qwen, name="expected.json"):
    return json.loads((qwen.folder / name).read_text())


def token_id(qwen, kind):
    return json.loads((qwen.model / "config.json").read_text())[f"{kind}_token_id"]


def changed_copy(qwen, tmp_path, template=None, **config):
    model = shutil.copytree(qwen.model, tmp_path / "model")
    if template:
        (model / "chat_template.jinja").write_text(template)
    stored = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(stored | config))
    return model


def chat(*texts, thoughts=(), system=None):
    turns = [Turn(("user", "assistant")[i % 2], text) for i, text in enumerate(texts)]
    return Sample((), (*[Turn("system", system)] * bool(system), *turns), thoughts=thoughts)


def supervised_text(prompter, row):
    return prompter.decode([label for label in row.labels if label != packing.IGNORE])


# --------------------------------------------------------------------------------- reference values


@both
@pytest.mark.reference
@pytest.mark.parametrize(
    "flags",
    [("--pack-tokens", 4096), ("--pack-tokens", 1, "--no-share-prefix", "--attention", "dense")],
    ids=["packed", "alone"],
)
def test_ids_labels_losses_and_answers_are_the_references(qwen, flags, tmp_path):
    assert_matches_reference(qwen, expected(qwen), tmp_path, *flags, slot=token_id(qwen, "image"))


@both
def test_positions_and_prompts_are_the_references(qwen):
    for row, case in zip(qwen.rows(qwen.prompter()), expected(qwen)["samples"], strict=True):
        prompt = case.get("prompt_ids", case["input_ids"][: case["prompt_length"]])
        assert row.positions.tolist() == case["position_ids"]
        assert [token_id(qwen, "image") if i < 0 else i for i in row.prompt().ids] == prompt


@pytest.mark.parametrize(("kind", "words"), [("qwen4", "qwen4"), ("qwen2_vl", "train_qwen2vl.py")])
def test_other_qwens_are_refused_by_name(kind, words, tmp_path):
    assert words in refusal(
        QWEN_3.prompter, "--model", changed_copy(QWEN_3, tmp_path, model_type=kind)
    )


def test_boxes_are_json_in_thousandths_and_come_back_in_pixels(tmp_path):
    Image.new("RGB", (200, 100)).save(tmp_path / "a.png")
    objects = {"ref": ["café", "café"], "bbox": [[20, 10, 100, 50], [0, 0, 200, 100]]}
    record = {"question": "Find <ref-object>", "answer": "<ref-object><bbox><bbox>"}
    data = write_lines(tmp_path / "a.jsonl", [record | {"image": "a.png", "objects": objects}])
    prompter = QWEN_3.prompter()
    (row,) = QWEN_3.rows(prompter, data)
    said = row.sample.turns[-1].content
    assert row.sample.turns[0].content.endswith("Find café")
    assert said == (
        '[{"bbox_2d": [100, 100, 500, 500], "label": "café"}, '
        '{"bbox_2d": [0, 0, 1000, 1000], "label": "café"}]'
    )
    reply = generated_as(prompter, row.sample, said)
    assert (reply.boxes, reply.box_labels) == (objects["bbox"], objects["ref"])


# ----------------------------------------------------------------------------- the recurrent layers


def branching_rows(lengths=(1, 2, 70, 5)):
    """Branches within the convolution's reach, a long one, twins, and rows that start others."""
    numbers = iter(torch.randint(300, (200,), generator=torch.Generator().manual_seed(0)).tolist())
    a, b, c, d = ([next(numbers) for _ in range(length)] for length in lengths)
    paths = [a + b + c, a + b + d, a + d, a + b + c[:9], a + b + d, d + a, a + b]
    rows = [packing.Row(question([], "?")) for _ in paths]
    for row, ids in zip(rows, paths, strict=True):
        row.add(ids, supervised=True)
        row.positions = qwen3.rotary_positions(len(ids), [])
    return rows


def stock_model(folder):
    loader = transformers.AutoModelForImageTextToText
    return loader.from_pretrained(folder, dtype=torch.float32, use_kernels=False)


def test_a_tree_has_the_gradients_of_its_rows_alone_in_transformers():
    rows, prompter = branching_rows(), QWEN_3_5.prompter()
    ours, stock = qwen3.load_model(prompter.opts).requires_grad_(), stock_model(QWEN_3_5.model)
    pack = packing.merge_rows(rows)
    assert len(pack.ids) < sum(len(row.ids) for row in rows) - 20
    qwen3.token_losses(ours, pack).sum().backward()
    for row in rows:
        ids = torch.tensor([row.ids])
        (stock(input_ids=ids, labels=ids).loss * (len(row.ids) - 1)).backward()
    for name, weight in stock.model.language_model.named_parameters(prefix="model.language_model"):
        assert relative_error(ours.get_parameter(name).grad, weight.grad) < 1e-3, name


def test_a_tree_generates_what_its_rows_do_alone_while_some_finish_early():
    rows, prompter = branching_rows(), QWEN_3_5.prompter()
    model = qwen3.load_model(prompter.opts)

    def answers(rows):
        return [reply.ids for reply in QWEN_3_5.generated(model, prompter, rows)]

    prompter.stops = [answers(rows[:1])[0][3]]
    alone = [answers([row])[0] for row in rows]
    assert answers(rows) == alone
    prompter.opts.eval_batch_size = 2  # so that rows wait for a slot
    assert answers(rows) == alone
    assert len(alone[0]) < max(map(len, alone))


def test_only_a_long_common_start_is_worth_a_branch():
    prompter = QWEN_3_5.prompter()
    for words, is_shared in ((3, False), (80, True)):
        rows = [prompter.row(chat("a " * words + end, "A")) for end in "xy"]
        alone = sum(len(row.ids) for row in rows)
        assert (len(packing.merge_rows(rows).ids) < alone) == is_shared


def test_lora_reaches_every_layer():
    opts = QWEN_3_5.prompter().opts.but(mode="train")
    for layer in qwen3.load_model(opts).model.language_model.layers:
        assert any(weight.requires_grad for weight in layer.parameters())


def test_vectors_stored_in_fp32_are_not_rounded_in_a_bf16_run():
    model = qwen3.load_model(QWEN_3_5.prompter("--dtype", "bf16").opts)
    stored = pretrained.read_tensors(*pretrained.weight_files(QWEN_3_5.model))
    exact = {name: tensor for name, tensor in stored.items() if tensor.dtype == torch.float32}
    assert exact and all(torch.equal(model.get_parameter(name), exact[name]) for name in exact)


# ----------------------------------------------------------------------------------------- thinking

# Small templates with the habits of Qwen3.8's, and of the Thinking releases of Qwen3-VL.
KEEPS_THOUGHTS = r"""{% for m in messages %}<|im_start|>{{ m.role + '\n' }}
{%- if m.role == 'system' and enable_thinking %}{{ 'Try hard.\n\n' }}{% endif %}
{%- if m.role == 'assistant' %}{{ '<think>\n' ~ m.reasoning_content ~ '\n</think>\n\n' }}{% endif %}
{{- m.content | trim }}{{ '<|im_end|>\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n<think>\n' }}
{%- if not enable_thinking %}{{ '\n</think>\n\n' }}{% endif %}{% endif %}"""
ALWAYS_THINKS = r"""{% for m in messages %}<|im_start|>{{ m.role + '\n' }}
{%- if m.role == 'assistant' and loop.last %}
{{- '<think>\n' ~ m.reasoning_content ~ '\n</think>\n\n' }}{% endif %}
{{- m.content }}{{ '<|im_end|>\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n<think>\n' }}{% endif %}"""


def assert_follows_its_template(qwen, model, thinking, system=" S "):
    """Whole chats and their prompts, with and without reasoning, against transformers' text."""
    prompter = qwen.prompter("--model", model, "--thinking" if thinking else "--no-thinking")
    for last_thought in ("", "R3"):
        thoughts = ("",) * bool(system) + ("", "R1", "", "", "", last_thought)
        thoughts = thoughts if prompter.traits.can_think else ()
        sample = chat("Q1", " A1 ", "Q2", "A2", "Q3", "A3 ", thoughts=thoughts, system=system)
        messages = sample.as_record()["messages"]
        row, render = prompter.row(sample), prompter.tokenizer.apply_chat_template
        how = {"tokenize": False, "enable_thinking": thinking}
        assert prompter.decode(row.ids) == render(messages, **how)
        prompt = render(messages[:-1], add_generation_prompt=True, **how)
        assert prompter.decode(row.prompt().ids) == prompt


@pytest.mark.parametrize(
    ("qwen", "template", "thinking"),
    [
        (QWEN_3_5, KEEPS_THOUGHTS, False),
        (QWEN_3_5, KEEPS_THOUGHTS, True),
        (QWEN_3, ALWAYS_THINKS, True),
    ],
    ids=["3.8", "3.8 thinking", "Qwen3-VL Thinking"],
)
def test_rows_follow_the_checkpoints_own_template(qwen, template, thinking, tmp_path):
    assert_follows_its_template(qwen, changed_copy(qwen, tmp_path, template), thinking)


@needs_release
@pytest.mark.parametrize("name", ["3.5-2B-and-below", "3.5-4B-and-up", "3.6", "3.8"])
def test_rows_follow_the_released_templates(name, tmp_path):
    template = (RELEASE / f"qwen3_5/release/templates/{name}.jinja").read_text()
    model = changed_copy(QWEN_3_5, tmp_path, template)
    for thinking in (False, True):
        for system in (None, " S "):
            assert_follows_its_template(QWEN_3_5, model, thinking, system)


@needs_release
def test_rows_follow_the_released_instruct_template(tmp_path):
    template = pretrained.read_mapping(RELEASE / "release/chat_template.json")["chat_template"]
    assert_follows_its_template(QWEN_3, changed_copy(QWEN_3, tmp_path, template), thinking=False)


def test_a_typed_think_block_trains_as_reasoning_and_is_not_the_reference():
    prompter = QWEN_3_5.prompter()
    typed = prompter.row(chat("Q", "<think>\nbecause\n</think>\n\nA"))
    assert typed.ids == prompter.row(chat("Q", "A", thoughts=("", "because"))).ids
    assert supervised_text(prompter, typed) == "<think>\nbecause\n</think>\n\nA<|im_end|>\n"
    assert typed.sample.references == ["A"]


@pytest.mark.parametrize(
    ("said", "thought", "answer"),
    [("because\n</think>\n\nA", "because", "A"), ("because and", "because and", "")],
    ids=["finished", "cut short"],
)
def test_thoughts_are_kept_apart_from_the_scored_answer(
    said, thought, answer, tmp_path, monkeypatch
):
    def generate(_model, prompter, packs, _rows):
        for pack in packs:
            ids = Generation(pack.samples[0], (), 99, seed=0)
            ids += prompter.encode(said)
            yield pack.samples[0], ids

    monkeypatch.setattr(qwen3.Model, "generate", generate)
    data = write_lines(tmp_path / "a.jsonl", [chat("Q", "A").as_record()])
    (line,) = QWEN_3_5.evaluate(tmp_path / "out", "--thinking", data=data)
    assert (line["thinking"], line["prediction"]) == (thought, answer)


def test_an_instruct_model_has_no_place_for_thoughts(tmp_path):
    rows = [chat("Q", "A", thoughts=thoughts).as_record() for thoughts in ((), (), ("", "because"))]
    assert len(QWEN_3.losses(tmp_path / "out", data=write_lines(tmp_path / "a.jsonl", rows))) == 2
    assert "reasoning" in lines(tmp_path / "out/skipped.jsonl")[0]["reason"]
    assert "--thinking" in refusal(QWEN_3.prompter, "--thinking")


def test_a_thinking_release_always_thinks(tmp_path):
    model = changed_copy(QWEN_3, tmp_path, ALWAYS_THINKS)
    assert QWEN_3.prompter("--model", model).opts.thinking
    assert "always thinks" in refusal(QWEN_3.prompter, "--model", model, "--no-thinking")


# -------------------------------------------------------------------------------------------- video


@pytest.fixture
def decodes(monkeypatch):
    """The frame numbers of each time that a clip is decoded."""
    pytest.importorskip("av")
    seen, read_frames = [], video.read_frames

    def spy(clip, numbers):
        seen.append(list(numbers))
        return read_frames(clip, seen[-1])

    monkeypatch.setattr(video, "read_frames", spy)
    return seen


def clip_questions(tmp_path, count=3):
    clip = str(QWEN_3.folder / "videos/1.mp4")
    rows = [
        {"video": clip, "question": f"What is {i}?", "answer": f"box {i}"} for i in range(count)
    ]
    return write_lines(tmp_path / "clips.jsonl", rows)


@both
@pytest.mark.reference
def test_videos_have_the_references_frames_tokens_losses_and_answers(qwen, decodes, tmp_path):
    data, cases = qwen.folder / "videos.jsonl", expected(qwen, "expected_videos.json")["samples"]
    slots = {token_id(qwen, "image"), token_id(qwen, "video")}
    rows, predictions = qwen.rows(qwen.prompter(), data), qwen.evaluate(tmp_path, data=data)
    for row, line, numbers, case in zip(rows, predictions, decodes[:3], cases, strict=True):
        assert sorted(set(numbers)) == case["videos"][0]["frame_indices"]
        assert row.ids == [packing.SLOT if i in slots else i for i in case["input_ids"]]
        assert row.labels == case["labels"]
        assert row.positions.tolist() == case["position_ids"]
        assert line["loss"] == pytest.approx(case["loss_with_pillow"], abs=1e-4)
        assert line["prediction"].strip() == case["greedy_text"].strip()


def test_a_clip_is_decoded_once_for_all_questions_and_steps(decodes, tmp_path):
    QWEN_3.train(tmp_path / "one", "--max-steps", 1, data=clip_questions(tmp_path, 1))
    for_one = len(decodes)
    QWEN_3.train(tmp_path / "three", data=clip_questions(tmp_path, 3))
    assert len(decodes) == 2 * for_one


def test_cached_video_features_give_the_same_training_whatever_the_limits(decodes, tmp_path):
    data, shared = clip_questions(tmp_path), ("--cache-dir", tmp_path / "cache")
    for i, limits in enumerate([(), ("--max-frames", 4), ("--max-video-pixels", 12 * 32 * 32)]):
        flags = (*limits, "--train-projector", "--max-steps", 2)
        warm = QWEN_3.train(tmp_path / f"warm{i}", *flags, *shared, data=data)
        cold = QWEN_3.train(tmp_path / f"cold{i}", *flags, "--cache-gb", 0, data=data)
        assert steps(warm) == steps(cold)


def test_the_flags_limit_a_clips_frames_and_size(decodes):
    prompter = QWEN_3.prompter("--max-frames", 4, "--max-video-pixels", 4 * 64 * 32)
    picture, *_ = prompter.clip(str(QWEN_3.folder / "videos/1.mp4"), (None, None))
    assert decodes == [[0, 27, 55, 82]]
    assert picture.pixels.shape == (4, 3, 32, 32)


def test_a_damaged_clip_skips_its_row(decodes, tmp_path):
    (tmp_path / "torn.mp4").write_bytes((QWEN_3.folder / "videos/1.mp4").read_bytes()[:5000])
    torn = {"video": "torn.mp4", "question": "What?", "answer": "a box"}
    data = write_lines(tmp_path / "a.jsonl", [*lines(clip_questions(tmp_path)), torn])
    assert len(QWEN_3.losses(tmp_path / "out", data=data)) == 3
    assert "cannot read video" in lines(tmp_path / "out/skipped.jsonl")[0]["reason"]


def test_ask_takes_a_video(decodes, capsys):
    QWEN_3.run(
        "--mode", "ask", "--video", QWEN_3.folder / "videos/0.mp4", "--prompt", "What moves?"
    )
    case = expected(QWEN_3, "expected_videos.json")["samples"][0]
    assert capsys.readouterr().out.strip() == case["greedy_text"].strip()


# ------------------------------------------------------------------------------------------ exports


def exported(qwen, tmp_path, *flags, dtype="fp32", data=None):
    run = qwen.train(tmp_path / "run", "--train-projector", *flags, data=data)
    qwen.run("--mode", "export", "--init", run, "--out", tmp_path / "export", "--dtype", dtype)
    return run, tmp_path / "export"


def stock_loss(model, inputs, row):
    ids = inputs["input_ids"].masked_fill(inputs["mm_token_type_ids"] > 0, packing.SLOT)
    assert ids.tolist() == [row.ids]
    with torch.no_grad():
        return model(**inputs, labels=torch.tensor([row.labels])).loss.item()


def assert_stock_agrees(qwen, run, export, tmp_path):
    """The first sample through the export's own template, image processor and tokenizer."""
    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(export)
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    inputs = processor(Image.open(qwen.folder / "images/0.png"), return_tensors="pt")
    asked = [{"type": "image"}, {"type": "text", "text": "What is it?"}]
    messages = [{"role": "user", "content": asked}, lines(qwen.samples)[0]["messages"][1]]
    text = tokenizer.apply_chat_template(messages, tokenize=False)
    text = text.replace("<|image_pad|>", "<|image_pad|>" * (len(inputs["pixel_values"]) // 4))
    inputs["input_ids"] = tokenizer(text, return_tensors="pt")["input_ids"]
    inputs["mm_token_type_ids"] = (inputs["input_ids"] == token_id(qwen, "image")).long()

    row = qwen.rows(qwen.prompter("--init", run))[0]
    ours = qwen.losses(tmp_path / "ours", "--init", run)[0]
    assert stock_loss(stock_model(export), inputs, row) == pytest.approx(ours, abs=1e-4)


@both
def test_an_export_has_the_runs_loss_in_stock_transformers(qwen, tmp_path):
    run, export = exported(qwen, tmp_path, "--system", "Be 'brief'.", "--max-pixels", 4096)
    assert_stock_agrees(qwen, run, export, tmp_path)


@both
@pytest.mark.parametrize("own_template", [False, pytest.param(True, marks=needs_release)])
def test_an_export_has_the_runs_video_loss_through_the_stock_processor(
    qwen, own_template, decodes, tmp_path
):
    pytest.importorskip("torchvision")
    model = RELEASE.parent / qwen.fixture / "checkpoint" if own_template else qwen.model
    flags = ("--model", model, "--system", "Be brief.", "--max-frames", 6)
    data = clip_questions(tmp_path, 1)
    run, export = exported(qwen, tmp_path, *flags, data=data)

    processor = transformers.AutoProcessor.from_pretrained(export)
    asked = [{"type": "video"}, {"type": "text", "text": "What is 0?"}]
    messages = [{"role": "user", "content": asked}, {"role": "assistant", "content": "box 0"}]
    frames, metadata = transformers.video_utils.load_video(lines(data)[0]["video"], backend="pyav")
    text = processor.apply_chat_template(messages, tokenize=False)

    # Version 5.27 drops these two marks itself. 5.17 leaves them around the clip, for any model.
    text = text.replace("<|vision_start|><|video_pad|><|vision_end|>", "<|video_pad|>")
    inputs = processor(text=text, videos=[frames], video_metadata=[metadata], return_tensors="pt")

    (row,) = qwen.rows(qwen.prompter("--init", run), data)
    (ours,) = qwen.losses(tmp_path / "ours", "--init", run, data=data)
    assert stock_loss(stock_model(export), inputs, row) == pytest.approx(ours, abs=1e-4)


def test_an_export_keeps_the_draft_head_and_the_fp32_vectors(tmp_path):
    _, export = exported(QWEN_3_5, tmp_path, dtype="auto")
    old, new = (
        pretrained.read_tensors(*pretrained.weight_files(f)) for f in (QWEN_3_5.model, export)
    )
    kept = [name for name in old if name.startswith("mtp.") or old[name].dtype == torch.float32]
    assert len(kept) == 15 + 2 * 6
    assert_identical({name: new[name] for name in kept}, {name: old[name] for name in kept})


@pytest.mark.parametrize("thinking", [False, True])
def test_an_export_prompts_and_stops_as_its_run_did(thinking, tmp_path):
    flags = ("--system", "Be brief.", "--max-frames", 6, *["--thinking"] * thinking)
    run, export = exported(QWEN_3_5, tmp_path, *flags)
    trained, shipped = QWEN_3_5.prompter("--init", run), QWEN_3_5.prompter("--model", export)
    prompt = trained.row(question([], "Q")).prompt().ids
    assert shipped.row(question([], "Q")).prompt().ids == prompt
    assert shipped.opts.max_frames == 6

    how = {"add_generation_prompt": True, "tokenize": False}
    text = shipped.tokenizer.apply_chat_template([{"role": "user", "content": "Q"}], **how)
    assert text == trained.decode(prompt)
    assert transformers.GenerationConfig.from_pretrained(export).eos_token_id == trained.stops


# ------------------------------------------------------------------------------------------ experts


def with_experts(qwen, tmp_path):
    """The fixture's sizes and tokenizer, with random experts, as transformers saves them."""
    config = json.loads((qwen.model / "config.json").read_text())
    kind, text = config.pop("model_type") + "_moe", config["text_config"]
    del text["model_type"], config["vision_config"]["model_type"], config["architectures"]
    text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    text |= {"shared_expert_intermediate_size": 16, "initializer_range": 0.1, "dtype": "float32"}

    folder = tmp_path / "experts"
    shutil.copytree(qwen.model, folder, ignore=shutil.ignore_patterns("model*"))
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **config)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return folder


@both
def test_a_model_with_experts_takes_lora_and_exports_whole(qwen, tmp_path):
    run, export = exported(qwen, tmp_path, "--model", with_experts(qwen, tmp_path))
    assert_stock_agrees(qwen, run, export, tmp_path)


@pytest.mark.parametrize("flags", [("--tune", "full"), ("--quantize", "4bit")])
def test_experts_are_neither_tuned_nor_quantised(flags, tmp_path):
    assert "has experts" in refusal(
        QWEN_3.prompter, "--model", with_experts(QWEN_3, tmp_path), *flags
    )


@pytest.mark.parametrize("layout", ["apart", "transposed"])
def test_experts_are_stacked_one_at_a_time_as_they_are_placed(layout, tmp_path):
    opts = QWEN_3.prompter("--model", with_experts(QWEN_3, tmp_path)).opts
    loaded = QWEN_3.module.load_model(opts).state_dict()
    wanted = {name: own for name, own in loaded.items() if ".experts." in name}
    wanted = {name: own for name, own in wanted.items() if own.shape[1] != own.shape[2]}

    stored = {}
    for name, stack in wanted.items():
        experts, _, kind = name.rpartition(".")
        kinds = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for n, matrix in enumerate(stack if layout == "apart" else []):
            names = [f"{experts}.{n}.{own}.weight" for own in kinds]
            stored |= zip(names, matrix.chunk(len(kinds)), strict=True)
        if layout == "transposed":
            stored[name] = stack.mT.contiguous()

    pretrained.stack_experts(stored, pretrained.on_meta(QWEN_3.module.Model, opts))
    assert wanted and all(own.untyped_storage().nbytes() <= 4 for own in stored.values())
    assert_identical({name: pretrained.made(own) for name, own in stored.items()}, wanted)


def test_sharded_experts_give_the_same_losses(tmp_path):
    model = ("--model", with_experts(QWEN_3, tmp_path))
    alone = QWEN_3.train(tmp_path / "alone", *model)
    launch(QWEN_3, QWEN_3.training(tmp_path / "run", *model, "--shard", "--batch-size", 2), ranks=2)
    assert steps(tmp_path / "run") == pytest.approx(steps(alone), abs=1e-4)


def test_the_estimate_of_memory_counts_the_experts(tmp_path):
    folder = with_experts(QWEN_3, tmp_path)
    config = json.loads((folder / "config.json").read_text())
    text = {"hidden_size": 2048, "num_hidden_layers": 48, "moe_intermediate_size": 768}
    text |= {"num_experts": 128, "num_experts_per_tok": 8, "num_local_experts": 128}  # 30B-A3B's
    config["text_config"] |= text
    (folder / "config.json").write_text(json.dumps(config))

    opts = QWEN_3.prompter("--model", folder, "--dtype", "bf16").opts
    sizes = memory.measure(
        QWEN_3.module.Model, QWEN_3.module.Prompter(opts), QWEN_3.module.model_sizes
    )
    assert 58e9 < memory.weight_bytes(opts, sizes) < 62e9
    assert memory.weight_bytes(opts.but(shard=True), sizes, ranks=8) < 15e9
    assert sizes.also_kept == pytest.approx(3.4e6, rel=0.05)


# -------------------------------------------------------------------------------------- the card


@both
def test_the_cards_vllm_command_serves_the_model_as_it_trained(qwen, tmp_path):
    folder = tmp_path / "model"
    shutil.copytree(qwen.model, folder)
    calls = "<tool_call><function=" if qwen is QWEN_3_5 else "<tool_call>"
    template = qwen.prompter().template + f"{{# {calls} #}}"
    (folder / "chat_template.jinja").write_text(template)

    flags = ("--model", folder, "--max-length", 100, "--max-frames", 8)
    export = qwen.run("--mode", "export", *flags, "--out", tmp_path / "export")
    words = shlex.split(re.search("vllm serve.*", (export / "README.md").read_text())[0])
    value = dict(itertools.pairwise(words))
    assert value["--max-model-len"] == "112"
    assert json.loads(value["--override-generation-config"]) == {"temperature": 0}
    frames = {"num_frames": 8, "max_frames": 8, "fps": 2}
    assert json.loads(value["--media-io-kwargs"]) == {"video": frames}
    assert "--enable-auto-tool-choice" in words
    assert value["--tool-call-parser"] == ("qwen3_coder" if qwen is QWEN_3_5 else "hermes")


@pytest.mark.parametrize("size", [(2, 2), (6, 70), (48, 48), (1, 5)])
def test_the_position_table_is_resized_as_torch_does_even_under_autocast(size):
    table = torch.randn(5, 48, 48, generator=torch.Generator().manual_seed(0))
    wanted = torch.nn.functional.interpolate(table[None], size, mode="bilinear", align_corners=True)
    with torch.autocast("cpu", torch.bfloat16):
        assert relative_error(QWEN_3.module.interpolate(table, *size), wanted[0]) < 1e-5
