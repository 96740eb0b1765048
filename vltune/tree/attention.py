"""Attention over a token tree: a plain way for any device, and flex attention for the fast path.

Both follow one rule: query q sees key k if starts[k] <= q < ends[k]. Both take q, k and v as
(tokens, heads, size), where k and v may have fewer heads, and skip most pairs that the tree hides.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

BLOCK = 128  # tokens to a side of the squares that flex attention skips or computes whole


def upload(array: Any, device: torch.device | str) -> Tensor:
    """Numbers from the host, without waiting for the device."""
    return torch.as_tensor(array).to(device, non_blocking=True)


def whole_mask(starts: Tensor, ends: Tensor) -> Tensor:
    """(queries, keys): who sees whom."""
    queries = torch.arange(len(ends), device=ends.device)[:, None]
    return (starts <= queries) & (queries < ends)


# ------------------------------------------------------------------------------------ the plain way


class Stretch(NamedTuple):
    """Neighbouring tokens of a pack, which attend in one call."""

    keys: Tensor  # the places of all that any of them sees
    mask: Tensor  # (queries, keys)


def stretches_of(starts: np.ndarray, ends: np.ndarray, size: int, device: str) -> list[Stretch]:
    """A pack cut into even stretches of about `size` queries."""
    stretches = []
    for queries in np.array_split(np.arange(len(ends)), max(1, round(len(ends) / size))):
        first, last = int(queries[0]), int(queries[-1])
        keys = np.flatnonzero((starts <= last) & (first < ends))
        places = torch.arange(first, last + 1, device=device)[:, None]
        mask = (upload(starts[keys], device) <= places) & (places < upload(ends[keys], device))
        stretches.append(Stretch(upload(keys, device), mask))
    return stretches


def by_mask(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **how: Any) -> Tensor:
    if q.device.type == "cpu" and q.itemsize < 4:  # its kernel is twice as fast in fp32
        with torch.autocast("cpu", enabled=False):
            return by_mask(q.float(), k.float(), v.float(), mask, **how).to(q.dtype)

    group = q.shape[1] // k.shape[1]
    q, k, v = (part.transpose(0, 1)[None] for part in (q, k, v))  # (1, heads, tokens, size)
    if group > 1 and q.device.type == "cpu":
        how["enable_gqa"] = True
    elif group > 1:  # a GPU's fast kernel for masks needs as many key heads as query heads
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    return F.scaled_dot_product_attention(q, k, v, mask, **how)[0].transpose(0, 1)


def by_stretches(q: Tensor, k: Tensor, v: Tensor, stretches: list[Stretch], **how: Any) -> Tensor:
    parts = q.split([len(stretch.mask) for stretch in stretches])
    outputs = []
    for own, (keys, mask) in zip(parts, stretches, strict=True):
        outputs.append(by_mask(own, k.index_select(0, keys), v.index_select(0, keys), mask, **how))
    return torch.cat(outputs)


# ------------------------------------------------------------------------------------- the fast way

flex = torch.compile(flex_attention, dynamic=True)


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


def small_tiles(head_bytes: int) -> Any:
    """Kernel options for such cards. torch's own tiles do not fit heads as wide as Qwen3.5's."""
    if head_bytes <= 256:
        return None
    side = 32 if head_bytes <= 512 else 16
    forward = {f"fwd_BLOCK_{axis}": side for axis in ("M", "N")}
    backward = {f"bwd_BLOCK_{axis}": side for axis in ("M1", "N1", "M2", "N2")}
    return forward | backward | {"fwd_num_stages": 2, "bwd_num_stages": 1}


def by_blocks(
    q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, scale: float | None, is_cramped: bool
) -> Tensor:
    tiles = small_tiles(q.shape[-1] * q.itemsize) if is_cramped else None
    q, k, v = (part.transpose(0, 1)[None] for part in (q, k, v))  # (1, heads, tokens, size)
    output: Any = flex(q, k, v, block_mask=mask, scale=scale, enable_gqa=True, kernel_options=tiles)
    return output[0].transpose(0, 1)
