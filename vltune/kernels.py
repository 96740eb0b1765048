"""Fused ops for CPUs with bf16 instructions. They compute what torch's own ops do, but faster.

On any other device, each falls back to torch. docs/performance.md says what they gain.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Attention a head at a time repays its calls from here, until a head's scores outgrow the caches.
FEWEST_PATCHES = 512
MOST_PATCHES = 4096


@cache
def cpu_has_bf16() -> bool:
    """With these instructions bf16 is several times as fast as fp32, and without them slower."""
    has = torch.cpu.get_capabilities()
    if not (has.get("avx512_bf16") or has.get("amx_bf16")):
        return False
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def is_cpu_bf16(*tensors: Tensor) -> bool:
    """Whether these are in bf16 on a CPU that has it, and no compiler is going to do better."""
    if torch.compiler.is_compiling():
        return False
    return all(own.is_cpu and own.dtype == torch.bfloat16 for own in tensors) and cpu_has_bf16()


def suits_onednn(*tensors: Tensor) -> bool:
    """oneDNN's own operators have no backward pass."""
    return not torch.is_grad_enabled() and is_cpu_bf16(*tensors)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: str) -> Tensor:
    """oneDNN adds the bias, and applies any GELU, while the result is still in registers."""
    activation = "gelu" if gelu else "none"
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, activation, [], gelu)


def full_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attention in which all see all. From (images, patches, heads, size) to the same."""
    # Without AMX, torch's own kernel multiplies bf16 at a third of the speed of oneDNN's.
    is_slow = suits_onednn(q, k, v) and not torch.cpu.get_capabilities().get("amx_bf16")
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))  # (images, heads, patches, size)
    output = None
    if is_slow and FEWEST_PATCHES <= q.shape[2] <= MOST_PATCHES:
        output = attention_by_sigmoids(q, k, v)
    if output is None:
        output = F.scaled_dot_product_attention(q, k, v)
    return output.transpose(1, 2)


def attention_by_sigmoids(q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
    """Two products for each head, or None if a score is too high for this way.

    Scores must not be rounded to bf16, so their exp has to be taken within the product. oneDNN has
    no exp there, but it has a sigmoid, which far below 0 is the same. A softmax ignores a shift, so
    the keys are centred, which makes each query's mean score 0, and all scores are lowered by 60.
    """
    with torch.autocast("cpu", enabled=False):
        keys = k.float()
        keys = ((keys - keys.mean(2, keepdim=True)) * q.shape[-1] ** -0.5).to(q.dtype)
        lowering = torch.full((k.shape[2],), -60.0)

        outputs, sums = [], []
        heads = (part.contiguous().flatten(0, 1) for part in (q, keys, v))
        for own_q, own_k, own_v in zip(*heads, strict=True):
            weights = torch.ops.mkldnn._linear_pointwise(own_q, own_k, lowering, "sigmoid", [], "")
            outputs.append(weights @ own_v)
            sums.append(weights.sum(-1, keepdim=True))

        totals = torch.stack(sums)
        if not totals.max() < 1e-3:  # a sigmoid differs from the exp by its own value
            return None
        return torch.stack(outputs).div_(totals).view(q.shape)


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """x over the root of its mean square, times `gain`. It is computed in fp32, whatever x is."""
    # torch has a fused kernel for this only on a GPU.
    if x.is_cpu and not (gain.requires_grad or torch.compiler.is_compiling()):
        return RMSNormed.apply(x, gain, eps)
    return F.rms_norm(x.float(), gain.shape, gain, eps).to(x.dtype)


class RMSNormed(torch.autograd.Function):
    """It keeps only its input for the backward pass, where autograd keeps two copies in fp32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        wide = x.to(torch.float32, copy=True)
        factor = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
        factor = factor.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, gain, factor)
        return wide.mul_(factor).mul_(gain).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, factor = ctx.saved_tensors
        wide = x.float()
        gradient = gradients[0].to(torch.float32, copy=True).mul_(gain)
        along = (gradient * wide).mean(-1, keepdim=True).mul_(factor.square())
        return gradient.addcmul_(wide, along, value=-1).mul_(factor).to(x.dtype), None, None
