"""Fused ops for CPUs with bf16 instructions. They compute what torch's own ops do, but faster.

On any other device, each falls back to torch. docs/performance.md says what they gain.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Per-head attention needs enough patches to repay its calls, and scores that fit in the CPU cache.
FEWEST_PATCHES = 512
MOST_PATCHES = 4096


@cache
def cpu_has_bf16() -> bool:
    """Whether the CPU has bf16 instructions, without which bf16 is slower than fp32."""
    features = torch.cpu.get_capabilities()
    if not (features.get("avx512_bf16") or features.get("amx_bf16")):
        return False
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def is_cpu_bf16(*tensors: Tensor) -> bool:
    """Whether the tensors are bf16 on a CPU with bf16 instructions, outside torch.compile."""
    if torch.compiler.is_compiling():
        return False
    return all(x.is_cpu and x.dtype == torch.bfloat16 for x in tensors) and cpu_has_bf16()


def suits_onednn(*tensors: Tensor) -> bool:
    """Whether oneDNN's fused ops apply. They have no backward pass."""
    return not torch.is_grad_enabled() and is_cpu_bf16(*tensors)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: str) -> Tensor:
    """A linear layer with the bias and an optional GELU fused into the matmul."""
    activation = "gelu" if gelu else "none"
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, activation, [], gelu)


def full_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attention without a mask. q, k, v and the output are (images, patches, heads, head_dim)."""
    # Without AMX, torch's SDPA kernel runs bf16 matmuls at a third of the speed of oneDNN's.
    is_slow = suits_onednn(q, k, v) and not torch.cpu.get_capabilities().get("amx_bf16")
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))  # (images, heads, patches, head_dim)
    output = None
    if is_slow and FEWEST_PATCHES <= q.shape[2] <= MOST_PATCHES:
        output = attention_by_sigmoids(q, k, v)
    if output is None:
        output = F.scaled_dot_product_attention(q, k, v)
    return output.transpose(1, 2)


def attention_by_sigmoids(q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
    """Attention as two matmuls per head. Returns None if a score is too high for this method.

    Scores must not be rounded to bf16, so their exp has to be fused into the matmul. oneDNN cannot
    fuse exp, but it can fuse a sigmoid, which equals exp far below 0. Softmax is shift-invariant,
    so the keys are centred, which makes each query's mean score 0, and all scores are lowered by
    60.
    """
    with torch.autocast("cpu", enabled=False):
        keys = k.float()
        keys = ((keys - keys.mean(2, keepdim=True)) * q.shape[-1] ** -0.5).to(q.dtype)
        shift = torch.full((k.shape[2],), -60.0)

        outputs, sums = [], []
        heads = (part.contiguous().flatten(0, 1) for part in (q, keys, v))
        for head_q, head_k, head_v in zip(*heads, strict=True):
            weights = torch.ops.mkldnn._linear_pointwise(head_q, head_k, shift, "sigmoid", [], "")
            outputs.append(weights @ head_v)
            sums.append(weights.sum(-1, keepdim=True))

        totals = torch.stack(sums)
        if not totals.max() < 1e-3:  # the sigmoid's relative error from exp is its value
            return None
        return torch.stack(outputs).div_(totals).view(q.shape)


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """RMSNorm with the weight `gain`. It is computed in fp32, whatever the dtype of x."""
    # torch has a fused kernel for this only on a GPU.
    if x.is_cpu and not (gain.requires_grad or torch.compiler.is_compiling()):
        return RMSNormed.apply(x, gain, eps)
    return F.rms_norm(x.float(), gain.shape, gain, eps).to(x.dtype)


class RMSNormed(torch.autograd.Function):
    """RMSNorm that saves only its input for backward, where autograd would save two fp32 copies."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        x_fp32 = x.to(torch.float32, copy=True)
        inv_rms = torch.linalg.vector_norm(x_fp32, dim=-1, keepdim=True)
        inv_rms = inv_rms.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, gain, inv_rms)
        return x_fp32.mul_(inv_rms).mul_(gain).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, inv_rms = ctx.saved_tensors
        x_fp32 = x.float()
        gradient = gradients[0].to(torch.float32, copy=True).mul_(gain)
        along = (gradient * x_fp32).mean(-1, keepdim=True).mul_(inv_rms.square())
        return gradient.addcmul_(x_fp32, along, value=-1).mul_(inv_rms).to(x.dtype), None, None
