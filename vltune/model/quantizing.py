"""bitsandbytes' 4-bit and 8-bit linear layers."""

import logging
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from vltune.errors import require


@contextmanager
def hidden(package: str) -> Iterator[None]:
    """Within this, a package that has not been imported yet seems not to be installed."""
    if package in sys.modules:
        yield
        return
    sys.modules[package] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[package]


def import_bitsandbytes() -> Any:
    """On some CPUs, importing it downloads a kernel, unless it cannot see the `kernels` package."""
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # 8-bit layers warn at every matmul
    with hidden("kernels"):
        return require("bitsandbytes")


def keep_trainable(layer: Any) -> None:
    layer.support_avx512bf16_for_cpu = False  # or one evaluation repacks it for inference only


def config_for(quantize: str, dtype: torch.dtype, keep: Sequence[str]) -> Any:
    """The same for from_pretrained. `keep` names the modules to leave as they are."""
    import_bitsandbytes()
    return transformers.BitsAndBytesConfig(
        load_in_4bit=quantize == "4bit",
        load_in_8bit=quantize == "8bit",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=list(keep),
    )


def put_weight(module: nn.Module, name: str, tensor: Tensor, device: str | None) -> None:
    """Set a frozen parameter. A bitsandbytes layer quantises it on its way to a device, if any."""
    old = getattr(module, name)
    how = {}
    if type(old).__name__ == "Params4bit":
        how = {
            "quant_type": "nf4",
            "compress_statistics": old.compress_statistics,
            "module": module,
        }
        # Left to itself, a layer computes in the type of its first input: fp32, after a norm.
        vars(module).update(compute_dtype=tensor.dtype, compute_type_is_set=True)
    weight = type(old)(tensor, requires_grad=False, **how)
    if device:
        weight = weight.to(device)
    if not isinstance(weight, nn.Parameter):
        weight = nn.Parameter(weight, requires_grad=False)
    setattr(module, name, weight)


def linear_layers(model: nn.Module, within: str) -> dict[str, Any]:
    """The layers that --quantize acts on: the linear ones whose names start with this pattern."""
    layers = {}
    for name, module in model.named_modules():
        if re.match(within, name) and type(module).__name__ in ("Linear", "Conv1D"):
            layers[name] = module
    return layers


def replace_layers(model: Any, within: str, quantize: str, nested: bool = False) -> None:
    """Put quantised layers in, whose weights stay whole until they go to a device.

    With `nested`, the scales of 4-bit weights are quantised in turn.
    """
    kinds = import_bitsandbytes().nn
    for name, old in linear_layers(model, within).items():
        if not isinstance(old, nn.Linear):
            continue
        sizes = old.in_features, old.out_features
        if quantize == "4bit":
            new = kinds.Linear4bit(
                *sizes, compress_statistics=nested, quant_type="nf4", device="meta"
            )
            keep_trainable(new)
        else:
            new = kinds.Linear8bitLt(*sizes, has_fp16_weights=False, threshold=6.0, device="meta")
        if not old.weight.is_meta:
            put_weight(new, "weight", old.weight.data, None)
        new.bias = old.bias
        for child_name, child in old.named_children():
            new.add_module(child_name, child)
        model.set_submodule(name, new)


def as_quantised(weight: Tensor, quantize: str, nested: bool) -> Tensor:
    """The numbers that a quantised layer computes with in place of these, in fp32."""
    functional = import_bitsandbytes().functional
    if quantize == "4bit":
        how = {"quant_type": "nf4", "compress_statistics": nested}
        packed, state = functional.quantize_4bit(weight.float().contiguous(), **how)
        return functional.dequantize_4bit(packed, state).view(weight.shape)
    whole_numbers, largest, _ = functional.int8_vectorwise_quant(weight.half().contiguous())
    return whole_numbers * (largest.float()[:, None] / 127)
