"""The same sums as torch's and peft's, in fewer passes over memory and with fewer launches.

Each takes the usual way wherever its own does not apply. docs/performance.md has what each gains.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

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


def linear(layer: Any, x: Tensor, gelu: str = "") -> Tensor:
    """`layer(x)`, and then perhaps a GELU, whose `approximate` is "tanh" or "none"."""
    if type(layer) is not nn.Linear or not suits_onednn(x, layer.weight):
        return F.gelu(layer(x), approximate=gelu) if gelu else layer(x)

    # oneDNN adds the bias and takes the GELU before a result has left the processor's registers.
    after = "gelu" if gelu else "none"
    fused = torch.ops.mkldnn._linear_pointwise
    return fused(x.contiguous(), layer.weight, layer.bias, after, [], gelu)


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


class Adapted(torch.autograd.Function):
    """LoRA on a frozen layer, from (tokens, inputs). Each sum is made within a product."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, down: Tensor, up: Tensor, layer: Any, scale: float) -> Tensor:
        down, up = down.to(x.dtype), up.to(x.dtype)
        middle = x @ down.T  # (tokens, rank)
        ctx.save_for_backward(x, down, up, middle, layer.weight)
        ctx.scale = scale

        bias = None if layer.bias is None else layer.bias.to(x.dtype)
        return F.linear(x, layer.weight, bias).addmm_(middle, up.T, alpha=scale)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, down, up, middle, weight = ctx.saved_tensors
        (gradient,) = gradients
        of_middle = (gradient @ up).mul_(ctx.scale)
        of_x = (gradient @ weight).addmm_(of_middle, down) if ctx.needs_input_grad[0] else None
        return of_x, of_middle.T @ x, (gradient.T @ middle).mul_(ctx.scale), None, None


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """x over the root of its mean square, times `gain`. It is computed in fp32, whatever x is."""
    if is_cpu_bf16(x) and not gain.requires_grad:  # only on a GPU has torch a kernel for it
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
