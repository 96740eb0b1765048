"""Eager attention over a token tree, on any device. flex.py has the compiled form.

Query q attends to key k if starts[k] <= q < ends[k]. q, k and v are (tokens, heads, head_dim),
where k and v may have fewer heads. Most of the pairs that the tree masks are skipped.
"""

from math import inf
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vltune.transfers import upload

BLOCK = 128  # tokens in a block of flex attention, and in a page of the KV cache


def whole_mask(starts: Tensor, ends: Tensor) -> Tensor:
    """(queries, keys): who sees whom."""
    queries = torch.arange(len(ends), device=ends.device)[:, None]
    return (starts <= queries) & (queries < ends)


# ------------------------------------------------------------------------------------ the plain way


class QueryChunk(NamedTuple):
    """Neighbouring tokens of a pack, which attend in one call."""

    keys: Tensor  # the places of all that any of them sees
    mask: Tensor  # (queries, keys)


def query_chunks(starts: np.ndarray, ends: np.ndarray, size: int, device: str) -> list[QueryChunk]:
    """A pack cut into even chunks of about `size` queries."""
    chunks = []
    for queries in np.array_split(np.arange(len(ends)), max(1, round(len(ends) / size))):
        first, last = int(queries[0]), int(queries[-1])
        keys = np.flatnonzero((starts <= last) & (first < ends))
        places = torch.arange(first, last + 1, device=device)[:, None]
        mask = (upload(starts[keys], device) <= places) & (places < upload(ends[keys], device))
        chunks.append(QueryChunk(upload(keys, device), mask))
    return chunks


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


def chunked_sdpa(q: Tensor, k: Tensor, v: Tensor, chunks: list[QueryChunk], **how: Any) -> Tensor:
    parts = q.split([len(chunk.mask) for chunk in chunks])
    outputs = []
    for own, (keys, mask) in zip(parts, chunks, strict=True):
        outputs.append(by_mask(own, k.index_select(0, keys), v.index_select(0, keys), mask, **how))
    return torch.cat(outputs)


# ----------------------------------------------------------------------------------- bf16 on a CPU
# There torch's kernel multiplies at a third of the speed of plain products, or less.


def for_products(chunk: QueryChunk) -> QueryChunk:
    """With a mask to add. Its keys are padded, as oneDNN builds a kernel for each new shape."""
    padding = 0, -len(chunk.keys) % 16
    return QueryChunk(F.pad(chunk.keys, padding), torch.where(F.pad(chunk.mask, padding), 0, -inf))


class Products(torch.autograd.Function):
    """All are (key heads, tokens, ..., size). The scores alone are in fp32, as they can be huge."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, chunks: list[QueryChunk], scale: float
    ) -> Tensor:
        ctx.chunks, ctx.scale = chunks, scale
        queries = q.float().split([len(chunk.mask) for chunk in chunks], dim=1)
        scaled_keys = k.float() * scale

        outputs, all_weights = [], []
        for own, (keys, mask) in zip(queries, chunks, strict=True):
            scores = own.flatten(1, 2) @ scaled_keys.index_select(1, keys).mT
            scores.unflatten(1, own.shape[1:3]).add_(mask[:, None])
            weights = scores.softmax(-1).to(v.dtype)  # (key heads, queries x group, keys)
            outputs.append(weights @ v.index_select(1, keys))
            if any(ctx.needs_input_grad):
                all_weights.append(weights)
        ctx.save_for_backward(q, k, v, *all_weights)
        return torch.cat(outputs, dim=1).view_as(q)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, *all_weights = ctx.saved_tensors
        sizes = [weights.shape[1] for weights in all_weights]
        queries, slopes = (own.flatten(1, 2).split(sizes, dim=1) for own in (q, gradients[0]))

        of_q, of_k, of_v = [], torch.zeros_like(k.float()), torch.zeros_like(v.float())
        for own, slope, weights, (keys, _) in zip(
            queries, slopes, all_weights, ctx.chunks, strict=True
        ):
            slope = slope.contiguous()
            of_weights = slope @ v.index_select(1, keys).mT
            of_scores = torch._softmax_backward_data(of_weights, weights, -1, weights.dtype)
            of_q.append(of_scores @ k.index_select(1, keys))
            of_k.index_add_(1, keys, (of_scores.mT @ own).float())
            of_v.index_add_(1, keys, (weights.mT @ slope).float())
        return torch.cat(of_q, dim=1).mul_(ctx.scale).view_as(q), of_k * ctx.scale, of_v, None, None


def by_products(
    q: Tensor, k: Tensor, v: Tensor, chunks: list[QueryChunk], scale: float | None
) -> Tensor:
    parts = q.unflatten(1, (k.shape[1], -1)), k, v
    heads_first = [part.transpose(0, 1).contiguous() for part in parts]
    with torch.autocast("cpu", enabled=False):
        output = Products.apply(*heads_first, chunks, scale or q.shape[-1] ** -0.5)
    return output.transpose(0, 1).reshape(q.shape)
