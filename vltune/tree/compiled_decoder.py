"""The decoder's training pass with compiled layers, which on a GPU run as CUDA graphs.

A pack is padded to one of a few lengths. The forward and the backward pass at each length are
captured once, and then replayed. A start-up check first compares them with the eager decoder.
"""

import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vltune import progress
from vltune.errors import in_brief
from vltune.options import Options
from vltune.ranks import all_gather_object, print0
from vltune.transfers import upload
from vltune.tree import compiling, graphs, numerics, static_tree
from vltune.tree.graphs import CapturedPass, GraphPool
from vltune.tree.packing import Pack
from vltune.tree.static_tree import StaticTree
from vltune.tree.trees import EagerTree

Decoder = Callable[..., Tensor]  # from a tree and tensors of (tokens, ...) to (tokens, width)
COMPARED = 4096  # how many elements of each weight's gradient the start-up check compares


class Results(NamedTuple):
    """What the start-up check compares. The gradients are for a fixed random output gradient."""

    outputs: Tensor  # (tokens, width)
    of_inputs: Tensor  # the gradient of the input embeddings, flattened
    of_weights: list[Tensor]  # a strided sample of each weight's gradient


def local(tensor: Any) -> Tensor:
    """The tensor's local shard under --shard, and otherwise the whole tensor."""
    return tensor.detach().to_local() if hasattr(tensor, "placements") else tensor.detach()


def cleared_up(error: Exception) -> str:
    """Summarize an error. Its frames are cleared, or torch 2.11 would keep a checkpoint open."""
    traceback.clear_frames(error.__traceback__)
    return in_brief(error)


class CompiledDecoder:
    """Runs a script's `decoder` with the fastest backend that passes the start-up check."""

    def __init__(
        self, model: nn.Module, decoder: Decoder, opts: Options, is_recurrent: bool
    ) -> None:
        self.model = model
        self.decoder = decoder
        self.opts = opts
        self.is_recurrent = is_recurrent
        self.dropouts = [m for m in model.modules() if isinstance(m, nn.Dropout) and m.p]

        self.backend = ""  # "eager", "compiled" or "captured"; set by the first training pass
        self.captured_passes: dict[object, CapturedPass] = {}
        self.buffers: dict[object, Tensor] = {}  # sized for the longest pack; graphs share them
        self.longest = 0
        self.pool_bytes = 0
        self.output_like = torch.empty(0)
        self.has_warmed_up = False

    def run(self, pack: Pack, *inputs: Tensor) -> Tensor:
        if not self.backend:
            with progress.compilation():
                self.choose(pack, inputs)

        # A pack that is longer than planned fits only with checkpointing, so it runs eagerly.
        if self.backend != "eager" and len(pack.ends) <= self.opts.planned_tokens:
            try:
                return self.fast(pack, *inputs)
            except Exception as error:  # the compiler and CUDA raise many exception types
                if self.opts.shard:  # the other ranks are in the middle of this pass
                    raise
                self.take("eager", f"as the compiled pass failed ({cleared_up(error)})")
        return self.decoder(EagerTree(pack, self.opts), *inputs)

    def take(self, backend: str, reason: str) -> None:
        self.backend = backend
        if backend != "captured":
            self.forget()
        if reason:
            names = {"compiled": "with compiled layers", "captured": "as CUDA graphs"}
            print0(f"the decoder runs {names.get(backend, 'eagerly')}, {reason}")

    def forget(self) -> None:
        """Drop the captured graphs, which frees their memory pool."""
        self.captured_passes.clear()
        self.buffers.clear()
        self.longest = 0
        self.pool_bytes = 0

    # ---------------------------------------------------------------------------- the compiled pass

    def fast(self, pack: Pack, *given: Tensor) -> Tensor:
        tokens = len(pack.ends)
        length = static_tree.padded_length(tokens)
        layout = [
            upload(part, self.opts.device)
            for part in static_tree.layout_of(pack, length, self.is_recurrent)
        ]
        inputs = [F.pad(part, (0, 0) * (part.ndim - 1) + (0, length - tokens)) for part in given]
        inputs = [part.contiguous() for part in inputs]

        def on_a_fixed_tree(*tensors: Tensor) -> Tensor:
            tree = StaticTree(tensors[:layout_size], self.opts, draws_at_random=bool(self.dropouts))
            return self.decoder(tree, *tensors[layout_size:])

        # A custom loss may run two forward passes before a backward. The second is not replayed.
        layout_size = len(layout)
        is_busy = any(graph.is_busy() for graph in self.captured_passes.values())
        with compiling.settings():
            if self.backend == "compiled" or is_busy:
                return on_a_fixed_tree(*layout, *inputs)[:tokens]
            with self.on_tensor_cores():
                captured = self.captured(on_a_fixed_tree, layout, inputs)
        return graphs.Replay.apply(captured, *layout, *inputs)[:tokens]

    @contextmanager
    def on_tensor_cores(self) -> Iterator[None]:
        """Allow TF32 for the recurrence's fp32 matmuls, which is enough in mixed precision."""
        before = torch.get_float32_matmul_precision()
        if self.is_recurrent and self.opts.device.startswith("cuda") and self.opts.dtype != "fp32":
            torch.set_float32_matmul_precision("high")
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(before)

    def captured(
        self, function: Decoder, layout: list[Tensor], inputs: list[Tensor]
    ) -> CapturedPass:
        """The forward and backward graphs for these input shapes, captured on first use."""
        if self.witness.grad is not self.witnessed:
            raise RuntimeError("a captured .grad was replaced; use zero_grad(set_to_none=False)")
        tensors = [*layout, *inputs]
        key = (*((part.shape, part.requires_grad) for part in tensors), *self.dropouts_in_force())
        if key in self.captured_passes:
            return self.captured_passes[key]

        length = len(inputs[0])
        torch.cuda.empty_cache()  # while capturing, the allocator can free nothing for the pool
        if length > self.longest:
            self.make_room(length)
        reserved = torch.cuda.memory_reserved()

        buffers = [part.clone() for part in layout]
        for index, part in enumerate(inputs):
            buffers.append(self.buffer(index, part, length).requires_grad_(part.requires_grad))
        captured = CapturedPass(function, buffers, self.buffer("output", self.output_like, length))
        with progress.compilation():
            try:
                captured.capture(self.pool, tensors, warm_up=not self.has_warmed_up)
            except RuntimeError as error:
                if "recompile" not in str(error):
                    raise
                captured.capture(self.pool, tensors, warm_up=True)  # compile the new variant first
        self.has_warmed_up = True
        self.pool_bytes += torch.cuda.memory_reserved() - reserved
        self.captured_passes[key] = captured
        return captured

    def make_room(self, length: int) -> None:
        """Prepare the memory pool for a longer pack than any before.

        A shorter pack reuses the blocks of a longer one, but a longer one needs new blocks. So the
        earlier graphs are dropped if, and only if, the GPU may be too full to hold both.
        """
        needed = self.pool_bytes * length / max(self.longest, 1)
        if not self.captured_passes or 2 * needed > graphs.free_bytes(self.opts.device):
            self.forget()
            self.pool = GraphPool(self.opts.device, "training")
            torch.cuda.empty_cache()
        self.buffers.clear()  # the earlier graphs keep references to their buffers
        self.longest = length

    def dropouts_in_force(self) -> list[bool]:
        return [dropout.training for dropout in self.dropouts[:1]]

    def buffer(self, name: object, like: Tensor, length: int) -> Tensor:
        key = name, like.shape[1:], like.dtype
        if key not in self.buffers:
            self.buffers[key] = like.new_zeros(self.longest, *like.shape[1:])
        return self.buffers[key][:length].detach()

    # --------------------------------------------------------------------------- the start-up check

    def choose(self, pack: Pack, inputs: Sequence[Tensor]) -> None:
        """Select the fastest backend whose results match the eager pass on this device."""
        opts = self.opts
        weights = [weight for weight in self.model.parameters() if weight.grad is not None]
        self.witness = weights[0] if weights else nn.Parameter()
        self.witnessed = self.witness.grad

        # If graph capture is impossible, the layers can still be compiled.
        why_not_captured = ""
        if not GraphPool.works_on(opts.device):
            why_not_captured = "only CUDA has graphs"
        elif opts.shard:
            why_not_captured = "--shard cannot be captured"
        elif opts.grad_checkpointing and self.dropouts:
            why_not_captured = "dropout under checkpointing cannot be captured"

        # An overlong pack is truncated for the check. A prefix of a pack is still a valid tree.
        length = int(min(len(pack.ends), opts.planned_tokens))
        pack = pack._replace(starts=pack.starts[:length], ends=pack.ends[:length].clip(max=length))
        inputs = [part[:length] for part in inputs]

        began = time.monotonic()
        with self.on_trial(weights):
            tree = EagerTree(pack, opts.but(grad_checkpointing=True))
            eager = partial(self.decoder, tree)
            expected = self.results(eager, inputs, weights)
            perturbed = self.results(
                eager, [numerics.perturbed(inputs[0], opts), *inputs[1:]], weights
            )
            self.output_like = expected.outputs[:0].clone()
            for backend in ["compiled"] if why_not_captured else ["captured", "compiled"]:
                self.take(backend, "")
                failure = self.failure(pack, inputs, weights, expected, perturbed)
                if not failure:
                    break
                why_not_captured = why_not_captured or f"capture failed ({failure})"

        if opts.shard:
            failure = max(all_gather_object(failure))
        checked = f"checked against the eager pass in {time.monotonic() - began:.0f} s"
        if failure:
            self.take("eager", f"as the compiled pass failed its check ({failure})")
        else:
            self.take(backend, f"{checked}; {why_not_captured}" if why_not_captured else checked)

    def failure(
        self,
        pack: Pack,
        inputs: Sequence[Tensor],
        weights: list[Any],
        wanted: Results,
        perturbed: Results,
    ) -> str:
        """Why the current backend fails the check, or "" if it passes.

        The graph is captured on decoy inputs and replayed twice on the real ones. That exposes a
        stale input, and gradients that are overwritten instead of accumulated.
        """
        try:
            decoys = [part.detach().flip(0).requires_grad_(part.requires_grad) for part in inputs]
            self.results(partial(self.fast, self.decoy_of(pack)), decoys, weights)
            actual = self.results(partial(self.fast, pack), inputs, weights, times=2)

            numerics.require_close(
                "outputs", actual.outputs, wanted.outputs, self.opts, perturbed.outputs
            )
            numerics.require_close(
                "inputs' gradients",
                actual.of_inputs,
                wanted.of_inputs,
                self.opts,
                perturbed.of_inputs,
            )
            numerics.require_each_close(
                "weights' gradients",
                actual.of_weights,
                wanted.of_weights,
                self.opts,
                perturbed.of_weights,
            )
        except Exception as error:  # the compiler and CUDA raise many exception types
            return cleared_up(error)
        return ""

    def decoy_of(self, pack: Pack) -> Pack:
        """A different tree with equal shapes. A recurrent plan's shapes depend on the tree."""
        if self.is_recurrent:
            return pack
        indices = np.arange(len(pack.ends))
        return pack._replace(starts=indices, ends=indices + 1)

    def results(
        self,
        run: Decoder,
        inputs: Sequence[Tensor],
        weights: list[Any],
        times: int = 1,
    ) -> Results:
        """Run the forward and backward passes `times` times, and average the gradients."""
        for weight in weights:
            local(weight.grad).zero_()
        inputs = [part.detach().requires_grad_(part.requires_grad) for part in inputs]
        for _ in range(times):
            output = run(*inputs)
            d_output = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)) / 100
            with torch.autocast(output.device.type, enabled=False), compiling.settings():
                output.backward(upload(d_output, output.device).to(output.dtype))

        sampled = []
        for weight in weights:
            gradient = local(weight.grad).flatten()
            sampled.append(gradient[:: max(1, len(gradient) // COMPARED)] / times)
        return Results(output.detach(), inputs[0].grad.flatten() / times, sampled)  # type: ignore[union-attr]

    @contextmanager
    def on_trial(self, weights: list[Any]) -> Iterator[None]:
        """Temporarily disable dropout, and randomize all-zero weights such as a new LoRA B."""
        active = [dropout for dropout in self.dropouts if dropout.training]
        for dropout in active:
            dropout.eval()
        zeros = [tensor for tensor in map(local, weights) if not tensor.any()]
        generator = torch.Generator().manual_seed(0)
        for tensor in zeros:
            tensor.data.copy_(torch.randn(tensor.shape, generator=generator) / 100)
        try:
            yield
        finally:
            for tensor in [*zeros, *(local(weight.grad) for weight in weights)]:
                tensor.data.zero_()
            for dropout in active:
                dropout.train()
