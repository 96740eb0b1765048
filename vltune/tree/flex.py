"""Flex attention over a token tree, for compiled layers. attention.py states the rule."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from vltune.tree.attention import BLOCK
from vltune.tree.compiling import compiled_on_use

compiled_flex = compiled_on_use(flex_attention, dynamic=True)


def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """From a mask of blocks to flex attention's form: how many each row has, and which."""
    order = blocks.int().argsort(dim=-1, descending=True, stable=True)
    return blocks.sum(-1).int(), order.int().contiguous()


def block_mask(starts: Tensor, ends: Tensor) -> BlockMask:
    """The blocks that the tree allows in part, and whole. All shapes depend on the length alone."""
    first = torch.arange(0, len(ends), BLOCK, device=ends.device)[:, None]  # query of each block
    last = first + BLOCK - 1
    earliest_start, latest_start = starts.view(-1, BLOCK).aminmax(dim=1)
    earliest_end, latest_end = ends.view(-1, BLOCK).aminmax(dim=1)
    needed = (earliest_start <= last) & (first < latest_end)  # (query blocks, key blocks)
    whole = (latest_start <= first) & (last < earliest_end)
    partly = needed & ~whole

    def sees(_batch: Tensor, _head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (starts[k] <= q) & (q < ends[k])

    # The backward pass goes by keys, and so wants the same lists the other way round.
    lists: list[Any] = []
    for blocks in (partly, whole, partly.T, whole.T):
        lists += listed(blocks[None, None])
    return BlockMask((len(ends), len(ends)), *lists, BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=sees)  # type: ignore[misc]


def has_little_shared_memory(device: torch.device) -> bool:
    """GeForce, A10, L4 and L40 cards have 100 kB for a kernel, and an A100 has 167."""
    if device.type != "cuda":
        return False
    card: Any = torch.cuda.get_device_properties(device)
    return card.shared_memory_per_block_optin < 160_000


def small_tiles(head_bytes: int) -> dict[str, int]:
    """Kernel options for such cards. torch's own tiles do not fit heads as wide as Qwen3.5's."""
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

    q, k, v = (part.transpose(0, 1)[None] for part in (q, k, v))  # (1, heads, tokens, size)
    output: Any = compiled_flex(
        q, k, v, block_mask=mask, scale=scale, enable_gqa=True, kernel_options=options
    )
    return output[0].transpose(0, 1)
