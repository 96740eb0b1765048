"""Generation, probabilities and chats."""

import base64
import math
import shutil

import PIL.Image
import pytest
import torch
import transformers
from harness import QWEN, QWEN_3, lines, read_json, refusal, write_lines

from vltune.data.samples import question
from vltune.tree import generation

LABELS = ("a red circle", "a red box", "no")


def loaded(script, **options):
    flags = {"dropout": 0} if script.family == "blip2" else {}
    return script.module.load(script.model, device="cpu", max_new_tokens=6, **flags | options)


# --------------------------------------------------------------------------------------- generation


@pytest.mark.every_script
def test_rows_that_wait_for_a_slot_get_the_answers_that_they_get_alone(chat):
    model, prompter = chat.loaded()
    prompts = [row.prompt() for row in chat.rows(prompter)]
    first = chat.generated(model, prompter, prompts[:1])[0].ids
    prompter.stops = [first[2]]  # so that some end early
    alone = [chat.generated(model, prompter, [prompt])[0].ids for prompt in prompts]
    prompter.opts.eval_batch_size = 2
    assert [reply.ids for reply in chat.generated(model, prompter, prompts)] == alone
    assert len(set(map(len, alone))) > 1


def test_a_long_answer_holds_up_no_other_and_outgrows_its_first_room(monkeypatch):
    model, prompter = QWEN_3.loaded("--eval-batch-size", 2, "--max-new-tokens", 140)
    prompter.stops = [7]
    rounds = []

    def pick(logits, answers, _opts):
        rounds.append(len(answers))
        is_long = torch.tensor(
            [answer.seed.endswith(" 0") or len(answer) < 2 for answer in answers]
        )
        return torch.where(is_long, logits[:, 8:].argmax(1) + 8, 7)

    monkeypatch.setattr(generation.answers, "pick_tokens", pick)
    prompts = [prompter.row(question([], f"{number}?")).prompt() for number in range(20)]
    replies = QWEN_3.generated(model, prompter, prompts)
    assert [len(reply.ids) for reply in replies] == [140] + [2] * 19
    assert len(rounds) == 140

    whole = prompter.packed([prompts[0].continued(replies[0].ids, supervised=True)], 1)[0]
    losses = QWEN_3.module.token_losses(model, whole)
    assert math.log(replies[0].confidence + 1e-300) == pytest.approx(
        max(-losses.sum().item(), -690.8), abs=0.1
    )


def test_a_shared_prompt_is_stored_once(captions, monkeypatch):
    stored, store = [], generation.KVCache.store
    monkeypatch.setattr(
        generation.KVCache, "store", lambda *own: (stored.append(len(own[2])), store(*own))
    )
    ask, image = loaded(QWEN_3), captions.parent / "0.png"
    ask(image, "Well?")
    answers = ask.batch([(image, "Well?")] * 8, temperature=1)
    assert stored[0] == stored[1] and len(stored) == 2
    assert len(set(answers)) > 4  # and yet equal rows sample apart


# ------------------------------------------------------------------------------------ probabilities


@pytest.mark.every_script
def test_labels_have_the_probabilities_of_the_same_rows_losses(decoder, captions, tmp_path):
    rows = [
        {"image": f"{i}.png", "question": "What?", "answer": own} for i in (0, 1) for own in LABELS
    ]
    data = write_lines(captions, rows)
    scored = decoder.evaluate(tmp_path / "eval", "--labels", *LABELS, data=data)
    answers = decoder.run(
        "--mode", "predict", "--labels", *LABELS, "--data", data, "--out", tmp_path / "p"
    )

    for start in (0, 3):
        totals = torch.tensor([row["loss"] * row["tokens"] for row in scored[start : start + 3]])
        wanted = dict(zip(LABELS, totals.neg().log_softmax(0).tolist(), strict=True))
        for line in (scored[start], lines(answers / "predictions.jsonl")[start]):
            found = {label: math.log(share) for label, share in line["probabilities"].items()}
            assert found == pytest.approx(wanted, abs=1e-3)
            assert line["prediction"] == max(wanted, key=wanted.get)


def test_many_labels_share_their_question():
    prompter = QWEN_3.prompter("--labels", *map(str, range(20)))
    sample = QWEN_3.rows(prompter)[0].sample
    batch = prompter.batch([sample], training=False)
    assert sum(len(pack.ids) for pack in batch.prompts) < len(batch.rows[0].ids) + 20 * 4


def test_confidence_is_the_probability_of_the_generated_tokens(chat):
    model, prompter = chat.loaded("--max-new-tokens", 4)
    prompt = chat.rows(prompter)[0].prompt()
    (reply,) = chat.generated(model, prompter, [prompt])
    (pack,) = prompter.packed([prompt.continued(reply.ids, supervised=True)], 1)
    loss = chat.module.token_losses(model, pack).sum().item()
    assert math.log(reply.confidence) == pytest.approx(-loss, abs=1e-3)


def test_eval_and_predict_score_the_same_answers_alike(captions, tmp_path):
    said = loaded(QWEN)(tmp_path / "0.png").strip()
    rows = [{"image": "0.png", "captions": [said, "x", "y"]}, {"image": "1.png", "captions": ["z"]}]
    flags = ("--data", write_lines(captions, rows), "--metrics", "anls", "--max-new-tokens", 6)
    scores = [
        QWEN.run("--mode", mode, *flags, "--out", tmp_path / mode) for mode in ("eval", "predict")
    ]
    evaluated, predicted = (read_json(folder / "metrics.json") for folder in scores)
    assert evaluated["anls"] == predicted["anls"] == predicted["exact_match"] == 0.5


def test_one_label_is_no_choice(captions):
    assert "two or more" in refusal(QWEN.run, "--mode", "eval", "--data", captions, "--labels", "a")


# -------------------------------------------------------------------------------------- from Python


def test_a_chat_takes_an_image_in_every_form(chat, captions):
    ask, path = loaded(chat), captions.parent / "0.png"
    uri = "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()
    parts = [
        {"type": "image", "image": own} for own in (path, path.read_bytes(), PIL.Image.open(path))
    ]
    parts.append({"type": "image_url", "image_url": {"url": uri}})

    def first_turn(part):
        return [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]

    answers = [ask.chat(first_turn(part)) for part in parts]
    assert {tuple(own.ids) for own in answers} == {
        tuple(ask(path.read_bytes(), "<image>What?").ids)
    }

    later = [{"role": "assistant", "content": "a box"}, {"role": "user", "content": "Sure?"}]
    assert ask.chat(first_turn(parts[0]) + later).confidence != answers[0].confidence


def test_options_hold_for_one_call(captions):
    ask, image = loaded(QWEN_3), captions.parent / "0.png"
    usual = ask(image)
    assert len(ask(image, max_new_tokens=2).ids) == 2
    assert ask(image, labels=["yes", "no"]).probabilities.keys() == {"yes", "no"}
    assert ask(image, temperature=1) != ask(image, temperature=1)
    assert ask(image, temperature=1, seed=3) == ask(image, temperature=1, seed=3)
    assert ask(image) == usual
    with pytest.raises(TypeError, match="load"):
        ask(image, max_pixels=1)


def test_text_in_a_prompt_or_an_address_never_opens_a_file(captions, monkeypatch):
    ask, path = loaded(QWEN), captions.parent / "0.png"
    monkeypatch.setattr(PIL.Image, "open", pytest.fail)
    ask(None, f"<img>{path}</img> What?")
    ask.chat([{"role": "user", "content": f"<|vision_start|>{path}<|vision_end|>"}])
    with pytest.raises(ValueError, match="data:"):
        ask.chat([{"role": "user", "content": [{"type": "image_url", "image_url": str(path)}]}])


def test_a_video_that_is_replaced_is_read_anew(tmp_path):
    pytest.importorskip("av")
    ask, (a, b) = loaded(QWEN_3), (QWEN_3.folder / f"videos/{i}.mp4" for i in (0, 1))
    ask(shutil.copy(a, tmp_path / "clip.mp4"))
    shutil.copy(b, tmp_path / "clip.mp4")
    batch = ask.batch([(tmp_path / "clip.mp4", None), (a, None)])
    assert [own.confidence for own in batch] == pytest.approx(
        [ask(b).confidence, ask(a).confidence], rel=1e-3
    )


def test_load_leaves_its_hosts_settings_alone(script, captions):
    def settings():
        libraries = transformers.logging.get_verbosity(), PIL.Image.MAX_IMAGE_PIXELS
        switches = torch.is_grad_enabled(), torch.backends.cuda.cudnn_sdp_enabled()
        return libraries, switches, torch.get_rng_state().tolist()

    torch.backends.cuda.enable_cudnn_sdp(True)
    before = settings()
    loaded(script)(captions.parent / "0.png", temperature=1)
    assert settings() == before and PIL.Image.MAX_IMAGE_PIXELS
