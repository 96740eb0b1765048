"""BLIP-2's two stages against LAVIS's numbers, from parts, and in stock transformers."""

import json
import shutil
from functools import partial

import pytest
import torch
import transformers
from harness import (
    BLIP_1,
    BLIP_2,
    FIXTURES,
    REFERENCE,
    assert_identical,
    assert_matches_reference,
    launch,
    learnt,
    lines,
    needs_release,
    read_json,
    refusal,
    relative_error,
    steps,
    tensor_table,
    weights,
    write_lines,
)
from safetensors.torch import load_file
from test_internvl import small_tower

import common
import train_blip2 as blip2
from vltune import ranks
from vltune.data import loader
from vltune.data.images import standardise
from vltune.model import pretrained, tuning
from vltune.run import checkpoints

EXPECTED = json.loads((BLIP_1.folder / "expected.json").read_text())
LAVIS = ("--model", BLIP_1.model, "--init", BLIP_1.folder / "lavis/blip2_pretrained.pth")
LAVIS += ("--caption-length", 32)
LOSSES = ["loss_itc", "loss_itm", "loss_lm"]


def loaded(*flags):
    prompter = BLIP_1.prompter(*flags)
    return blip2.load_model(prompter.opts), prompter, prompter.pairs(BLIP_1.rows(prompter))


def fixed_negatives(start=0, stop=8):
    turns = iter(
        EXPECTED["negatives"][name][start:stop] for name in ("image_for_text", "text_for_image")
    )
    return lambda *_: torch.tensor(next(turns))


@pytest.mark.reference
def test_ids_similarities_matching_logits_and_captions_match_lavis():
    model, prompter, pairs = loaded(*LAVIS)
    assert pairs.ids.tolist() == [sample["input_ids"] for sample in EXPECTED["samples"]]
    images = blip2.image_vectors(
        model, blip2.qformer(model, model.image_features(pairs.pictures))[0]
    )
    cosines = blip2.similarity(images, blip2.text_vectors(model, pairs.ids, pairs.keep))
    torch.testing.assert_close(cosines, torch.tensor(EXPECTED["similarity"]), atol=1e-4, rtol=0)
    texts = [prompter.caption(sample.turns[-1].content) for sample in pairs.samples]
    logits = torch.stack(
        [blip2.match_scores(model, prompter, sample.images[0], texts) for sample in pairs.samples]
    )
    torch.testing.assert_close(logits, torch.tensor(EXPECTED["itm_logits"]), atol=1e-4, rtol=0)
    greedy = [
        [i for i in sample["greedy_ids"] if i not in prompter.stops]
        for sample in EXPECTED["samples"]
    ]
    assert blip2.stage_1_generate(model, prompter, pairs) == greedy
    assert all(
        blip2.clean(text) == cleaned for text, cleaned in EXPECTED["caption_cleaning_examples"]
    )


@pytest.mark.reference
def test_the_three_losses_and_their_gradients_match_lavis(monkeypatch):
    model, prompter, pairs = loaded(*LAVIS)
    monkeypatch.setattr(blip2, "hard_negatives", fixed_negatives())
    losses = blip2.stage_1_losses(model.requires_grad_(), prompter, pairs, [list("abcdefgh")])[0]
    assert losses.tolist() == pytest.approx([EXPECTED[name] for name in LOSSES], abs=1e-4)
    losses.sum().backward()
    theirs = {
        n[5:]: t
        for n, t in load_file(BLIP_1.folder / "expected.safetensors").items()
        if n.startswith("grad.")
    }
    assert len(theirs) == 6
    assert all(
        relative_error(model.get_parameter(n).grad, t) < 1e-4
        for n, t in blip2.renamed(theirs).items()
    )


@pytest.mark.reference
def test_evaluation_matches_lavis(tmp_path):
    predictions = BLIP_1.evaluate(
        tmp_path, *LAVIS, "--rerank", EXPECTED["options"]["k_test"], "--eval-batch-size", 8
    )
    assert [row["loss"] for row in predictions] == pytest.approx(
        [s["loss_lm"] for s in EXPECTED["samples"]], abs=1e-4
    )
    assert [row["prediction"] for row in predictions] == [
        s["greedy_text"] for s in EXPECTED["samples"]
    ]
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert [metrics[name] for name in LOSSES[::2]] == pytest.approx(
        [EXPECTED[name] for name in LOSSES[::2]], abs=1e-4
    )
    theirs = [EXPECTED["retrieval"][f"{way}_r{k}"] / 100 for way in ("txt", "img") for k in (1, 5)]
    assert [metrics[f"{way}_r{k}"] for way in ("i2t", "t2i") for k in (1, 5)] == theirs


def as_in_the_fixture(folder, _script):
    """Each rank takes four rows and their stored negatives, and saves what it computes."""
    loader.step_order = lambda *_: [list(range(4 * ranks.rank(), 4 * ranks.rank() + 4))]
    losses, save = blip2.stage_1_losses, checkpoints.Saver.save

    def spy(model, *args):
        blip2.hard_negatives = fixed_negatives(4 * ranks.rank(), 4 * ranks.rank() + 4)
        result = losses(model, *args)
        torch.save(result[0], folder / f"{ranks.rank()}.pt")
        return result

    def clip(_flat, parameters, _limit):
        gradients.update({id(parameter): parameter.grad.norm() for parameter in parameters})
        return torch.zeros(())

    def save_gradients(saver, step):
        tuned = saver.trainable
        torch.save(
            {name: gradients[id(weight)] for name, weight in tuned.weights.items()},
            folder / "norms.pt",
        )
        save(saver, step)

    gradients = {}
    blip2.stage_1_losses, common.clip, checkpoints.Saver.save = spy, clip, save_gradients


@pytest.mark.reference
def test_two_ranks_match_lavis(tmp_path):
    flags = BLIP_1.training(tmp_path / "run", *LAVIS, "--max-steps", 1, "--dropout", 0)
    launch(BLIP_1, flags, 2, partial(as_in_the_fixture, tmp_path))
    for rank, theirs in enumerate(EXPECTED["two_ranks"]["losses"]):
        assert torch.load(tmp_path / f"{rank}.pt").tolist() == pytest.approx(
            [theirs[n] for n in LOSSES], abs=1e-4
        )
    norms, theirs = (
        torch.load(tmp_path / "norms.pt"),
        blip2.renamed(EXPECTED["two_ranks"]["grad_norms"]),
    )
    assert {name: norms[name].item() for name in theirs} == pytest.approx(theirs, rel=1e-4)


@pytest.mark.parametrize("flags", [(), ("--train-vision", "--grad-accum", 2, "--batch-size", 1)])
def test_ranks_with_uneven_or_no_rows_finish_and_evaluate_like_one(flags, captions, tmp_path):
    (tmp_path / "torn.png").write_text("no image")
    data = write_lines(captions, [*lines(captions), {"image": "torn.png", "caption": "a"}])
    scoring = ("--rerank", 3, "--eval-batch-size", 3)
    two = ("--batch-size", 2, "--max-steps", 6, "--val-data", data, *scoring, *flags)
    launch(BLIP_1, BLIP_1.training(tmp_path / "run", *two, data=data), 2)
    assert len(steps(tmp_path / "run")) == 6 and None not in steps(tmp_path / "run", "grad_norm")
    BLIP_1.evaluate(tmp_path / "one", "--init", tmp_path / "run", *scoring, data=data)
    one, two = (
        read_json(tmp_path / name / "metrics.json") | {"notes": 0, "on": 0}
        for name in ("one", "run")
    )
    for key in ("intervals", "thresholds", "decoding"):
        assert two.pop(key) == one.pop(key)
    assert two.pop("comparisons")["before"]["rows"] == 8
    two.pop("majority_answer", None)
    assert two == pytest.approx(one, abs=1e-4)
    assert len(lines(tmp_path / "run/predictions.jsonl")) == 8


def test_negatives_follow_the_softmax_and_are_never_of_the_same_image():
    torch.manual_seed(0)
    logits, same = (
        torch.tensor([9.0, 0.2, 9.0, 0.8]).log(),
        torch.tensor([True, False, True, False]),
    )
    drawn = blip2.hard_negatives(logits.repeat(5000, 1), same).bincount(minlength=4) / 5000
    assert drawn[same].sum() == 0 and drawn[3] == pytest.approx(0.8, abs=0.02)


def test_retrieval_in_blocks_equals_the_whole_matrix():
    images, texts = torch.randn(1500, 8, 4), torch.randn(4000, 4)  # two blocks each way
    whole = blip2.similarity(images, texts)
    for (values, _), expected in zip(
        blip2.best_matches(images, texts, 10), (whole, whole.T), strict=True
    ):
        torch.testing.assert_close(values, expected.topk(10).values)


def test_ask_captions_or_ranks(capsys):
    image, texts = BLIP_1.folder / "images/0.png", [row["caption"] for row in lines(BLIP_1.samples)]
    BLIP_1.run("--mode", "ask", *LAVIS, "--image", image)
    assert capsys.readouterr().out.strip() == EXPECTED["samples"][0]["greedy_text"]
    BLIP_1.run("--mode", "ask", *LAVIS, "--image", image, "--prompt", *texts)
    ranked = [line.split("  ")[-1] for line in capsys.readouterr().out.splitlines()]
    assert ranked == [
        text for _, text in sorted(zip(EXPECTED["similarity"][0], texts, strict=True), reverse=True)
    ]


def test_quilt_trains_everything_but_the_tower_and_says_that_the_head_is_new(tmp_path, capsys):
    run = BLIP_1.train(tmp_path, data=FIXTURES / "formats/caption/quilt1m.csv")
    assert "starts untrained" in capsys.readouterr().out
    base, trained = tuning.named_weights(loaded()[0]), weights(run)
    assert trained.keys() == {name for name in base if not name.startswith("vision_model.")}
    assert not any(
        torch.equal(trained[name], base[name]) for name in trained if "key.bias" not in name
    )
    assert steps(run) == pytest.approx(
        [sum(three) for three in zip(*(steps(run, n) for n in LOSSES), strict=True)]
    )


def test_augmenting_replaces_the_cache_and_repeats_exactly(captions, tmp_path):
    runs = [
        BLIP_1.train(tmp_path / str(workers), "--augment", "--workers", workers, data=captions)
        for workers in (0, 1)
    ]
    assert_identical(weights(runs[0]), weights(runs[1]))
    assert not (runs[0] / "cache").exists() and steps(runs[0]) != steps(
        BLIP_1.train(tmp_path / "plain", data=captions)
    )


def test_an_export_loads_in_stock_transformers_and_keeps_head_and_temperature(tmp_path):
    run = BLIP_1.train(tmp_path / "run", *LAVIS)
    BLIP_1.run("--mode", "export", "--init", run, "--out", tmp_path / "merged")
    model, prompter, pairs = loaded("--init", run)
    assert_identical(loaded("--model", tmp_path / "merged")[0].state_dict(), model.state_dict())
    stock, report = transformers.Blip2ForImageTextRetrieval.from_pretrained(
        tmp_path / "merged", output_loading_info=True
    )
    assert not any(report.values())
    pixels = standardise(torch.stack([p.pixels for p in pairs.pictures]), **prompter.config.pixels)
    theirs = stock(
        pixels, pairs.ids, pairs.keep.long(), use_image_text_matching_head=True
    ).logits_per_image
    ours = blip2.matching_logits(model, model.image_features(pairs.pictures), pairs.ids, pairs.keep)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.reference
def test_the_opt_fixture_matches(tmp_path):
    case = json.loads((BLIP_2.folder / "expected.json").read_text())
    slot = case["options"]["image_token_id"]
    assert_matches_reference(BLIP_2, case, tmp_path, "--caption-length", 32, slot=slot)


def small_bert(folder):
    vocabulary = (BLIP_1.model / "vocab.txt").read_text(encoding="utf-8").splitlines()
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
        "intermediate_size": 40,
    }
    transformers.BertForMaskedLM(
        transformers.BertConfig(vocab_size=len(vocabulary), **sizes)
    ).save_pretrained(folder)
    shutil.copy(BLIP_1.model / "vocab.txt", folder)
    return folder


def small_t5(folder):
    config = transformers.T5Config(
        vocab_size=448, d_model=32, d_kv=8, d_ff=40, num_layers=1, decoder_start_token_id=1
    )
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(BLIP_2.model).save_pretrained(folder)
    return folder


def reloads_and_exports(run, tmp_path):
    logged = lines(run / "predictions.jsonl")
    BLIP_1.run("--mode", "export", "--init", run, "--out", run / "merged")
    for flags in (("--init", run), ("--model", run / "merged")):
        again = BLIP_1.evaluate(tmp_path / "eval", *flags)
        assert [row["loss"] for row in again] == pytest.approx(
            [row["loss"] for row in logged], abs=1e-4
        )
        assert [row["prediction"] for row in again] == [row["prediction"] for row in logged]


def test_both_stages_from_parts(tmp_path):
    parts = (
        "--vision-model",
        small_tower("dinov2", tmp_path / "dino"),
        "--text-model",
        small_bert(tmp_path / "bert"),
    )
    parts += ("--queries", 3, "--qformer-layers", 2)
    fresh, bert = loaded(*parts)[0], transformers.BertForMaskedLM.from_pretrained(tmp_path / "bert")
    assert torch.equal(
        fresh.qformer.encoder.layer[1].output_query.dense.weight,
        bert.bert.encoder.layer[1].output.dense.weight,
    )
    assert torch.equal(fresh.caption_head[0].weight, bert.cls.predictions.transform.dense.weight)
    one = BLIP_1.train(tmp_path / "one", *parts, "--val-data", BLIP_1.samples)
    reloads_and_exports(one, tmp_path)
    assert "--text-model" in refusal(BLIP_1.train, tmp_path / "two", "--stage", 2, "--init", one)
    second = (
        "--stage",
        2,
        "--init",
        one,
        "--text-model",
        small_t5(tmp_path / "t5"),
        "--val-data",
        BLIP_1.samples,
    )
    two = BLIP_1.train(tmp_path / "two", *second, "--tune", "lora", "--projector-lr", 0)
    assert torch.equal(learnt(two)["query_tokens"], weights(one)["query_tokens"])
    reloads_and_exports(two, tmp_path)


def test_a_t5_on_the_release_tower_exports_to_stock_transformers_with_the_same_loss(
    captions, tmp_path
):
    data = write_lines(
        captions,
        [{"image": f"{i}.png", "question": "what " * i, "answer": "a " * i} for i in (1, 3)],
    )
    second = (
        "--stage",
        2,
        "--model",
        BLIP_1.model,
        "--text-model",
        small_t5(tmp_path / "t5"),
        "--val-data",
        data,
    )
    run = BLIP_1.train(tmp_path / "run", *second, data=data)
    BLIP_1.run("--mode", "export", "--init", run, "--out", tmp_path / "merged")
    stock, prompter = (
        transformers.Blip2ForConditionalGeneration.from_pretrained(tmp_path / "merged"),
        BLIP_1.prompter("--init", run),
    )
    for row, line in zip(
        BLIP_1.rows(prompter, data), lines(run / "predictions.jsonl"), strict=True
    ):
        ids = torch.tensor([[stock.config.image_token_index if i < 0 else i for i in row.ids]])
        pixels = standardise(row.pictures[0].pixels[None], **prompter.config.pixels)
        loss = stock(pixels, ids[:, : row.prompt_length], labels=ids[:, row.prompt_length :]).loss
        assert loss.item() == pytest.approx(line["loss"], abs=1e-4)


@needs_release
def test_the_real_config_builds_the_real_tensors_and_steps_on_the_meta_device():
    release = REFERENCE / "blip2/release"
    prompter = BLIP_1.prompter("--model", release, "--train-vision")
    model = pretrained.on_meta(blip2.Model, prompter.opts)
    middle = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
    middle = blip2.without("^vision_model", middle)
    model.vision_model.post_layernorm = torch.nn.Identity()
    assert middle == blip2.renamed(tensor_table(release / "tensors_lavis.tsv"))
    shapes = {
        name: list(t.shape)
        for name, t in model.state_dict().items()
        if not name.startswith(("caption_", "temp"))
    }
    assert shapes == blip2.renamed(tensor_table(release / "tensors.tsv"))
    pairs, prompter.opts.device = prompter.pairs(BLIP_1.rows(prompter)).to("meta"), "meta"
    blip2.stage_1_losses(model, prompter, pairs, [list("abcdefgh")])[
        0
    ].sum().backward()  # reading any value would raise
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_rows_and_answers_end_within_the_language_models_positions(captions, tmp_path):
    positions = BLIP_2.prompter().positions
    rows = [{"image": "0.png", "question": "a " * n, "answer": "*"} for n in range(positions)]
    flags = ("--max-length", 10_000, "--max-new-tokens", 20)
    data = write_lines(captions, rows[-40:][::2] + rows[1:12])
    found = BLIP_2.evaluate(tmp_path / "eval", *flags, data=data)
    skipped = lines(tmp_path / "eval/skipped.jsonl")
    assert len(found) > 11 and skipped and all("positions" in row["reason"] for row in skipped)


def test_an_image_smaller_than_a_patch_is_refused(tmp_path):
    assert "one patch" in refusal(BLIP_1.train, tmp_path / "run", "--image-size", 4)


@pytest.mark.parametrize(("stage", "times"), [(BLIP_1, 8), (BLIP_2, 13)], ids=["1", "2"])
def test_captions_train_whole_unless_a_length_is_given(stage, times, captions):
    """They are longer than LAVIS's 32 tokens, and fit the 64 positions of the tiny Q-Former."""
    data = write_lines(captions, [{"image": "0.png", "caption": "a red circle " * times}])
    (whole,), (cut,) = (
        stage.rows(stage.prompter(*own), data) for own in ((), ("--max-length", 20))
    )
    said = stage.prompter().decode([label for label in whole.labels if label >= 0])
    assert said.count("circle") == times and sum(label >= 0 for label in whole.labels) > 32
    assert sum(label >= 0 for label in cut.labels) <= 20


@pytest.mark.slow
def test_compiled_layers_give_the_eager_losses(captions, tmp_path):
    flags = ("--batch-size", 3, "--dropout", 0)
    with torch.compiler.set_stance(force_backend="eager"):
        compiled = BLIP_1.train(tmp_path / "compiled", *flags, "--compile", data=captions)
    eager = BLIP_1.train(tmp_path / "eager", *flags, data=captions)
    assert steps(compiled) == pytest.approx(steps(eager), rel=1e-4)
