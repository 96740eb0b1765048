"""Merging what trained into a release's tensors one at a time, with no model in memory."""

import math
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vltune.errors import fail
from vltune.files import read_mapping
from vltune.model import quantizing, release
from vltune.model.release import mapped_anew, require_match
from vltune.model.tuning import Learnt
from vltune.modes import exporting
from vltune.options import DTYPES, Options
from vltune.run import weights


def rounded(exact: Tensor, dtype: torch.dtype, seed: str) -> Tensor:
    """Round up or down at random, the likelier the nearer.

    Most updates are smaller than a step of bf16, and rounding to the nearest would drop them all.
    """
    if dtype.itemsize >= exact.itemsize:
        return exact
    generator = torch.Generator().manual_seed(zlib.crc32(seed.encode()))
    parts = []
    for part in exact.flatten().split(2**22):
        near = part.to(dtype)
        error = part - near
        far = near.nextafter((error.sign() * math.inf).nan_to_num().to(dtype))
        takes_far = torch.rand(len(part), generator=generator) * (far - near).abs() < error.abs()
        parts.append(torch.where(takes_far, far, near))
    return torch.cat(parts).view(exact.shape)


class Trained:
    """The tensors of a run or an adapter. It knows which of them have gone into an export."""

    def __init__(
        self,
        learnt: Learnt,
        opts: Options,
        quantised: dict[str, Any] | None = None,
        nested: bool = False,
    ) -> None:
        """`quantised` are the layers that --quantize acts on, and `nested` is how."""
        self.source = learnt
        self.learnt = learnt.tensors
        self.adapter = learnt.adapter
        self.init = learnt.source
        self.opts = opts
        self.quantised = quantised if opts.quantize and quantised else {}
        self.nested = nested
        self.unused = set(self.learnt)
        self.same_as: dict[str, str] = {}

    def tie(self, table: str, head: str) -> bool:
        """For a release with tied embeddings. Returns whether they are still tied."""
        if self.source.parts_ways(table, head):
            return False
        self.same_as[f"{head}.weight"] = f"{table}.weight"
        return True

    def take(self, name: str) -> Tensor:
        self.unused.discard(name)
        return mapped_anew(self.learnt[name]).float()

    def merged(self, name: str, stored: Tensor) -> Tensor:
        """The tensor that the model calls `name` after training, given the release's own."""
        name = self.same_as.get(name, name)
        exact = self.exact(name, stored)
        if exact is stored:
            return stored
        return rounded(exact, DTYPES.get(self.opts.dtype, stored.dtype), seed=name)

    def merged_model(
        self, model: Any, stored: dict[str, Tensor] | None = None
    ) -> dict[str, Tensor]:
        """All tensors of a loaded model after training, in the types of any that are `stored`.

        Tied ones stay one tensor.
        """
        merged = {}
        for name, weight in model.named_parameters():
            dtype = (stored or {}).get(name, weight).dtype
            merged[weight] = self.merged(name, weight.detach().to(dtype))
        self.require_all_used()
        return {
            name: merged.get(own, own) for name, own in model.state_dict(keep_vars=True).items()
        }

    def as_trained_on(self, module: str, stored: Tensor) -> Tensor:
        """A QLoRA run has adapted the quantised weights, errors and all."""
        if self.init and (run := weights.run_of(self.init)):
            stored = stored.to(DTYPES[read_mapping(run / "config.json")["dtype"]])
        is_turned = type(self.quantised[module]).__name__ == "Conv1D"
        weight = stored.T if is_turned else stored
        weight = quantizing.as_quantised(weight, str(self.opts.quantize), self.nested)
        return weight.T if is_turned else weight

    def exact(self, name: str, stored: Tensor) -> Tensor:
        """The same in fp32, or `stored` itself if training left it alone."""
        module, _, kind = name.rpartition(".")
        tensor = stored
        if name in self.learnt:
            tensor = self.take(name)
            self.require_shape(name, tensor, stored)
        elif kind == "weight" and module in self.quantised:
            tensor = self.as_trained_on(module, stored)

        if kind == "bias" and f"{module}.lora_B.bias" in self.learnt:
            rank = len(self.learnt[f"{module}.lora_B.weight"].T)
            return tensor + self.take(f"{module}.lora_B.bias") * self.scale(module, rank)
        if kind == "weight" and (update := self.update(module, stored)) is not None:
            self.require_shape(name, update, stored)
            tensor = self.with_magnitudes(module, update.add_(tensor))
        return tensor

    def scale(self, module: str, rank: int) -> float:
        alpha = self.adapter.alpha_pattern.get(module, self.adapter.lora_alpha)
        return alpha / (math.sqrt(rank) if self.adapter.use_rslora else rank)

    def update(self, module: str, stored: Tensor) -> Tensor | None:
        """What LoRA adds to a module's weight, if it adapts that module."""
        if f"{module}.lora_embedding_A" in self.learnt:
            down, up = (self.take(f"{module}.lora_embedding_{half}") for half in "AB")
            return (down.T @ up.T).mul_(self.scale(module, len(down)))
        if not {f"{module}.lora_A.weight", f"{module}.lora_B.weight"} <= self.learnt.keys():
            return None
        down, up = (self.take(f"{module}.lora_{half}.weight") for half in "AB")
        update = (up.flatten(1) @ down.flatten(1)).mul_(self.scale(module, len(down)))
        if self.adapter.fan_in_fan_out:  # GPT-2 stores its matrices the other way round
            return update.T
        return update.unflatten(1, down.shape[1:])  # a convolution has more axes

    def with_magnitudes(self, module: str, weight: Tensor) -> Tensor:
        """DoRA learns the length of each output's weights apart from their direction."""
        name = f"{module}.lora_magnitude_vector.weight"
        if name not in self.learnt:
            return weight
        is_turned = self.adapter.fan_in_fan_out or f"{module}.lora_embedding_A" in self.learnt
        axes = [0] if is_turned else list(range(1, weight.ndim))
        lengths = torch.linalg.vector_norm(weight, dim=axes, keepdim=True)
        return weight * (self.take(name).view_as(lengths) / lengths)

    def require_shape(self, name: str, tensor: Tensor, stored: Tensor) -> None:
        if tensor.shape != stored.shape:
            require_match(self.init, [], [], [name])

    def require_all_used(self) -> None:
        """An export is strict."""
        if self.unused:
            fail(
                f"{len(self.unused)} trained tensors of {self.init} have no place in the export, "
                f"such as {min(self.unused)}; check --model, or go on using the run with --init"
            )


Places = Callable[[str, Tensor], dict[str, Any]]  # the model's names for a stored tensor's rows


def write_merged(
    out: Path,
    trained: Trained,
    places: Places,
    added: dict[str, Tensor],
    tied: tuple[str, str] | None,
) -> None:
    """Copy --model to `out` with all that trained merged in.

    `added` are finished tensors, by the model's names, that the release lacks or has at another
    size. `tied` names the modules of the embeddings and the head, if the release ties them.
    """
    stored = release.stored_tensors(trained.opts)
    names = {ours: name for name, tensor in stored.items() for ours in places(name, tensor)}

    def merged(name: str, tensor: Tensor) -> Tensor:
        parts = places(name, tensor)
        if len(parts) == 1:
            return trained.merged(next(iter(parts)), tensor)
        fused = torch.empty(tensor.shape)
        for ours, rows in parts.items():
            fused[rows] = trained.merged(ours, tensor[rows]).float()
        return fused

    # Another trainer's adapter may have changed tied embeddings and head apart.
    is_untied = tied and not trained.tie(*tied)
    if tied and is_untied:
        table, head = (f"{module}.weight" for module in tied)
        added = added | {head: trained.merged(head, stored[names.get(head, names[table])])}
    added = {names.get(ours, ours): tensor for ours, tensor in added.items()}

    def change(name: str, tensor: Tensor) -> Tensor:
        return tensor if name in added else merged(name, tensor)

    exporting.copy_release(trained.opts, out, change, added)
    trained.require_all_used()
    if is_untied:
        exporting.untie_config(out)
