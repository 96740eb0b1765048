"""Flex attention over a token tree, for compiled layers. attention.py defines the mask."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from vltune.tree.attention import BLOCK
from vltune.tree.compiling import compiled_on_use

compiled_flex = compiled_on_use(flex_attention, dynamic=True)


def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Convert a boolean mask of blocks to flex attention's form: counts and indices per row."""
    order = blocks.int().argsort(dim=-1, descending=True, stable=True)
    return blocks.sum(-1).int(), order.int().contiguous()


def block_mask(starts: Tensor, ends: Tensor) -> BlockMask:
    """The tree's partial and full blocks. All shapes depend only on the number of tokens."""
    first = torch.arange(0, len(ends), BLOCK, device=ends.device)[:, None]  # first query per block
    last = first + BLOCK - 1
    earliest_start, latest_start = starts.view(-1, BLOCK).aminmax(dim=1)
    earliest_end, latest_end = ends.view(-1, BLOCK).aminmax(dim=1)
    needed = (earliest_start <= last) & (first < latest_end)  # (query blocks, key blocks)
    full = (latest_start <= first) & (last < earliest_end)
    partial = needed & ~full

    def sees(_batch: Tensor, _head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (starts[k] <= q) & (q < ends[k])

    # The backward pass iterates over keys, so it needs the transposed lists too.
    lists: list[Any] = []
    for blocks in (partial, full, partial.T, full.T):
        lists += listed(blocks[None, None])
    return BlockMask((len(ends), len(ends)), *lists, BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=sees)  # type: ignore[misc]


def has_little_shared_memory(device: torch.device) -> bool:
    """GeForce, A10, L4 and L40 GPUs have 100 kB of shared memory per block; an A100 has 167 kB."""
    if device.type != "cuda":
        return False
    properties: Any = torch.cuda.get_device_properties(device)
    return properties.shared_memory_per_block_optin < 160_000


def small_tiles(head_bytes: int) -> dict[str, int]:
    """Smaller tiles for GPUs with little shared memory, where Qwen3.5's head_dim would not fit."""
    if head_bytes <= 256:
        return {}
    side = 32 if head_bytes <= 512 else 16
    forward = {f"fwd_BLOCK_{axis}": side for axis in ("M", "N")}
    backward = {f"bwd_BLOCK_{axis}": side for axis in ("M1", "N1", "M2", "N2")}
    return forward | backward | {"fwd_num_stages": 2, "bwd_num_stages": 1}


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, scale: float | None, is_cramped: bool
) -> Tensor:
    # Every pack is padded to whole blocks. With dynamic shapes the compiler cannot know that, and
    # would check the bounds of each load.
    options: Any = {"IS_DIVISIBLE": True}
    if is_cramped:
        options |= small_tiles(q.shape[-1] * q.itemsize)

    q, k, v = (part.transpose(0, 1)[None] for part in (q, k, v))  # (1, heads, tokens, head_dim)
    output: Any = compiled_flex(
        q, k, v, block_mask=mask, scale=scale, enable_gqa=True, kernel_options=options
    )
    return output[0].transpose(0, 1)
