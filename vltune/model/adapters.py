"""LoRA in a live model: choosing its layers, and putting peft's in."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import peft
import torch
from torch import Tensor, nn

from vltune import kernels
from vltune.errors import fail
from vltune.model.tuning import Learnt
from vltune.options import DTYPES, Options


def match_layers(model: nn.Module, within: str, targets: Sequence[str]) -> str:
    """A pattern for peft: the linear layers under `within` that have these short names, or all."""
    layers = []
    for name, module in model.named_modules():
        if re.match(within, name) and re.search("Linear|Conv1D", type(module).__name__):
            layers.append(name)
    layers = [name for name in layers if "lora" not in name.lower()]
    known = list(dict.fromkeys(name.rpartition(".")[2] for name in layers))
    for target in targets:
        if not any(name.endswith(f".{target}") for name in layers):
            fail(
                f"--lora-targets: the language model has no layer {target!r}; "
                f"it has {' '.join(known)}"
            )
    return rf"{within}(.*\.)?({'|'.join(map(re.escape, targets or known))})"


@contextmanager
def adapters_made_in(dtype: torch.dtype) -> Iterator[None]:
    """peft rounds a new adapter to its layer's type. Under --shard that is still the stored one."""
    layer_class = peft.tuners.tuners_utils.BaseTunerLayer
    usual = layer_class._move_adapter_to_device_of_base_layer

    def convert(layer: Any, *_: Any, **__: Any) -> None:
        for name in layer.adapter_layer_names:
            getattr(layer, name).to(dtype)

    layer_class._move_adapter_to_device_of_base_layer = convert
    try:
        yield
    finally:
        layer_class._move_adapter_to_device_of_base_layer = usual


class Linear(peft.tuners.lora.Linear):
    """peft's layer, with a shorter way for its usual case: plain LoRA on a frozen weight."""

    def forward(self, x: Tensor, *args: Any, **how: Any) -> Tensor:
        base, kind = self.base_layer, x.device.type
        is_cast = kind != "meta" and torch.is_autocast_enabled(kind)
        dtype = torch.get_autocast_dtype(kind) if is_cast else x.dtype

        drops_out = self.training and isinstance(self.lora_dropout["default"], nn.Dropout)
        base_trains = base.weight.requires_grad or (
            base.bias is not None and base.bias.requires_grad
        )
        is_other = self.lora_variant or self.disable_adapters or base.weight.dtype != dtype
        if drops_out or base_trains or is_other or torch.compiler.is_compiling():
            return super().forward(x, *args, **how)

        down, up = self.lora_A["default"].weight, self.lora_B["default"].weight
        tokens = x.to(dtype).flatten(0, -2)
        output = kernels.Adapted.apply(tokens, down, up, base, self.scaling["default"])
        return output if x.ndim == 2 else output.unflatten(0, x.shape[:-1])


def inject(adapter: Any, model: Any, opts: Options) -> None:
    """Put peft's LoRA layers into a model."""
    targets = adapter.target_modules
    names = (name for name, _ in model.named_modules())
    if isinstance(targets, str) and not any(re.fullmatch(targets, name) for name in names):
        fail(f"the adapter of {opts.init} is for layers that this model lacks; check --model")

    with ExitStack() as stack:
        # By a config, peft would rewrite the targets for transformers' own class of the model.
        stack.enter_context(patch.object(model, "config", {"model_type": "custom"}, create=True))
        if opts.shard:
            stack.enter_context(adapters_made_in(DTYPES[opts.dtype]))
        if not opts.quantize:  # or peft would import bitsandbytes, which takes seconds
            absent: Any = dict.fromkeys(
                ["is_bnb_available", "is_bnb_4bit_available"], lambda: False
            )
            stack.enter_context(patch.multiple(peft.tuners.lora.model, **absent))
        peft.inject_adapter_in_model(adapter, model)
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer) and opts.dtype in ("bf16", "fp16"):
            layer.cast_input_dtype_enabled = False  # or an input goes to fp32, and autocast back
        is_plain = type(layer) is peft.tuners.lora.Linear and type(layer.base_layer) is nn.Linear
        if is_plain and not adapter.lora_bias:
            layer.__class__ = Linear


def untie(model: Any, learnt: Learnt, table: str, head: str) -> None:
    """Give a tied head a weight of its own, if --init trained it or the embeddings apart."""
    embeddings, output = model.get_submodule(table), model.get_submodule(head)
    if output.weight is embeddings.weight and learnt.parts_ways(table, head):
        output.weight = nn.Parameter(embeddings.weight.detach().clone())
        if f"{table}.weight" in learnt.tensors:  # so that a run which starts from here stays untied
            learnt.tensors.setdefault(f"{head}.weight", output.weight.data)
