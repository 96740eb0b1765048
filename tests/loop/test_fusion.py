"""Fused projections compute what peft's separate layers do."""

from dataclasses import replace

import peft
import pytest
import torch
from harness import INTERNVL, QWEN, QWEN_3, QWEN_3_5, SMOLVLM, XCOMPOSER, relative_error, steps
from torch import nn

from vltune.model import fusion


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(fusion, "is_faster_fused", lambda _x: True)


def adapted_layers(bias=True, targets=("q", "k", "v"), **settings):
    torch.manual_seed(0)
    sizes = {"q": 24, "k": 8, "v": 8}
    model = nn.ModuleDict({name: nn.Linear(16, size, bias) for name, size in sizes.items()})
    usual = {"r": 4, "lora_alpha": 12, "init_lora_weights": False}
    config = peft.LoraConfig(target_modules=list(targets), **usual | settings)
    return list(peft.inject_adapter_in_model(config, model).values())


def assert_as_separate(fused, layers, shape=(7, 16)):
    x = torch.randn(shape, requires_grad=True)
    inputs = [x, *(p for layer in layers for p in layer.parameters() if p.requires_grad)]
    results = []
    for run in (
        lambda: [layer(x) for layer in layers],
        lambda: fused(x, *layers),
        lambda: [fusion.linear(layer, x) for layer in layers],
    ):
        torch.manual_seed(1)
        output = torch.cat(run(), dim=-1)
        gradients = torch.autograd.grad(output.sin().sum(), inputs, allow_unused=True)
        results.append(torch.cat([t.flatten() for t in (output, *gradients) if t is not None]))
    assert relative_error(results[1], results[0]) < 1e-6
    assert relative_error(results[2], results[0]) < 1e-6


@pytest.mark.parametrize("shape", [(7, 16), (2, 7, 16)])
@pytest.mark.parametrize(
    ("settings", "fuses"),
    [
        ({}, True),
        ({"bias": False}, True),
        ({"targets": ("q", "v")}, True),
        ({"rank_pattern": {"k": 2}, "use_rslora": True}, True),
        ({"use_dora": True}, False),
        ({"lora_dropout": 0.5}, False),
        ({"lora_bias": True}, False),
    ],
)
def test_outputs_and_gradients_are_pefts(settings, fuses, shape, as_on_a_gpu):
    fused = fusion.FusedMatmul()
    assert_as_separate(fused, adapted_layers(**settings), shape)
    assert (fused.weight is not None) == fuses


def test_nothing_is_stored_twice_or_saved(as_on_a_gpu):
    fused, layers = fusion.FusedMatmul(), adapted_layers()
    fused(torch.zeros(1, 16), *layers)
    storages = {tensor.untyped_storage().data_ptr() for tensor in [m.weight for m in layers]}
    assert storages == {fused.weight.data_ptr()} and not fused.state_dict()


@pytest.mark.parametrize("safe_merge", [False, True])
def test_a_merged_adapter_counts_once(safe_merge, as_on_a_gpu):
    fused, layers, x = fusion.FusedMatmul(), adapted_layers(), torch.randn(3, 16)
    before = torch.cat(fused(x, *layers), dim=1)
    for layer in layers:
        layer.merge(safe_merge)
    for merged in (layers, [layer.base_layer for layer in layers]):
        assert relative_error(torch.cat(fused(x, *merged), dim=1), before) < 1e-5


def test_a_disabled_adapter_counts_for_nothing(as_on_a_gpu):
    layers = adapted_layers()
    layers[1].enable_adapters(False)
    assert_as_separate(fusion.FusedMatmul(), layers)


@pytest.mark.parametrize("name", ["", "base_layer", "lora_A.default", "lora_B.default"])
def test_hooks_fire(name, as_on_a_gpu):
    layers, calls = adapted_layers(), []
    layers[2].get_submodule(name).register_forward_hook(lambda *_: calls.append(name))
    fusion.FusedMatmul()(torch.zeros(1, 16), *layers)
    assert calls == [name]


@pytest.mark.parametrize(
    "model",
    [
        *(SMOLVLM, QWEN, QWEN_3, QWEN_3_5, XCOMPOSER),
        *(replace(INTERNVL, fixture=f"internvl/{name}") for name in ("qwen2", "internlm2")),
    ],
    ids=lambda script: script.fixture,
)
def test_each_decoder_trains_the_same_fused_in_fewer_matmuls(
    model, captions, gradients, tmp_path, monkeypatch
):
    flags = ("--lora-dropout", 0, "--max-steps", 2, "--lr", 1e-4)
    with monkeypatch.context() as patches:
        patches.setattr(fusion, "can_fuse", lambda *_: False)
        separate = model.train(tmp_path / "separate", *flags, data=captions)

    widths, usual = [], fusion.lora_linear
    monkeypatch.setattr(fusion, "is_faster_fused", lambda _x: True)
    monkeypatch.setattr(fusion, "lora_linear", lambda *a: widths.append(len(a[3])) or usual(*a))
    fused = model.train(tmp_path / "fused", *flags, data=captions)
    assert steps(fused) == pytest.approx(steps(separate), rel=1e-5)
    assert relative_error(gradients[3], gradients[1]) < 1e-3
    assert set(widths) >= ({1, 2} if model is XCOMPOSER else {1, 2, 3})
