"""Each faster way gives the sums and the gradients of the usual one."""

import pytest
import torch
import torch.nn.functional as F
from harness import SMOLVLM, relative_error
from torch import nn

from vltune import kernels
from vltune.model import fusion

needs_bf16 = pytest.mark.skipif(not kernels.cpu_has_bf16(), reason="this CPU has no bf16")


def random(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def attended(q, k, v):
    heads_first = (part.double().transpose(1, 2) for part in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first).transpose(1, 2)


@needs_bf16
@torch.no_grad()
@pytest.mark.parametrize(
    ("spread", "bias"),
    [(1, 0), (2.5, 0), (1, 50), (8, 0)],
    ids=["soft", "sharp", "large biases", "too sharp for sigmoids"],
)
def test_a_towers_attention_is_the_softmax(spread, bias):
    q, k, v = random(3, 2, kernels.FEWEST_PATCHES, 2, 16)
    q, k = q * spread, k * spread
    q[..., 0] += bias / 10
    k[..., 0] += bias
    q, k, v = q.bfloat16(), k.bfloat16(), v.bfloat16()
    assert relative_error(kernels.full_attention(q, k, v).double(), attended(q, k, v)) < 0.02

    by_sigmoids = kernels.attention_by_sigmoids(*(part.transpose(1, 2) for part in (q, k, v)))
    assert (by_sigmoids is None) == (spread == 8)


@needs_bf16
@torch.no_grad()
@pytest.mark.parametrize("gelu", ["", "tanh", "none"])
@pytest.mark.parametrize("bias", [True, False])
def test_a_fused_layer_is_the_layer(gelu, bias):
    layer, x = nn.Linear(32, 48, bias), random(2, 5, 32).bfloat16()
    layer.weight.data = layer.weight.bfloat16()
    wanted = F.linear(x.float(), layer.weight.float(), layer.bias)
    wanted = F.gelu(wanted, approximate=gelu) if gelu else wanted
    assert (
        relative_error(fusion.linear(layer.requires_grad_(False), x, gelu).float(), wanted) < 0.005
    )


def test_the_norm_has_torchs_gradient():
    x, gain, slopes = random(7, 16).requires_grad_(), random(16, seed=1), random(7, 16, seed=2)
    results = []
    for output in (kernels.RMSNormed.apply(x, gain, 1e-2), F.rms_norm(x, (16,), gain, 1e-2)):
        results.append(torch.cat([output, *torch.autograd.grad(output, x, slopes)]))
    assert relative_error(*results) < 1e-6


@needs_bf16
def test_a_step_in_bf16_is_no_further_from_fp32_than_without_the_kernels(
    captions, gradients, tmp_path, monkeypatch
):
    def train(name, dtype):
        SMOLVLM.train(tmp_path / name, "--max-steps", 1, "--dtype", dtype, data=captions)

    train("exact", "fp32")
    train("fast", "bf16")
    monkeypatch.setattr(kernels, "cpu_has_bf16", lambda: False)
    monkeypatch.setattr(fusion, "can_fuse", lambda *_: False)
    train("usual", "bf16")
    exact, fast, usual = gradients
    assert 0 < relative_error(fast, exact) < 1.5 * relative_error(usual, exact)
