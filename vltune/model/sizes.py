"""The model dimensions from which memory is estimated, measured without loading any weights."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from PIL import Image
from torch import Tensor, nn

from vltune.model import pretrained

TEXT_TOKENS = 256  # a guess at the number of text tokens in a row


class Linear(NamedTuple):
    name: str
    inputs: int
    outputs: int


@dataclass
class Stack:
    """The layers of a transformer: the decoder or the vision encoder."""

    depth: int
    linears: list[Linear]  # of all the layers
    experts: int = 0  # the number of MoE expert weights, of which a token uses only a few

    @classmethod
    def of(cls, model: nn.Module, is_wanted: Callable[[str], bool]) -> Self:
        """Measure all the layer lists whose parameter names `is_wanted` accepts."""
        depth = 0
        linears: dict[str, Linear] = {}
        stacks: set[nn.Parameter] = set()
        for name, layers in model.named_modules():
            if not (isinstance(layers, nn.ModuleList) and is_wanted(f"{name}.0.weight")):
                continue
            if not any(key.startswith(f"{name}.") for key in linears):  # not a list within a layer
                depth += len(layers)
            stacks.update(weight for weight in layers.parameters() if weight.ndim == 3)
            for key, module in layers.named_modules(prefix=name):
                if isinstance(module, nn.Linear) and "lora" not in key.lower():
                    linears[key] = Linear(key, module.in_features, module.out_features)
                elif type(module).__name__ == "Conv1D":  # GPT-2's linear layer
                    linears[key] = Linear(key, *module.weight.shape)  # type: ignore[misc]
        experts = sum(weight.numel() for weight in stacks)
        return cls(max(depth, 1), list(linears.values()) or [Linear("", 1, 1)], experts)

    @property
    def width(self) -> int:
        return Counter(linear.inputs for linear in self.linears).most_common(1)[0][0]

    @property
    def weights(self) -> int:
        return sum(linear.inputs * linear.outputs for linear in self.linears)

    def kept(self, size: int, trains: bool) -> float:
        """Activation bytes per token that all layers save for backward, at `size` bytes each."""
        inner = max(linear.inputs for linear in self.linears)
        outputs = sum(linear.outputs for linear in self.linears) / self.depth
        is_gated = outputs >= 2 * (inner + self.width)

        # Each matmul's output is saved as the input of a norm, an activation function or attention.
        layer = size * (outputs + self.width) + 4 * self.width  # a norm's input is in fp32
        if is_gated:
            layer += size * inner
        if trains:  # then the matmuls save their inputs too
            layer += size * (inner + 4 * self.width) + 8 * self.width
        return layer * self.depth


@dataclass
class Sizes:
    weights: Counter[str]  # the number of parameters in each part of the model
    decoder: Stack
    tower: Stack
    vocabulary: int
    row_tokens: int  # the length of a row with one large image, which must fit at any pack size
    patches: float  # the vision encoder's tokens for each of the decoder's
    feature_width: int  # the cached elements for each image token
    also_trained: int = 0  # parameters that train in addition to those that the options select
    also_kept: int = 0  # activation bytes per token in the decoder, beyond those of standard layers
    is_padded: bool = False  # if so, a forward pass has `row_tokens`, whatever --pack-tokens is
    bridge: tuple[Stack, int] | None = None  # a trainable Q-Former, and its tokens per forward pass

    @classmethod
    def of(
        cls,
        model: nn.Module,
        part_of: Callable[[str], str],
        image_tokens: int,
        patches: float = 4,
        feature_width: int | None = None,
    ) -> Self:
        """Measure a model on the meta device. `image_tokens` is the maximum for one image."""
        weights = Counter[str]()
        vocabulary = 0
        for name, weight in model.named_parameters():
            weights[part_of(name)] += weight.numel()
            if part_of(name) == "language" and weight.ndim == 2:
                vocabulary = max(vocabulary, len(weight))
        decoder = Stack.of(model, lambda name: part_of(name) == "language")
        tower = Stack.of(model, lambda name: part_of(name) == "vision")
        feature_width = feature_width or decoder.width
        row_tokens = image_tokens + TEXT_TOKENS
        return cls(weights, decoder, tower, vocabulary, row_tokens, patches, feature_width)


SizesOf = Callable[[Any, Any], Sizes]  # from a model on the meta device, and its prompter


class SkippedBlock(nn.Module):
    """Stands in for a block of the vision encoder, and counts the patches that pass through it."""

    patches = 0

    def forward(self, x: Tensor, *_: Any) -> Tensor:
        self.patches += x.shape[:-1].numel()
        return x


def model_sizes(model: Any, prompter: Any) -> Sizes:
    """Measure a model on the meta device, by running its vision encoder on a large image."""
    pretrained.tie_head(model, {})
    grid = prompter.grid(8192, 8192)
    pixels = prompter.pixels(Image.new("RGB", (64, 64)), grid).to("meta", torch.float32)

    # Ops on the meta device are slow, so skip the blocks, which all preserve their input's shape.
    blocks = model.get_submodule(model.TOWER)
    skipped = [SkippedBlock() for _ in blocks]
    model.set_submodule(model.TOWER, nn.ModuleList(skipped))
    with torch.no_grad():
        (features,) = model.encode_images([pixels])
        cached = model.project(features) if model.opts.frozen_projector else features
    model.set_submodule(model.TOWER, blocks)

    patches = skipped[0].patches / grid.tokens
    return Sizes.of(model, model.part_of, grid.tokens, patches, cached.numel() // grid.tokens)


def measure(model_class: Any, prompter: Any, sizes_of: SizesOf | None = None) -> Sizes:
    """The sizes of a script's model, without loading its weights."""
    opts = prompter.opts.but(device="meta", fast=False)
    return (sizes_of or model_sizes)(pretrained.on_meta(model_class, opts), prompter)
