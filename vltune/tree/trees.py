"""The `tree` argument of decoder layers, through which all mixing between tokens goes.

A layer calls `tree.attend`, or `tree.recent` and `tree.delta_rule` if it is recurrent. So the same
layer runs on an unpadded pack, on a padded pack with static shapes, and on the KV cache.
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

# Queries per call of eager attention. A GPU is faster with few, large calls.
QUERY_CHUNK = {"cpu": 128, "other": 1024}


def recurrence() -> Any:
    """Import the recurrence module lazily, because only Qwen3.5 needs it."""
    import vltune.tree.recurrence

    return vltune.tree.recurrence


class Tree:
    """The base class. Subclasses implement `attend`; the recurrent methods use `plan`."""

    plan: Any
    notes: dict[nn.Module, Any]  # per-layer state that is kept from prefill to decode
    checkpointing = False
    spare_bytes: float = 0  # the activation memory that a recurrent layer may keep
    draws_at_random = True  # whether checkpointing has to restore the RNG state, as for dropout

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None
    ) -> Tensor:
        """Inputs and output are (tokens, heads, head_dim). k and v may have fewer heads."""
        raise NotImplementedError

    def recent(self, layer: nn.Module, x: Tensor, count: int) -> Sequence[Tensor]:
        """For a causal convolution: x at the last `count` tokens of each path, oldest first."""
        return recurrence().recent(x, count, self.plan)

    def delta_rule(self, layer: nn.Module, *inputs: Tensor) -> Tensor:
        """The gated delta rule: from q, k, v, log decay and beta to (tokens, heads, head_dim)."""
        spare_bytes = math.inf if self.checkpointing else self.spare_bytes  # never nest checkpoints
        return recurrence().delta_rule(*inputs, plan=self.plan, spare_bytes=spare_bytes)

    def call(self, layer: nn.Module, *inputs: Any, **kwargs: Any) -> Tensor:
        return layer(*inputs, **kwargs, tree=self)

    def run(self, layer: nn.Module, *inputs: Any, **kwargs: Any) -> Tensor:
        """Call `layer(*inputs, tree=self)`, compiled or checkpointed if this tree says so."""
        call = partial(self.call, layer, **kwargs)
        if not (self.checkpointing and torch.is_grad_enabled()):
            return call(*inputs)
        keep_rng = self.draws_at_random
        return checkpoint(call, *inputs, use_reentrant=False, preserve_rng_state=keep_rng)


class EagerTree(Tree):
    """An unpadded pack for eager execution, on any device."""

    def __init__(self, pack: Pack, opts: Options) -> None:
        self.pack = pack
        self.device = opts.device
        self.checkpointing = opts.checkpoints(len(pack.ends))
        self.spare_bytes = opts.spare_layer_bytes
        self.notes = {}

        chunk_size = QUERY_CHUNK.get(opts.device, QUERY_CHUNK["other"])
        if opts.attention == "dense":
            chunk_size = len(pack.ends)
        self.chunks = attention.query_chunks(pack.starts, pack.ends, chunk_size, opts.device)

    @cached_property
    def plan(self) -> Any:  # type: ignore[override]
        return self.on_device(recurrence().chunk_plan(self.pack.ends))

    @cached_property
    def for_products(self) -> list[attention.QueryChunk]:
        return [attention.for_products(chunk) for chunk in self.chunks]

    def on_device(self, plan: Any) -> Any:
        return plan._make(upload(part, self.device) for part in plan)

    def mask(self) -> Tensor:
        """(tokens, tokens): whether token i attends to token j."""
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
        q, k = q.to(v.dtype), k.to(v.dtype)  # under autocast, RoPE may have upcast them to fp32
        if kernels.is_cpu_bf16(v) and not dropout:
            return attention.by_products(q, k, v, self.for_products, scale)
        attend = partial(attention.chunked_sdpa, chunks=self.chunks, scale=scale, dropout_p=dropout)

        # Each chunk copies its keys and mask. To save GPU memory, the backward pass redoes that.
        if torch.is_grad_enabled() and q.device.type != "cpu":
            return checkpoint(attend, q, k, v, use_reentrant=False, preserve_rng_state=dropout > 0)
        return attend(q, k, v)
