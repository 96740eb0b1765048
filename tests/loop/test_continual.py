"""Task sequences and MoE-LoRA in train_qwen2vl.py."""

import json
import signal
from functools import partial

import pytest
import torch
from harness import (
    QWEN,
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
from safetensors.torch import save_file
from test_faults import at_step, flat, send

import train_qwen2vl
from vltune import files
from vltune.run import continual

MOE = ("--tune", "moelora", "--lora-rank", 6, "--experts", 3)
gates = pytest.mark.parametrize("gate", ["task", "token"])


@pytest.fixture
def tasks(captions):
    rows = lines(captions)
    files = [
        write_lines(captions.with_name(f"{name}.jsonl"), rows[i::3]) for i, name in enumerate("abc")
    ]
    return ("--data", *files[1:], "--val-data", *files, "--continual"), files


def sequence(out, tasks, *flags):
    return QWEN.training(out, *tasks[0], "--max-new-tokens", 2, *flags, data=tasks[1][0])


def expert_by_expert(self, layer, active_adapter, x, result, **_):
    gate = (
        self.gate.weight @ self.tasks.weight[self.task] if self.tasks else x @ self.gate.weight.T
    ).softmax(-1)
    experts = zip(
        layer.lora_A["default"].weight.chunk(3),
        layer.lora_B["default"].weight.chunk(3, 1),
        strict=True,
    )
    return result + 2 * sum(
        gate[..., i, None] * (x @ a.T @ b.T) for i, (a, b) in enumerate(experts)
    )


@gates
def test_moelora_equals_the_sum_over_experts(gate, captions, gradients, tmp_path, monkeypatch):
    both = (
        "--data",
        captions,
        "--lora-dropout",
        0,
        "--batch-size",
        16,
    )  # twice the same rows, as two tasks
    first = QWEN.train(tmp_path / "first", *MOE, "--gate", gate, *both, "--lr", 1e-2, data=captions)
    again = ("--init", first, *both, "--max-steps", 1)
    fast = QWEN.train(tmp_path / "fast", *again, "--grad-checkpointing", data=captions)
    monkeypatch.setattr(train_qwen2vl.Experts, "forward", expert_by_expert)
    plain = QWEN.train(tmp_path / "plain", *again, "--pack-tokens", 1, data=captions)
    assert steps(fast) == pytest.approx(steps(plain), rel=1e-5)
    assert relative_error(gradients[-2], gradients[-1]) < 1e-5
    assert not any(
        torch.equal(tensor, weights(first)[name]) for name, tensor in weights(fast).items()
    )


def test_the_metrics_equal_a_matrix_worked_out_on_paper():
    table = [[0.1, 0.2, 0.3], [0.8, 0.9, 0.1], [0.9, 0.7, 0.2], [0.3, 0.5, 1.0]]
    scores = continual.continual_scores(
        [[{"rougeL": v, "loss": 1 - v} for v in row] for row in table]
    )
    assert scores["rougeL"] == table[1:] and scores["before"]["rougeL"] == table[0]
    assert scores["final_average"] == pytest.approx({"rougeL": 0.6, "loss": 0.4})
    assert scores["backward_transfer"] == pytest.approx(
        {"rougeL": -0.35, "loss": 0.35}
    )  # (-0.5 - 0.2) / 2
    assert scores["forgetting"] == pytest.approx({"rougeL": 0.4, "loss": 0.4})  # (0.6 + 0.2) / 2


def test_a_sequence_keeps_each_tasks_weights_and_its_matrix_can_be_reproduced(
    tasks, tmp_path, capsys
):
    run = tmp_path / "run"
    QWEN.run(*sequence(run, tasks, *MOE, "--replay", 0.5, "--warmup", 0))
    printed, scores = capsys.readouterr().out, json.loads((run / "continual.json").read_text())
    assert (
        "after b" in printed
        and "task 1, b: 5 rows" in printed
        and scores["tasks"] == ["a", "b", "c"]
    )
    assert steps(run, "step") == list(range(1, 10)) and steps(run, "lr")[::3] == [1e-3] * 3
    assert_identical(weights(run), weights(run / "task-2"))
    for i, j, task in ((0, 2, "c"), (1, 0, "0"), (2, 1, "b")):
        QWEN.evaluate(
            tmp_path / "eval", "--init", run / f"task-{i}", "--task", task, data=tasks[1][j]
        )
        assert json.loads((tmp_path / "eval/metrics.json").read_text())["loss"] == pytest.approx(
            scores["loss"][i][j]
        )
    assert "--task a|b|c" in refusal(QWEN.evaluate, tmp_path / "eval", "--init", run)
    QWEN.run(
        "--mode", "export", "--init", run, "--task", "b", "--out", tmp_path / "b", "--dtype", "fp32"
    )
    merged, a, b = (
        QWEN.losses(tmp_path / "eval", *flags)
        for flags in (
            ("--model", tmp_path / "b"),
            ("--init", run, "--task", "a"),
            ("--init", run, "--task", "b"),
        )
    )
    assert merged == pytest.approx(b, abs=1e-4) and merged != pytest.approx(a, abs=1e-4)


def test_a_token_gate_refuses_to_merge_and_loads_strictly(tmp_path):
    run = QWEN.train(tmp_path / "run", *MOE, "--gate", "token")
    assert "every token" in refusal(
        QWEN.run, "--mode", "export", "--init", run, "--out", tmp_path / "merged"
    )
    without = {
        name: tensor.clone() for name, tensor in weights(run).items() if "experts" not in name
    }
    save_file(without, run / "weights/adapter_model.safetensors")
    assert "missing" in refusal(QWEN.evaluate, tmp_path / "eval", "--init", run)
    assert "divide" in refusal(QWEN.train, tmp_path / "odd", *MOE, "--experts", 4)


@pytest.mark.parametrize(("bits", "gate"), [("4bit", "task"), ("8bit", "token")])
def test_quantised_moelora_trains_evaluates_and_trains_again(bits, gate, tasks, tmp_path):
    pytest.importorskip("bitsandbytes")
    QWEN.run(
        *sequence(tmp_path / "run", tasks, *MOE, "--quantize", bits, "--gate", gate, "--lr", 1e-2)
    )
    scores = json.loads((tmp_path / "run/continual.json").read_text())
    matrix = [scores["before"]["loss"], *scores["loss"]]
    assert all(matrix[task + 1][task] < matrix[task][task] for task in range(3))


def die_between_tasks(_script):
    record = continual.record_tasks
    continual.record_tasks = lambda *args: (
        send(signal.SIGKILL) if len(args[-1]) == 3 else record(*args)
    )


def test_a_sequence_resumes_within_and_between_tasks(tasks, tmp_path):
    whole, run = (
        sequence(tmp_path / name, tasks, *MOE, "--replay", 0.5, "--resume")
        for name in ("whole", "run")
    )
    launch(QWEN, whole)
    assert finish(start(QWEN, run, prepare=partial(at_step, 2, partial(send, signal.SIGTERM)))) == [
        143
    ]
    assert finish(start(QWEN, run, prepare=die_between_tasks)) == [-9]
    assert "--replay" in refusal(QWEN.run, *run, "--replay", 0.1)
    launch(QWEN, run)
    assert_identical(weights(tmp_path / "run"), weights(tmp_path / "whole"))
    assert (tmp_path / "run/continual.json").read_text() == (
        tmp_path / "whole/continual.json"
    ).read_text()


@pytest.mark.slow
def test_a_sequence_on_two_ranks_matches_one_process_across_a_stop(tasks, tmp_path):
    flags = (*MOE, "--lora-dropout", 0, "--lr", 1e-4, "--resume")
    QWEN.run(*sequence(tmp_path / "one", tasks, *flags, "--batch-size", 2))
    two = sequence(tmp_path / "two", tasks, *flags, "--batch-size", 1)
    assert finish(start(QWEN, two, 2, partial(at_step, 2, partial(send, signal.SIGTERM)))) == [
        143,
        143,
    ]
    launch(QWEN, two, 2)
    assert relative_error(flat(tmp_path / "two"), flat(tmp_path / "one")) < 1e-5
    assert len(files.read_mapping(tmp_path / "two/continual.json")["exact_match"]) == 3


def test_a_sequence_needs_validation_data_for_each_task(captions, tmp_path):
    assert "--val-data" in refusal(QWEN.train, tmp_path / "run", "--continual", data=captions)


def test_a_task_without_usable_rows_is_named(captions, tmp_path):
    (tmp_path / "junk.png").write_text("no image")
    for name in ("gone", "junk"):
        bad = write_lines(tmp_path / f"{name}.jsonl", [{"image": f"{name}.png", "caption": "a"}])
        for i, (data, val) in enumerate([(bad, captions), (captions, bad)]):
            flags = ("--continual", "--data", data, "--val-data", captions, val)
            out = tmp_path / f"{name}{i}"
            message = refusal(QWEN.train, out, *flags, "--max-new-tokens", 0, data=captions)
            assert name in message or "no usable validation row" in message


def test_a_sequence_resumes_by_another_path_but_not_on_other_rows(
    tasks, stopped_after, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with stopped_after(1, "task-1"):
        QWEN.run(*sequence("run", tasks))
    resume = ("--resume", "--out", tmp_path / "run")
    assert "--val-data" in refusal(QWEN.run, *resume, "--val-data", *reversed(tasks[1]))
    QWEN.run(*resume, "--max-new-tokens", 2)
    assert len(json.loads((tmp_path / "run/continual.json").read_text())["loss"]) == 3


def test_files_in_another_order_do_not_train_each_others_gates(tasks, tmp_path):
    a, b, _ = tasks[1]
    run = QWEN.train(tmp_path / "first", *MOE, "--data", b, data=a)
    assert "order" in refusal(QWEN.train, tmp_path / "next", "--init", run, "--data", a, data=b)
