"""recipes/dpo.py and recipes/grpo.py. fixtures/recipes/make.py wrote TRL's numbers."""

import importlib
import json
import math
import os
import pickle
import signal
import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch
from harness import (
    FIXTURES,
    INTERNVL,
    QWEN,
    ROOT,
    SCRIPTS,
    Script,
    assert_identical,
    finish,
    launch,
    lines,
    refusal,
    relative_error,
    start,
    steps,
    weights,
    write_lines,
)
from safetensors.torch import load_file
from test_internvl_text_models import KINDS, text_model

import common
from recipes import dpo, grpo
from tools import report
from vltune import api, recipe_loader
from vltune.run.runlog import RunLog
from vltune.tree import answers
from vltune.tree.answers import Generation

HERE = FIXTURES / "recipes"
EXPECTED = json.loads((HERE / "expected.json").read_text())
REWARD = f"{__file__}:letters"
FROM_THE_ADAPTER = ("--model", QWEN.model, "--init", HERE / "adapter")


def letters(answer, row):
    return answer.count(row["letter"])


@dataclass(frozen=True)
class Recipe(Script):
    """A script's entry in the harness, run through a recipe."""

    objective: str = ""

    @classmethod
    def of(cls, objective, script=QWEN):
        flags = ("--reward", REWARD, "--samples", 4) if objective == "grpo" else ()
        return cls(script.family, script.fixture, (*script.flags, *flags), objective=objective)

    @property
    def samples(self):
        return HERE / ("pairs.jsonl" if self.objective == "dpo" else "questions.jsonl")

    def run(self, *flags):
        recipe = importlib.import_module(f"recipes.{self.objective}")
        recipe.main([self.family, *self.argv(*flags)])


DPO, GRPO = Recipe.of("dpo"), Recipe.of("grpo")
both = pytest.mark.parametrize("recipe", [DPO, GRPO], ids=["dpo", "grpo"])


def rows_of(recipe):
    rows = lines(recipe.samples)
    return [row | {"images": [str(HERE / row["images"][0])]} for row in rows]


def reward_from(tmp_path, *body):
    file = tmp_path / "mine.py"
    file.write_text("def score(answer, row):\n" + "".join(f"    {line}\n" for line in body))
    return "--reward", f"{file}:score"


def stop_after(monkeypatch, last):
    logged = RunLog.step

    def step(log, step, **values):
        logged(log, step, **values)
        if step == last:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(RunLog, "step", step)


@pytest.fixture(autouse=True)
def signal_handlers():
    """A run that fails leaves its own in place."""
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


# -------------------------------------------------------------------------------------- against TRL


@pytest.mark.parametrize("layout", [(), ("--pack-tokens", 1), ("--no-share-prefix",)])
def test_dpo_has_the_gradients_and_the_log_of_trl(tmp_path, monkeypatch, gradients, layout):
    def update(optimizer):  # as in make.py, so that the second step is far from the reference
        for weight in optimizer.param_groups[0]["params"]:
            weight.data *= -2

    monkeypatch.setattr(torch.optim.AdamW, "step", update)
    run = DPO.train(tmp_path, *FROM_THE_ADAPTER, "--max-steps", 2, *layout)
    for ours, theirs in zip(
        gradients, load_file(HERE / "gradients.safetensors")["dpo"], strict=True
    ):
        assert relative_error(ours, theirs) < 1e-5
    for name, value in EXPECTED["dpo"].items():
        assert steps(run, name)[1] == pytest.approx(value, abs=1e-5)


def replay(sampled):
    """A `generate` that gives each question the answers that TRL sampled for it."""
    waiting = [iter(group) for group in sampled]

    def generate(_model, prompter, packs, _rows):
        for sample in (sample for pack in packs for sample in pack.samples):
            yield sample, answer_of(sample, next(waiting[sample.columns["id"]]), prompter.stops)

    return generate


def answer_of(sample, ids, stops=()):
    answer = Generation(sample, stops, math.inf, seed=0)
    for token in ids:
        answer.add(token, 0.0)
    return answer


@pytest.mark.parametrize(("temperature", "tokens"), [(1.0, 512), (0.7, 512), (0.7, 1)])
def test_grpo_has_the_gradients_of_trl(tmp_path, monkeypatch, gradients, temperature, tokens):
    case = f"grpo {temperature}"
    monkeypatch.setattr(QWEN.module.Model, "generate", replay(EXPECTED[case]["sampled"]))
    flags = "--max-steps", 1, "--temperature", temperature, "--pack-tokens", tokens
    run = GRPO.train(tmp_path, *FROM_THE_ADAPTER, *flags)
    assert relative_error(gradients[0], load_file(HERE / "gradients.safetensors")[case][0]) < 1e-5
    assert steps(run, "reward") == [EXPECTED[case]["reward"]]


def replay_in_this_process(recipe):
    recipe.module.Model.generate = replay(EXPECTED["grpo 1.0"]["sampled"])


@both
def test_ranks_take_the_same_step_as_one_process(tmp_path, monkeypatch, recipe):
    flags = [*FROM_THE_ADAPTER, "--max-steps", 1 if recipe is GRPO else 2]
    three_rows = write_lines(tmp_path / "rows.jsonl", rows_of(recipe)[1:])
    two = recipe.training(tmp_path / "two", *flags, "--batch-size", 2, data=three_rows)
    launch(recipe, two, ranks=2, prepare=replay_in_this_process)
    monkeypatch.setattr(QWEN.module.Model, "generate", replay(EXPECTED["grpo 1.0"]["sampled"]))
    one = recipe.train(tmp_path / "one", *flags, data=three_rows)
    for name in ("loss", "grad_norm", "reward" if recipe is GRPO else "margin"):
        assert steps(tmp_path / "two", name) == pytest.approx(steps(one, name), rel=1e-4, abs=1e-6)


# ------------------------------------------------------------------------------------- every family


def test_dpo_starts_at_its_reference_and_comes_to_prefer_the_chosen(tmp_path, chat):
    recipe = Recipe.of("dpo", chat)
    run = recipe.train(tmp_path / "run", "--val-data", recipe.samples, "--best", "margin")
    assert steps(run)[0] == pytest.approx(math.log(2), abs=1e-5)
    scores = json.loads((run / "best/metrics.json").read_text())
    assert scores["accuracy"] == 1 and scores["margin"] > 0 and scores["loss"] < math.log(2)
    assert chat.losses(tmp_path / "after", "--init", run) != chat.losses(tmp_path / "before")


def assert_trains_on_the_sampled_chances(tmp_path, monkeypatch, chat, *more, temperature=0.7):
    """So its ids, positions and temperature are those of sampling, down to the stop token."""
    pick, answer, token_losses = (
        answers.pick_tokens,
        api.answer,
        chat.parts.token_losses,
    )
    stops, sampled, trained = [], [], []

    def picking(logits, *more):
        tokens = pick(logits, *more)
        if len(tokens) == 4 and sampled:
            tokens[1] = stops[0]
        losses = torch.nn.functional.cross_entropy(logits / temperature, tokens, reduction="none")
        sampled.extend(losses.tolist())
        return tokens

    def generating(model, prompter, *rest):
        stops.extend(prompter.stops)
        return answer(model, prompter, *rest)

    def training(*args):
        losses = token_losses(*args)
        trained.extend(losses.tolist())
        return losses

    monkeypatch.setattr(answers, "pick_tokens", picking)
    monkeypatch.setattr(api, "answer", generating)
    monkeypatch.setattr(chat.parts, "token_losses", training)
    reward = reward_from(tmp_path, "import random", "return random.random()")
    flags = "--max-steps", 1, "--batch-size", 1, "--temperature", temperature, "--max-new-tokens", 5
    Recipe.of("grpo", chat).train(tmp_path / "run", *reward, *flags, *more)
    assert 4 < len(sampled) < 20
    assert sorted(trained) == pytest.approx(sorted(sampled), abs=1e-4)


@pytest.mark.every_script
def test_grpo_trains_on_the_chances_that_it_sampled_with(tmp_path, monkeypatch, chat):
    assert_trains_on_the_sampled_chances(tmp_path, monkeypatch, chat)


CAPPED = KINDS["gemma3_text"][0]


def joined_with(kind, folder, settings):
    return "--model", INTERNVL.model, "--text-model", text_model(kind, folder, **settings)


@pytest.mark.parametrize(
    ("kind", "settings", "temperature"),
    [
        ("gpt_neox", {}, 0.7),  # in older transformers, its head has another name
        ("granite", KINDS["granite"][0], 0.7),  # it scales its logits
        ("gemma3_text", CAPPED, 0.7),  # it caps them
    ],
)
def test_grpo_does_so_with_any_text_model(tmp_path, monkeypatch, kind, settings, temperature):
    flags = joined_with(kind, tmp_path / "text", settings)
    assert_trains_on_the_sampled_chances(
        tmp_path, monkeypatch, INTERNVL, *flags, temperature=temperature
    )


def test_checkpointed_layers_are_recomputed_and_nothing_drops_out(tmp_path, monkeypatch, chat):
    calls, load_model = [], chat.parts.load_model

    def loading(opts):
        loaded = load_model(opts)
        adapted = next(own for own in loaded.modules() if hasattr(own, "lora_A"))
        for module in loaded.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.5
        adapted.register_forward_pre_hook(lambda *_: calls.append(torch.is_grad_enabled()))
        return loaded

    monkeypatch.setattr(chat.parts, "load_model", loading)
    flags = "--grad-checkpointing", "--max-steps", 1, "--batch-size", 1
    run = Recipe.of("dpo", chat).train(tmp_path, *flags)
    assert calls == [False, True, True]  # the reference, the forward pass, and the backward pass
    assert steps(run, "margin") == pytest.approx([0], abs=1e-6)


# ----------------------------------------------------------------------------------- the run folder


@both
def test_a_stopped_run_resumes_exactly(tmp_path, monkeypatch, recipe):
    flags = "--batch-size", 2, "--train-projector", "--val-data", recipe.samples
    whole = recipe.train(tmp_path / "whole", *flags)
    stop_after(monkeypatch, 1)
    with pytest.raises(SystemExit):
        recipe.train(tmp_path / "parts", *flags)
    assert len(steps(tmp_path / "parts")) == 1

    main = importlib.import_module(f"recipes.{recipe.objective}").main
    main(["qwen2vl", "--resume", "--out", str(tmp_path / "parts"), "--device", "cpu"])
    assert_identical(weights(whole), weights(tmp_path / "parts"))
    assert (whole / "metrics.json").read_text() == (tmp_path / "parts/metrics.json").read_text()


@pytest.mark.parametrize(
    ("recipe", "flag"), [(DPO, "--beta"), (GRPO, "--temperature")], ids=["dpo", "grpo"]
)
def test_resume_refuses_another_objective(tmp_path, recipe, flag):
    recipe.train(tmp_path, "--max-steps", 1)
    assert flag in refusal(recipe.train, tmp_path, "--max-steps", 1, "--resume", flag, 0.5)
    message = refusal(QWEN.train, tmp_path, "--max-steps", 1, "--resume")
    assert f"the objective was {recipe.objective}" in message


@both
def test_a_run_is_exported_and_reported_as_any_other(tmp_path, recipe):
    run = recipe.train(tmp_path / "run", "--val-data", recipe.samples, "--max-steps", 1)
    QWEN.run("--mode", "export", "--init", run, "--out", tmp_path / "merged", "--dtype", "fp32")
    merged = QWEN.losses(tmp_path / "a", "--model", tmp_path / "merged")
    assert merged == pytest.approx(QWEN.losses(tmp_path / "b", "--init", run), abs=1e-4)
    report.main([str(run), "--out", str(tmp_path / "report.html")])
    assert ("reward" if recipe is GRPO else "margin") in (tmp_path / "report.html").read_text()


@both
def test_fp16_scales_its_gradients_back(tmp_path, monkeypatch, gradients, recipe):
    def grad_scaler(opts):  # from a scale at which the first step is finite
        return torch.amp.GradScaler("cpu", init_scale=64, enabled=opts.dtype == "fp16")

    monkeypatch.setattr(common, "grad_scaler", grad_scaler)
    for dtype in ("fp32", "fp16"):
        monkeypatch.setattr(QWEN.module.Model, "generate", replay(EXPECTED["grpo 1.0"]["sampled"]))
        recipe.train(tmp_path / dtype, *FROM_THE_ADAPTER, "--max-steps", 1, "--dtype", dtype)
    assert 0 < relative_error(gradients[1], gradients[0]) < 0.05


# -------------------------------------------------------------------------------------------- pairs


def test_the_pairs_of_other_trainers_are_read_alike(tmp_path, gradients):
    trl = rows_of(DPO)[0]
    question = "<image>" + trl["prompt"][0]["content"]
    chosen, rejected = trl["chosen"][0]["content"], trl["rejected"][0]["content"]
    whole_chats = {name: trl["prompt"] + trl[name] for name in ("chosen", "rejected")}
    llama_factory = {
        "conversations": [{"from": "human", "value": question}],
        "chosen": {"from": "gpt", "value": chosen},
        "rejected": {"from": "gpt", "value": rejected},
    }
    alpaca = {"instruction": question, "input": "", "chosen": chosen, "rejected": rejected}
    swift = {"messages": [{"role": "user", "content": question}, *trl["chosen"]]}
    swift["rejected_response"] = rejected

    for number, row in enumerate([trl, whole_chats, llama_factory, alpaca, swift]):
        data = write_lines(tmp_path / f"{number}.jsonl", [row | {"images": trl["images"]}])
        DPO.train(tmp_path / str(number), "--max-steps", 1, data=data)
        assert torch.equal(gradients[-1], gradients[0])


@pytest.mark.parametrize("half", ["chosen", "rejected"])
def test_a_pair_with_a_bad_half_is_skipped_whole(tmp_path, gradients, half):
    good = rows_of(DPO)[:2]
    bad = good[0] | {half: [{"role": "assistant", "content": "long " * 200}]}
    for name, rows in (("good", good), ("mixed", [good[0], bad, good[1]])):
        data = write_lines(tmp_path / f"{name}.jsonl", rows)
        flags = "--max-steps", 1, "--max-length", 100, "--val-data", data
        run = DPO.train(tmp_path / name, *flags, data=data)
    assert relative_error(gradients[1], gradients[0]) < 1e-5
    assert [line["row"] for line in lines(run / "skipped.jsonl")] == [2]
    assert len(lines(run / "predictions.jsonl")) == 2


def test_a_script_points_to_dpo_for_pairs_and_dpo_wants_pairs(tmp_path):
    assert "recipes/dpo.py" in refusal(QWEN.train, tmp_path / "a", data=DPO.samples)
    assert "`rejected`" in refusal(DPO.train, tmp_path / "b", data=QWEN.samples)


@both
def test_check_writes_rows_that_train_alike(tmp_path, recipe):
    flags = reward_from(tmp_path, "return len(answer)") if recipe is GRPO else ()
    recipe.run("--mode", "check", "--data", recipe.samples, "--out", tmp_path / "check")
    again = recipe.train(tmp_path / "a", *flags, data=tmp_path / "check/samples.jsonl")
    assert_identical(weights(again), weights(recipe.train(tmp_path / "b", *flags)))


# ------------------------------------------------------------------------------------------ rewards


def test_a_metric_rewards_against_the_answer_and_skips_rows_without_one(tmp_path, monkeypatch):
    def generate(_model, prompter, packs, _rows):
        samples = [sample for pack in packs for sample in pack.samples]
        for sample, text in zip(samples, ["Two.", "two", "three", "2"] * 9, strict=False):
            yield sample, answer_of(sample, prompter.encode(text))

    monkeypatch.setattr(QWEN.module.Model, "generate", generate)
    rows = [{"image": str(HERE / "0.png"), "question": "How many?", "answer": "two"}] * 2
    data = write_lines(tmp_path / "rows.jsonl", [*rows, rows[0] | {"answer": ""}])
    run = GRPO.train(tmp_path / "run", "--reward", "exact_match", "--max-steps", 1, data=data)
    assert steps(run, "reward") == [0.5]
    assert [line["row"] for line in lines(run / "skipped.jsonl")] == [3]


def test_validation_rewards_the_greedy_answers(tmp_path):
    run = GRPO.train(tmp_path / "run", "--val-data", GRPO.samples, "--max-steps", 1)
    QWEN.run("--mode", "predict", "--init", run, "--data", GRPO.samples, "--out", tmp_path / "own")
    greedy = [
        letters(row["prediction"], row["input"])
        for row in lines(tmp_path / "own/predictions.jsonl")
    ]
    assert json.loads((run / "metrics.json").read_text())["reward"] == sum(greedy) / 4 > 0


def test_equal_rewards_have_no_advantage():
    assert grpo.advantages_of([0.1, 0.1, 0.1]) == [0, 0, 0]


@pytest.mark.parametrize("fault", ["1 / 0", "float('nan')", "None", "'1.0'"])
def test_a_failed_reward_names_its_row_and_saves_the_work(tmp_path, fault):
    body = "score.calls = getattr(score, 'calls', 0) + 1", "return len(answer)"
    failing = f"if score.calls > 16 and row['id'] == 2: return {fault}"
    flags = *reward_from(tmp_path, body[0], failing, body[1]), "--max-steps", 2
    assert "questions.jsonl, row 3:" in refusal(GRPO.train, tmp_path / "run", *flags)
    assert (tmp_path / "run/checkpoint/state.pt").exists()

    reward_from(tmp_path, *body)
    GRPO.train(tmp_path / "run", *flags, "--resume")
    assert_identical(weights(tmp_path / "run"), weights(GRPO.train(tmp_path / "whole", *flags)))


def test_a_reward_that_fails_on_one_rank_stops_all_after_a_save(tmp_path):
    counting = "score.calls = getattr(score, 'calls', 0) + 1"
    failing = "assert score.calls <= 8 or __import__('os').environ['RANK'] == '0'"
    reward = reward_from(tmp_path, counting, failing, "return len(answer)")
    flags = GRPO.training(tmp_path / "run", *reward, "--batch-size", 2)
    assert finish(start(GRPO, flags, ranks=2)) == [1, 1]
    assert torch.load(tmp_path / "run/checkpoint/state.pt")["step"] == 1


# ------------------------------------------------------------------------------------- the commands


@pytest.mark.parametrize(
    ("recipe", "flags", "words"),
    [
        (DPO, ("--beta", 0), "--beta"),
        (DPO, ("--shard",), "--shard"),
        (DPO, ("--continual",), "--continual"),
        (Recipe.of("dpo", SCRIPTS["visualglm"]), ("--schedule", "annealing"), "only the cosine"),
        (DPO, ("--lora-dropout", 0.1), "without dropout"),
        (GRPO, ("--samples", 1), "--samples"),
        (GRPO, ("--temperature", 0), "would be the same"),
        (GRPO, ("--reward", "cider"), "exact_match"),
        (GRPO, ("--reward", "iou"), "`objects`"),
        (GRPO, ("--reward", "absent.py:score"), "absent.py"),
        (GRPO, ("--reward", f"{__file__}:absent"), "no function absent"),
        (Recipe("blip2", "blip2", objective="dpo"), (), "do not train blip2"),
    ],
)
def test_a_mistake_is_named(tmp_path, recipe, flags, words):
    assert words in refusal(recipe.train, tmp_path, *flags)


def test_a_recipe_leaves_the_export_to_its_script():
    assert "train_qwen2vl.py --mode export" in refusal(dpo.main, ["qwen2vl", "--mode", "export"])


def test_the_options_reach_a_spawned_loading_process():
    flags = ["qwen2vl", "--model", QWEN.model, "--data", "a", "--beta", "0.3"]
    _, opts = recipe_loader.read_command(dpo.Options, flags, "")
    copied = pickle.loads(pickle.dumps(opts))
    assert (copied, copied.given) == (opts, opts.given)
    assert (opts.out, opts.lr, opts.beta) == ("runs/qwen2vl-dpo", 1e-6, 0.3)


def test_a_recipe_runs_from_another_folder(tmp_path):
    flags = DPO.argv(*DPO.training("run", "--max-steps", 1))
    command = [sys.executable, ROOT / "recipes/dpo.py", "qwen2vl", *flags]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": ""}, check=True)
    assert len(steps(tmp_path / "run")) == 1
