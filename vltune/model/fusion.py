"""Computes linear layers that share an input as one matmul, and fuses their LoRA adapters too.

The layers stay separate modules under the checkpoint's names, so nothing changes in what is saved.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn

from vltune import kernels


class FusedMatmul(nn.Module):
    """`q, k, v = fused(x, q_proj, k_proj, v_proj)` equals `q_proj(x), k_proj(x), v_proj(x)`.

    On first use the layers' frozen weights become views of one matrix, so none is stored twice.
    Layers that `can_fuse` rejects are simply called one after the other.
    """

    weight: Tensor | None

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("weight", None, persistent=False)
        self.enabled = True  # FSDP owns the memory of sharded weights, and so turns this off

    def forward(self, x: Tensor, *layers: Any) -> Sequence[Tensor]:
        dtype = matmul_dtype(x)
        if not (self.enabled and all(can_fuse(layer, dtype) for layer in layers)):
            return [linear(layer, x) for layer in layers]

        # Compiled code cannot move weights, so it relies on the eager pass that always precedes it.
        bases = [base_of(layer) for layer in layers]
        if not torch.compiler.is_compiling():
            self.concatenate(bases)
        if self.weight is None or not is_faster_fused(x):
            return [linear(layer, x) for layer in layers]

        bias = None if bases[0].bias is None else torch.cat([base.bias for base in bases])
        output = lora_linear(x.to(dtype), self.weight, bias, layers)
        return output.split([base.out_features for base in bases], dim=-1)

    def concatenate(self, bases: list[nn.Linear]) -> None:
        """Make the weights views of one matrix, on first use or if one has been replaced."""
        if self.weight is not None:
            storage = self.weight.untyped_storage()
            if all(base.weight.untyped_storage() is storage for base in bases):
                return

        with torch.inference_mode(False):
            self.weight = torch.cat([base.weight.data for base in bases])
            views = self.weight.split([base.out_features for base in bases])
            for base, view in zip(bases, views, strict=True):
                base.weight.data = view


def linear(layer: Any, x: Tensor, gelu: str = "") -> Tensor:
    """`layer(x)` in fewer passes over memory, and then a GELU if `gelu` is "tanh" or "none"."""
    dtype = matmul_dtype(x)
    if not can_fuse(layer, dtype):
        output = layer(x)
    elif type(layer) is nn.Linear and kernels.suits_onednn(x, layer.weight):
        return kernels.onednn_linear(x, layer.weight, layer.bias, gelu)
    else:
        base = base_of(layer)
        output = lora_linear(x.to(dtype), base.weight, base.bias, [layer])
    return F.gelu(output, approximate=gelu) if gelu else output


def is_faster_fused(x: Tensor) -> bool:
    """Eager mode on a CPU has no kernel launches to save, and fusing makes its step 3% slower."""
    return torch.compiler.is_compiling() or not x.is_cpu


def matmul_dtype(x: Tensor) -> torch.dtype:
    device_type = x.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return x.dtype


def base_of(layer: Any) -> Any:
    return layer.base_layer if type(layer) is lora.Linear else layer


def has_hooks(module: nn.Module) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def can_fuse(layer: Any, dtype: torch.dtype) -> bool:
    """Whether a layer is a frozen `nn.Linear`, with at most one plain and active LoRA adapter.

    That rules out QLoRA, DoRA, dropout, full tuning, and an adapter that is merged or disabled.
    It also rules out any module with a hook, as fusing would skip the hook.
    """
    base = base_of(layer)
    if type(base) is not nn.Linear or has_hooks(base):
        return False
    if base.weight.requires_grad or base.weight.dtype != dtype:
        return False
    if base is layer:
        return True

    if layer.lora_variant or layer.merged or layer.disable_adapters:
        return False
    if layer.active_adapters != ["default"] or layer.lora_bias["default"]:
        return False
    dropout = layer.lora_dropout["default"]
    if dropout.training and isinstance(dropout, nn.Dropout):
        return False
    return not any(map(has_hooks, (layer, layer.lora_A["default"], layer.lora_B["default"])))


def lora_linear(x: Tensor, weight: Tensor, bias: Tensor | None, layers: Sequence[Any]) -> Tensor:
    """x W^T + bias + x A^T B^T, where `weight` is the concatenated weights of all `layers`."""
    output = F.linear(x, weight, None if bias is None else bias.to(x.dtype))
    if not any(type(layer) is lora.Linear for layer in layers):
        return output

    a, b = joined_adapters(layers, x.dtype)
    low_rank = F.linear(x, a)  # (tokens, sum of the LoRA ranks)
    if torch.compiler.is_compiling() or x.ndim != 2:
        return output + F.linear(low_rank, b)  # the compiler fuses this sum into what follows
    return output.addmm_(low_rank, b.T)


def joined_adapters(layers: Sequence[Any], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The A matrices stacked, and the scaled B matrices as one block-diagonal matrix."""
    adapted = [layer for layer in layers if type(layer) is lora.Linear]
    a_parts = [layer.lora_A["default"].weight for layer in adapted]
    if len(layers) == 1:
        b = layers[0].lora_B["default"].weight * layers[0].scaling["default"]
        return a_parts[0].to(dtype), b.to(dtype)

    a = torch.cat(a_parts)
    b_parts = []
    column = 0
    for layer in layers:
        if type(layer) is not lora.Linear:
            b_parts.append(a.new_zeros(layer.out_features, len(a)))
            continue
        b = layer.lora_B["default"].weight * layer.scaling["default"]
        b_parts.append(F.pad(b, (column, len(a) - column - b.shape[1])))
        column += b.shape[1]
    return a.to(dtype), torch.cat(b_parts).to(dtype)
