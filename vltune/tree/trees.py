"""What a decoder's layers are given as their `tree`: all that one token can learn of the others.

A layer calls `tree.attend`, or if it is recurrent `tree.recent` and `tree.delta_rule`. So the same
layer runs on a pack as it is, on a pack of fixed shapes, and on a generation's cache.
"""

import math
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from vltune import kernels
from vltune.options import Options
from vltune.transfers import upload
from vltune.tree import attention
from vltune.tree.packing import Pack

QUERY_CHUNK = {
    "cpu": 128,
    "other": 1024,
}  # queries in a call of plain attention. A GPU wants few calls


def recurrence() -> Any:
    """Only Qwen3.5 needs that module, so it is imported on use."""
    import vltune.tree.recurrence

    return vltune.tree.recurrence


class Tree:
    """The recurrent calls follow a `plan`. Each kind of tree has its own way to attend."""

    plan: Any
    notes: dict[nn.Module, Any]  # what a layer leaves for itself, from a prompt to its answer
    checkpointing = False
    spare_bytes: float = 0  # what a recurrent layer may keep for the backward pass
    draws_at_random = True  # as dropout does. A recomputation then has to draw the same

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None
    ) -> Tensor:
        """From (tokens, heads, size) to the same. k and v may have fewer heads."""
        raise NotImplementedError

    def recent(self, layer: nn.Module, x: Tensor, count: int) -> Sequence[Tensor]:
        """For a causal convolution: x at each token's last `count` places, the earliest first."""
        return recurrence().recent(x, count, self.plan)

    def delta_rule(self, layer: nn.Module, *inputs: Tensor) -> Tensor:
        """From q, k, v, the log of the decay, and beta, to (tokens, heads, size)."""
        spare_bytes = math.inf if self.checkpointing else self.spare_bytes  # once is enough
        return recurrence().delta_rule(*inputs, plan=self.plan, spare_bytes=spare_bytes)

    def call(self, layer: nn.Module, *inputs: Any, **how: Any) -> Tensor:
        return layer(*inputs, **how, tree=self)

    def run(self, layer: nn.Module, *inputs: Any, **how: Any) -> Tensor:
        """`layer(*inputs, tree=tree)`: compiled on the fast path, and checkpointed if asked for."""
        call = partial(self.call, layer, **how)
        if not (self.checkpointing and torch.is_grad_enabled()):
            return call(*inputs)
        same_draws = self.draws_at_random
        return checkpoint(call, *inputs, use_reentrant=False, preserve_rng_state=same_draws)


class EagerTree(Tree):
    """A pack as it is, on any device."""

    def __init__(self, pack: Pack, opts: Options) -> None:
        self.pack = pack
        self.device = opts.device
        self.checkpointing = opts.checkpoints(len(pack.ends))
        self.spare_bytes = opts.spare_layer_bytes
        self.notes = {}

        size = QUERY_CHUNK.get(opts.device, QUERY_CHUNK["other"])
        if opts.attention == "dense":
            size = len(pack.ends)
        self.chunks = attention.query_chunks(pack.starts, pack.ends, size, opts.device)

    @cached_property
    def plan(self) -> Any:  # type: ignore[override]
        return self.on_device(recurrence().chunk_plan(self.pack.ends))

    @cached_property
    def for_products(self) -> list[attention.QueryChunk]:
        return [attention.for_products(chunk) for chunk in self.chunks]

    def on_device(self, plan: Any) -> Any:
        return plan._make(upload(part, self.device) for part in plan)

    def mask(self) -> Tensor:
        """(tokens, tokens): whether token i sees token j."""
        starts, ends = upload(self.pack.starts, self.device), upload(self.pack.ends, self.device)
        return attention.whole_mask(starts, ends)

    def attend(
        self,
        layer: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float | None = None,
        dropout: float = 0.0,
    ) -> Tensor:
        q, k = q.to(v.dtype), k.to(v.dtype)  # under autocast, rotating them may have made them fp32
        if kernels.is_cpu_bf16(v) and not dropout:
            return attention.by_products(q, k, v, self.for_products, scale)
        attend = partial(attention.chunked_sdpa, chunks=self.chunks, scale=scale, dropout_p=dropout)

        # Each chunk copies its keys and its mask. A GPU has no room to keep the copies.
        if torch.is_grad_enabled() and q.device.type != "cpu":
            return checkpoint(attend, q, k, v, use_reentrant=False, preserve_rng_state=dropout > 0)
        return attend(q, k, v)
