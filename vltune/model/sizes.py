"""The sizes of a model that its memory depends on, found without loading its weights."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from PIL import Image
from torch import Tensor, nn

from vltune.model import pretrained

TEXT_TOKENS = 256  # a guess at what a row has besides its image
LOSS_CHUNK = 1024  # supervised tokens whose logits exist at one time


class Linear(NamedTuple):
    name: str
    inputs: int
    outputs: int


@dataclass
class Stack:
    """A transformer's layers: the decoder's or the tower's."""

    depth: int
    linears: list[Linear]  # of all the layers
    experts: int = 0  # weights in stacks of matrices, of which a token meets only a few

    @classmethod
    def of(cls, model: nn.Module, is_wanted: Callable[[str], bool]) -> Self:
        """All lists of layers in one part of a model."""
        depth = 0
        linears: dict[str, Linear] = {}
        stacks: set[nn.Parameter] = set()
        for name, layers in model.named_modules():
            if not (isinstance(layers, nn.ModuleList) and is_wanted(f"{name}.0.weight")):
                continue
            if not any(own.startswith(f"{name}.") for own in linears):  # not a list within a layer
                depth += len(layers)
            stacks.update(weight for weight in layers.parameters() if weight.ndim == 3)
            for own, module in layers.named_modules(prefix=name):
                if isinstance(module, nn.Linear) and "lora" not in own.lower():
                    linears[own] = Linear(own, module.in_features, module.out_features)
                elif type(module).__name__ == "Conv1D":  # GPT-2's name for the same
                    linears[own] = Linear(own, *module.weight.shape)  # type: ignore[misc]
        experts = sum(weight.numel() for weight in stacks)
        return cls(max(depth, 1), list(linears.values()) or [Linear("", 1, 1)], experts)

    @property
    def width(self) -> int:
        return Counter(linear.inputs for linear in self.linears).most_common(1)[0][0]

    @property
    def weights(self) -> int:
        return sum(linear.inputs * linear.outputs for linear in self.linears)

    def kept(self, size: int, trains: bool) -> float:
        """Bytes that one token leaves in all layers for the backward pass, at `size` a number."""
        inner = max(linear.inputs for linear in self.linears)
        outputs = sum(linear.outputs for linear in self.linears) / self.depth
        is_gated = outputs >= 2 * (inner + self.width)

        # Each product's output is the input of a norm, an activation or attention, which keep it.
        layer = size * (outputs + self.width) + 4 * self.width  # a norm's input is in fp32
        if is_gated:
            layer += size * inner
        if trains:  # then the products keep their inputs too
            layer += size * (inner + 4 * self.width) + 8 * self.width
        return layer * self.depth


@dataclass
class Sizes:
    weights: Counter[str]  # in each part of the model
    decoder: Stack
    tower: Stack
    vocabulary: int
    row_tokens: int  # in a row with one large image, which has to fit however small the packs are
    patches: float  # tokens in the tower for each token in the decoder
    feature_width: int  # numbers in the cache for each image token
    also_trained: int = 0  # weights that train besides those that the usual options name
    also_kept: int = 0  # bytes that a token leaves in the decoder, beyond a usual layer's
    is_padded: bool = False  # then a pass has `row_tokens`, and --pack-tokens changes nothing
    bridge: tuple[Stack, int] | None = None  # a Q-Former that trains, and its tokens in a pass

    @classmethod
    def of(
        cls,
        model: nn.Module,
        part_of: Callable[[str], str],
        image_tokens: int,
        patches: float = 4,
        feature_width: int | None = None,
    ) -> Self:
        """From a model on the meta device. `image_tokens` is the most that one image becomes."""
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
    """The sizes of a model on the meta device. Its vision encoder is run on a large image there."""
    pretrained.tie_head(model, {})
    grid = prompter.grid(8192, 8192)
    pixels = prompter.pixels(Image.new("RGB", (64, 64)), grid).to("meta", torch.float32)

    # Ops on the meta device are slow. The blocks all keep the shape of their input, so they are
    # skipped here.
    blocks = model.get_submodule(model.TOWER)
    skipped = [SkippedBlock() for _ in blocks]
    model.set_submodule(model.TOWER, nn.ModuleList(skipped))
    with torch.no_grad():
        (features,) = model.encode_images([pixels])
        cached = model.project(features) if model.opts.frozen_projector else features
    model.set_submodule(model.TOWER, blocks)

    patches = skipped[0].patches / grid.tokens
    return Sizes.of(model, model.part_of, grid.tokens, patches, cached.numel() // grid.tokens)


def measure(model_class: Any, prompter: Any, sizes_of: SizesOf = model_sizes) -> Sizes:
    """The sizes of a script's model, without loading its weights."""
    opts = prompter.opts.but(device="meta", fast=False)
    return sizes_of(pretrained.on_meta(model_class, opts), prompter)
