"""A model's trainable weights: injecting LoRA adapters, and restoring those of an earlier run."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import peft
import torch
from peft.import_utils import is_bnb_4bit_available, is_bnb_available
from torch import Tensor, nn

from vltune.errors import fail
from vltune.model.pretrained import require_match
from vltune.options import DTYPES, Options

PEFT_PREFIX = "base_model.model."

Rename = Callable[[str], str]


class InitState(NamedTuple):
    """The trained tensors that --init provides."""

    tensors: dict[str, Any]
    adapter: Any  # peft's config, if the tensors include LoRA adapters
    source: str | None = None
    is_foreign: bool = False  # another trainer wrote them

    def parts_ways(self, table: str, head: str) -> bool:
        """Whether the tied embeddings and LM head were trained separately, as peft does."""
        adapted = {adapted_module(name) for name in self.tensors}
        if table in adapted or head in adapted or f"{head}.weight" in self.tensors:
            return True
        return f"{table}.weight" in self.tensors and self.is_foreign


class TrainableState(NamedTuple):
    """What a run has to save: all weights that this run or an earlier one trains, in fp32."""

    weights: dict[str, nn.Parameter]
    adapter: Any
    part_of: Callable[[str], str]
    peft_name: Callable[[str], str | None] = str  # a weight's name in transformers' class


def plain_name(name: str) -> str:
    """A tensor's name without the components that peft's wrappers insert."""
    name = re.sub(r"\.(default|base_layer)(?=\.|$)", "", name.removeprefix(PEFT_PREFIX))
    return re.sub(r"(\.lora_magnitude_vector)$", r"\1.weight", name)


def adapted_module(name: str) -> str | None:
    """The module that a LoRA tensor belongs to."""
    return name.partition(".lora_")[0] if ".lora_" in name else None


def named_weights(model: nn.Module, tied: bool = False) -> dict[str, nn.Parameter]:
    """Parameters by their saved names. With `tied`, a tied one is listed under each name."""
    parameters = model.named_parameters(remove_duplicate=not tied)
    return {plain_name(name): parameter for name, parameter in parameters}


def trainable_weights(
    model: nn.Module, tensors: dict[str, Tensor], source: object
) -> dict[str, nn.Parameter]:
    """The weights that are trainable or are in `tensors`. Fails if `tensors` do not fit."""
    weights = named_weights(model)
    missing = set()
    if any(map(adapted_module, tensors)):
        missing = {name for name in weights if adapted_module(name)} - tensors.keys()
    wrong = []
    for name in tensors.keys() & weights.keys():
        if weights[name].shape != tensors[name].shape or not weights[name].is_floating_point():
            wrong.append(name)
    require_match(source, missing, tensors.keys() - weights.keys(), wrong)
    return {name: p for name, p in weights.items() if p.requires_grad or name in tensors}


def require_trainable(model: nn.Module, part_of: Callable[[str], str], opts: Options) -> None:
    parts = {part_of(name) for name, p in model.named_parameters() if p.requires_grad}
    if not parts:
        fail("nothing would train; add --train-projector, or choose another --tune")
    if opts.lora_vision and "vision adapter" not in parts:
        cure = "export it, and use --lora-vision on the export"
        fail(f"the adapter of {opts.init} does not cover the vision encoder; {cure}")


def restore(model: nn.Module, init_state: InitState) -> dict[str, nn.Parameter]:
    """Load trained tensors into a model. Return them and all trainable weights, cast to fp32."""
    trainable = trainable_weights(model, init_state.tensors, init_state.source)
    for name, weight in trainable.items():
        value = init_state.tensors.get(name, weight.data)
        weight.data = value.to(weight.device, torch.float32, copy=True).contiguous()
    return trainable


def match_layers(model: nn.Module, within: str, targets: Sequence[str]) -> str:
    """A regex for peft's target_modules: the linear layers in `within` named `targets`, or all."""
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
def weights_shown_as(dtype: torch.dtype, model: nn.Module) -> Iterator[None]:
    """A context in which each matrix is replaced by a placeholder of `dtype` with no memory."""
    matrices = [p for p in model.parameters() if p.ndim > 1 and p.is_floating_point()]
    stored = {weight: weight.data for weight in matrices if weight.dtype != dtype}
    for weight in stored:
        weight.data = weight.new_zeros((), dtype=dtype).expand(weight.shape)
    try:
        yield
    finally:
        for weight, data in stored.items():
            weight.data = data


@contextmanager
def hidden(package: str) -> Iterator[None]:
    """A context in which a package that has not been imported yet appears not to be installed."""
    if package in sys.modules:
        yield
        return
    sys.modules[package] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[package]


class AdapterHost(nn.ModuleDict):
    """The module that peft is given in place of a model: the same children, but no config.

    Given a config, peft would rewrite the targets to suit transformers' class for the model.
    """

    def __init__(self, model: nn.Module, quantize: str | None) -> None:
        super().__init__(dict(model.named_children()))
        self.is_loaded_in_4bit = quantize == "4bit"  # peft picks its layer classes by these two
        self.is_loaded_in_8bit = quantize == "8bit"


def inject(adapter: Any, model: Any, opts: Options) -> None:
    """Put peft's LoRA layers into a model."""
    targets = adapter.target_modules
    names = (name for name, _ in model.named_modules())
    if isinstance(targets, str) and not any(re.fullmatch(targets, name) for name in names):
        fail(f"the adapter of {opts.init} is for layers that this model lacks; check --model")

    # peft casts a new adapter to its layer's dtype, which under --shard is still the stored dtype.
    reads_weights = adapter.use_dora or adapter.init_lora_weights not in (True, "gaussian")
    if reads_weights and opts.shard and opts.quantize:  # the weights are not quantized yet
        fail("DoRA and other adapters that start from the weights need --quantize none to --shard")

    host = AdapterHost(model, opts.quantize)
    with ExitStack() as stack:
        if opts.shard and not reads_weights:
            stack.enter_context(weights_shown_as(DTYPES[opts.dtype], model))
        if not opts.quantize:  # peft would import bitsandbytes, which takes seconds
            stack.enter_context(hidden("bitsandbytes"))
            for is_available in (is_bnb_available, is_bnb_4bit_available):
                is_available.cache_clear()
                stack.callback(is_available.cache_clear)
        peft.inject_adapter_in_model(adapter, host)
    for name, module in host.items():
        model.add_module(name, module)

    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer) and opts.dtype in ("bf16", "fp16"):
            layer.cast_input_dtype_enabled = False  # avoids casting each input to fp32 and back


def untie(model: Any, init_state: InitState, table: str, head: str) -> None:
    """Untie the LM head from the embeddings, if --init trained either of them separately."""
    embeddings, output = model.get_submodule(table), model.get_submodule(head)
    if output.weight is embeddings.weight and init_state.parts_ways(table, head):
        output.weight = nn.Parameter(embeddings.weight.detach().clone())
        if f"{table}.weight" in init_state.tensors:  # save the head too, so later runs stay untied
            init_state.tensors.setdefault(f"{head}.weight", output.weight.data)
