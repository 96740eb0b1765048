"""The tree for compiled layers: a pack padded to one of a few bucket lengths."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask

from vltune.options import Options
from vltune.tree import attention, compiling, flex, recurrence
from vltune.tree.attention import BLOCK
from vltune.tree.packing import Pack
from vltune.tree.trees import Tree


def padded_length(tokens: int) -> int:
    """Round up to a bucket, about eight per doubling. A single block would force a recompile."""
    granularity = max(BLOCK, 2 ** (tokens.bit_length() - 4))
    return max(2 * BLOCK, math.ceil(tokens / granularity) * granularity)


def layout_of(pack: Pack, length: int, is_recurrent: bool) -> list[Tensor]:
    """A pack's tree as tensors, padded with tokens that attend only to themselves."""
    padding = np.arange(len(pack.ends), length)
    starts = torch.tensor(np.append(pack.starts, padding), dtype=torch.int32)
    ends = torch.tensor(np.append(pack.ends, padding + 1), dtype=torch.int32)
    if not is_recurrent:
        return [starts, ends]
    return [starts, ends, *recurrence.chunk_plan(pack.ends, length=length)]


def call_layer(layer: nn.Module, *inputs: Any, **how: Any) -> Tensor:
    return layer(*inputs, **how)


# A layer's weights are inputs of the compiled code, so all layers of a kind share one compilation.
compiled_layer = compiling.compiled_on_use(call_layer, dynamic=True)


class StaticTree(Tree):
    """A padded pack for compiled layers. Its tensors have static shapes for each bucket."""

    def __init__(self, layout: Sequence[Tensor], opts: Options, draws_at_random: bool) -> None:
        starts, ends, *plan = layout
        self.plan = recurrence.ChunkPlan._make(plan) if plan else None
        self.checkpointing = opts.grad_checkpointing
        self.spare_bytes = opts.spare_layer_bytes
        self.draws_at_random = draws_at_random
        self.is_cramped = flex.has_little_shared_memory(ends.device)
        self.notes = {}

        self.mask: BlockMask | Tensor
        if has_flex_attention(opts):
            self.mask = flex.block_mask(starts, ends)
        else:
            self.mask = attention.whole_mask(starts, ends)

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None
    ) -> Tensor:
        q, k = q.to(v.dtype), k.to(v.dtype)
        if isinstance(self.mask, Tensor):
            return attention.by_mask(q, k, v, self.mask, scale=scale)
        return flex.attend(q, k, v, self.mask, scale, self.is_cramped)

    def call(self, layer: nn.Module, *inputs: Any, **how: Any) -> Tensor:
        return compiled_layer(layer, *inputs, **how, tree=self)


def has_flex_attention(opts: Options) -> bool:
    """Flex attention has no backward pass on a CPU."""
    return opts.device.startswith("cuda") and opts.attention != "dense"
