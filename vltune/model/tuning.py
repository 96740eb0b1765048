"""What trains in a model, and what it has learnt in an earlier run."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vltune.errors import fail
from vltune.model.release import require_match
from vltune.options import Options

PEFT_PREFIX = "base_model.model."

Rename = Callable[[str], str]


class Learnt(NamedTuple):
    """What --init brings."""

    tensors: dict[str, Any]
    adapter: Any  # peft's config for those of them that are LoRA's
    source: str | None = None
    is_foreign: bool = False  # another trainer wrote them

    def parts_ways(self, table: str, head: str) -> bool:
        """Whether trained tensors treat tied embeddings and head as two, as peft does."""
        adapted = {adapted_module(name) for name in self.tensors}
        if table in adapted or head in adapted or f"{head}.weight" in self.tensors:
            return True
        return f"{table}.weight" in self.tensors and self.is_foreign


class Tuned(NamedTuple):
    """What a run has to save: all that trains or has trained, in fp32."""

    weights: dict[str, nn.Parameter]
    adapter: Any
    part_of: Callable[[str], str]
    peft_name: Callable[[str], str | None] = str  # in the class that peft would load it into


def plain_name(name: str) -> str:
    """A tensor's name without the words that peft's wrappers put in."""
    name = re.sub(r"\.(default|base_layer)(?=\.|$)", "", name.removeprefix(PEFT_PREFIX))
    return re.sub(r"(\.lora_magnitude_vector)$", r"\1.weight", name)


def adapted_module(name: str) -> str | None:
    """The module that a LoRA tensor belongs to."""
    return name.partition(".lora_")[0] if ".lora_" in name else None


def named_weights(model: nn.Module, tied: bool = False) -> dict[str, nn.Parameter]:
    """Parameters by the names they are saved under. With `tied`, a shared one is under each."""
    parameters = model.named_parameters(remove_duplicate=not tied)
    return {plain_name(name): parameter for name, parameter in parameters}


def tuned_weights(
    model: nn.Module, tensors: dict[str, Tensor], source: object
) -> dict[str, nn.Parameter]:
    """All of a model that trains or is among `tensors`, after checking that those fit."""
    weights = named_weights(model)
    missing = set()
    if any(map(adapted_module, tensors)):
        missing = {name for name in weights if adapted_module(name)} - tensors.keys()
    wrong = []
    for name in tensors.keys() & weights.keys():
        if weights[name].shape != tensors[name].shape or not weights[name].is_floating_point():
            wrong.append(name)
    require_match(source, missing, tensors.keys() - weights.keys(), wrong)
    return {name: own for name, own in weights.items() if own.requires_grad or name in tensors}


def require_trainable(model: nn.Module, part_of: Callable[[str], str], opts: Options) -> None:
    parts = {part_of(name) for name, own in model.named_parameters() if own.requires_grad}
    if not parts:
        fail("nothing would train; add --train-projector, or choose another --tune")
    if opts.lora_vision and "vision adapter" not in parts:
        fail(f"the adapter of {opts.init} leaves the tower alone; export it, then --lora-vision")


def restore(model: nn.Module, learnt: Learnt) -> dict[str, nn.Parameter]:
    """Put trained tensors into a model. Returns all that trains or has trained, kept in fp32."""
    tuned = tuned_weights(model, learnt.tensors, learnt.source)
    for name, weight in tuned.items():
        value = learnt.tensors.get(name, weight.data)
        weight.data = value.to(weight.device, torch.float32, copy=True).contiguous()
    return tuned
