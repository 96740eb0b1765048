"""bitsandbytes' 4-bit and 8-bit linear layers."""

import logging
import re
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from vltune.errors import require
from vltune.model.pretrained import put_weight
from vltune.model.tuning import hidden
from vltune.options import DTYPES, Options


def import_bitsandbytes() -> Any:
    """Import it with the `kernels` package hidden, or on some CPUs it would download a kernel."""
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # 8-bit layers warn at every matmul
    with hidden("kernels"):
        return require("bitsandbytes")


def keep_trainable(layer: Any) -> None:
    layer.support_avx512bf16_for_cpu = False  # or an evaluation would repack it for inference only


def config_for(quantize: str, dtype: torch.dtype, keep: Sequence[str]) -> Any:
    """The quantization config for `from_pretrained`. `keep` names the modules not to quantise."""
    import_bitsandbytes()
    return transformers.BitsAndBytesConfig(
        load_in_4bit=quantize == "4bit",
        load_in_8bit=quantize == "8bit",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=list(keep),
    )


def linear_layers(model: nn.Module, within: str) -> dict[str, Any]:
    """The layers that --quantize acts on: the linear ones whose names start with this pattern."""
    layers = {}
    for name, module in model.named_modules():
        if re.match(within, name) and type(module).__name__ in ("Linear", "Conv1D"):
            layers[name] = module
    return layers


def replace_layers(model: Any, within: str, opts: Options, nested: bool = False) -> None:
    """Swap in bitsandbytes layers. Their weights are quantised only when moved to a device.

    `nested` turns on double quantization, in which the scales of 4-bit weights are quantised too.
    """
    bnb = import_bitsandbytes().nn
    # By default a layer computes in the dtype of its first input, which is fp32 after a norm.
    # peft also casts a new adapter to this dtype, so it has to be set before LoRA is added.
    dtype = DTYPES[opts.dtype]

    for name, old in linear_layers(model, within).items():
        if not isinstance(old, nn.Linear):
            continue
        sizes = old.in_features, old.out_features
        if opts.quantize == "4bit":
            new = bnb.Linear4bit(
                *sizes,
                compute_dtype=dtype,
                compress_statistics=nested,
                quant_type="nf4",
                device="meta",
            )
            keep_trainable(new)
        else:
            new = bnb.Linear8bitLt(*sizes, has_fp16_weights=False, threshold=6.0, device="meta")
        if not old.weight.is_meta:
            put_weight(new, "weight", old.weight.data, None)
        new.bias = old.bias
        for child_name, child in old.named_children():
            new.add_module(child_name, child)
        model.set_submodule(name, new)


def as_quantised(weight: Tensor, quantize: str, nested: bool) -> Tensor:
    """Quantise and dequantise a weight, to get the fp32 values that a quantised layer uses."""
    functional = import_bitsandbytes().functional
    if quantize == "4bit":
        kwargs = {"quant_type": "nf4", "compress_statistics": nested}
        packed, state = functional.quantize_4bit(weight.float().contiguous(), **kwargs)
        return functional.dequantize_4bit(packed, state).view(weight.shape)
    int8, absmax, _ = functional.int8_vectorwise_quant(weight.half().contiguous())
    return int8 * (absmax.float()[:, None] / 127)
