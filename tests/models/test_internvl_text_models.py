"""Any --text-model gives the numbers of its own forward pass, or is refused."""

import pytest
import torch
import transformers
from harness import INTERNVL, QWEN, refusal, relative_error

import train_internvl
from vltune.tree import packing

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 512}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}

# For each kind: what its config needs, and what the user is told.
KINDS = {
    "granite": ({"logits_scaling": 8.0, "embedding_multiplier": 3.0}, ""),
    "cohere": ({"logit_scale": 0.25}, ""),
    "gemma3_text": ({"head_dim": 16, "final_logit_softcapping": 2.0}, ""),
    "opt": ({"ffn_dim": 32, "word_embed_proj_dim": 32, "init_std": 0.3}, ""),
    "falcon": ({}, "runs alone"),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, "runs alone"),
}


def text_model(kind, folder, **more):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | more)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(QWEN.model).save_pretrained(folder)
    return folder


def joined(folder, *flags):
    flags = ("--model", INTERNVL.model, "--text-model", folder, "--image-size", 56, *flags)
    prompter = INTERNVL.prompter("--max-tiles", 1, *flags)
    return train_internvl.load_model(prompter.opts), prompter


def embeddings(model, prompter, row):
    pack = packing.merge_rows([row])
    x = model.language_model.get_input_embeddings()(pack.ids.clamp(min=0))
    if row.pictures:
        x = pack.fill(x, model.image_features(pack.pictures))
    return x[None]


@pytest.mark.parametrize("kind", KINDS)
def test_packed_rows_have_the_models_own_losses_gradients_and_answers(kind, tmp_path, capsys):
    settings, note = KINDS[kind]
    model, prompter = joined(text_model(kind, tmp_path, **settings), "--max-new-tokens", 4)
    said = capsys.readouterr().out
    assert note in said and bool(said) == bool(note)

    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    rows = INTERNVL.rows(prompter)[:3]
    rows.append(rows[0])
    projector = model.multi_modal_projector.linear_2.weight.requires_grad_()
    pack = packing.merge_rows(rows)
    ours = [own.mean() for own in train_internvl.token_losses(model, pack).split(pack.counts)]
    theirs = []
    for row in rows:
        inputs = {"inputs_embeds": embeddings(model, prompter, row), "use_cache": False}
        theirs.append(stock(**inputs, labels=torch.tensor([row.labels])).loss)
    assert torch.stack(ours).tolist() == pytest.approx(torch.stack(theirs).tolist(), abs=1e-4)
    gradients = [torch.autograd.grad(sum(losses), projector)[0] for losses in (ours, theirs)]
    assert relative_error(*gradients) < 1e-4

    prompts = [row.prompt() for row in rows]
    prompter.stops = []
    with torch.no_grad():
        answers = [reply.ids for reply in INTERNVL.generated(model, prompter, prompts)]
        for prompt, ids in zip(prompts, answers, strict=True):
            x = embeddings(model, prompter, prompt.continued(ids))
            chosen = stock(inputs_embeds=x, use_cache=False).logits[0].argmax(-1)
            assert len(ids) == 4 and ids == chosen[-5:-1].tolist()


def test_a_leak_is_found_in_half_precision_however_small(tmp_path):
    folder = text_model("lfm2", tmp_path, **KINDS["lfm2"][0], initializer_range=0.01)
    model, _ = joined(folder, "--dtype", "bf16")
    assert model.language_model.runs_rows_alone


def test_logits_that_are_scaled_in_an_unknown_way_are_refused(tmp_path, monkeypatch):
    forward = transformers.LlamaForCausalLM.forward

    def doubled(self, position_ids=None, **inputs):
        output = forward(self, position_ids=position_ids, **inputs)
        output.logits = 2 * output.logits
        return output

    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", doubled)
    assert "own forward pass" in refusal(joined, text_model("llama", tmp_path))


def test_a_model_that_looks_ahead_is_refused(tmp_path):
    assert "choose another" in refusal(joined, text_model("bert", tmp_path))


def test_rows_and_answers_stay_within_a_sliding_window(tmp_path):
    model, prompter = joined(text_model("mistral", tmp_path, sliding_window=40))
    short = train_internvl.api.question([], "?")
    with pytest.raises(ValueError, match="sees 40 at once"):
        prompter.row(train_internvl.api.question([], "what? " * 40))

    prompter.opts.max_new_tokens = 100
    prompt = prompter.row(short).prompt()
    (reply,) = INTERNVL.generated(model, prompter, [prompt])
    assert len(prompt.ids) + len(reply.ids) == 40 and reply.truncated
