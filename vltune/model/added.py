"""Modules that a script adds to the pretrained model, such as a regression head.

`Model.part_of` identifies them: their part is not in `PRETRAINED_PARTS`. They keep the initial
values from `Model.__init__`, are saved with a run, and are exported to a separate file.
"""

import itertools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from vltune.errors import fail
from vltune.files import atomic
from vltune.model import pretrained
from vltune.options import Options

FILE = "added_modules.pt"  # not .safetensors, which vLLM would load as a shard of the model


def is_added(model: Any, name: str) -> bool:
    return model.part_of(name) not in model.PRETRAINED_PARTS


def parameters_of(model: Any) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if is_added(model, name)}


def construct(cls: Any, opts: Options) -> Any:
    """Build the model on the meta device, except that added parameters are really initialised."""
    created: list[nn.Parameter] = []
    with register_module_parameter_registration_hook(lambda _m, _n, weight: created.append(weight)):
        model = pretrained.on_meta(cls, opts)

    saved_buffers = model.state_dict().keys() - dict(model.named_parameters()).keys()
    if unsaved := sorted(name for name in saved_buffers if is_added(model, name)):
        fail(f"{unsaved[0]} is a buffer, and a run saves only parameters; make it a parameter")

    added = set(parameters_of(model).values())
    if not added:
        return model

    # Build it again. A new parameter has no name yet, so it is identified by creation order.
    is_real = itertools.chain((weight in added for weight in created), itertools.repeat(False))

    def to_meta(_module: nn.Module, _name: str, weight: nn.Parameter) -> Any:
        if next(is_real) or weight.is_meta:
            return None
        return nn.Parameter(weight.to("meta"), weight.requires_grad)

    with register_module_parameter_registration_hook(to_meta):
        return cls(opts)


def exported(opts: Options) -> dict[str, Tensor]:
    """The added tensors of --model, if it is an export that has some."""
    if not opts.base_model:
        return {}
    file = pretrained.model_folder(opts.base_model, opts.revision) / FILE
    return pretrained.read_tensors(file) if file.exists() else {}


def restore(model: Any) -> None:
    """Register the added parameters as trained tensors, with any values from --init or --model."""
    stored = exported(model.opts)
    for name, weight in parameters_of(model).items():
        model.init_state.tensors.setdefault(name, stored.get(name, weight.data))

    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if is_added(model, name):
            tensor.data = tensor.data.to(model.opts.device)


def export(model: Any, folder: Path) -> list[str]:
    """Move the added tensors from `model.init_state` to `FILE`, and return their modules' names."""
    tensors = exported(model.opts)
    trained = model.init_state.tensors
    tensors |= {name: trained.pop(name) for name in parameters_of(model) if name in trained}
    if tensors:
        with atomic(folder / FILE) as file:
            torch.save({name: tensor.clone() for name, tensor in tensors.items()}, file)
    return sorted({name.rpartition(".")[0] or name for name in tensors})
