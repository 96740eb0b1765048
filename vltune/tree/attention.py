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
    """The dense boolean attention mask, (queries, keys)."""
    queries = torch.arange(len(ends), device=ends.device)[:, None]
    return (starts <= queries) & (queries < ends)


# ------------------------------------------------------------------------------------- chunked SDPA


class QueryChunk(NamedTuple):
    """Consecutive queries of a pack, which are computed in one attention call."""

    keys: Tensor  # the indices of the keys that any of these queries attends to
    mask: Tensor  # (queries, keys)


def query_chunks(starts: np.ndarray, ends: np.ndarray, size: int, device: str) -> list[QueryChunk]:
    """Split a pack into equal chunks of about `size` queries."""
    chunks = []
    for queries in np.array_split(np.arange(len(ends)), max(1, round(len(ends) / size))):
        first, last = int(queries[0]), int(queries[-1])
        keys = np.flatnonzero((starts <= last) & (first < ends))
        indices = torch.arange(first, last + 1, device=device)[:, None]
        mask = (upload(starts[keys], device) <= indices) & (indices < upload(ends[keys], device))
        chunks.append(QueryChunk(upload(keys, device), mask))
    return chunks


def by_mask(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **how: Any) -> Tensor:
    if q.device.type == "cpu" and q.itemsize < 4:  # the CPU kernel is twice as fast in fp32
        with torch.autocast("cpu", enabled=False):
            return by_mask(q.float(), k.float(), v.float(), mask, **how).to(q.dtype)

    group = q.shape[1] // k.shape[1]
    q, k, v = (part.transpose(0, 1)[None] for part in (q, k, v))  # (1, heads, tokens, head_dim)
    if group > 1 and q.device.type == "cpu":
        how["enable_gqa"] = True
    elif group > 1:  # the fused GPU kernel that takes a mask does not support GQA
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    return F.scaled_dot_product_attention(q, k, v, mask, **how)[0].transpose(0, 1)


def chunked_sdpa(q: Tensor, k: Tensor, v: Tensor, chunks: list[QueryChunk], **how: Any) -> Tensor:
    parts = q.split([len(chunk.mask) for chunk in chunks])
    outputs = []
    for part, (keys, mask) in zip(parts, chunks, strict=True):
        outputs.append(by_mask(part, k.index_select(0, keys), v.index_select(0, keys), mask, **how))
    return torch.cat(outputs)


# ----------------------------------------------------------------------------------- bf16 on a CPU
# In bf16 on a CPU, torch's SDPA kernel runs at a third of the speed of plain matmuls, or less.


def for_products(chunk: QueryChunk) -> QueryChunk:
    """Make the mask additive, and pad the keys, as oneDNN builds a kernel for each new shape."""
    padding = 0, -len(chunk.keys) % 16
    return QueryChunk(F.pad(chunk.keys, padding), torch.where(F.pad(chunk.mask, padding), 0, -inf))


class Products(torch.autograd.Function):
    """Attention as matmuls on (kv_heads, tokens, ..., head_dim). The large scores are in fp32."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, chunks: list[QueryChunk], scale: float
    ) -> Tensor:
        ctx.chunks, ctx.scale = chunks, scale
        queries = q.float().split([len(chunk.mask) for chunk in chunks], dim=1)
        scaled_keys = k.float() * scale

        outputs, all_weights = [], []
        for chunk_q, (keys, mask) in zip(queries, chunks, strict=True):
            scores = chunk_q.flatten(1, 2) @ scaled_keys.index_select(1, keys).mT
            scores.unflatten(1, chunk_q.shape[1:3]).add_(mask[:, None])
            weights = scores.softmax(-1).to(v.dtype)  # (kv_heads, queries x group, keys)
            outputs.append(weights @ v.index_select(1, keys))
            if any(ctx.needs_input_grad):
                all_weights.append(weights)
        ctx.save_for_backward(q, k, v, *all_weights)
        return torch.cat(outputs, dim=1).view_as(q)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, *all_weights = ctx.saved_tensors
        sizes = [weights.shape[1] for weights in all_weights]
        queries, d_outs = (x.flatten(1, 2).split(sizes, dim=1) for x in (q, gradients[0]))

        dq, dk, dv = [], torch.zeros_like(k.float()), torch.zeros_like(v.float())
        for chunk_q, d_out, weights, (keys, _) in zip(
            queries, d_outs, all_weights, ctx.chunks, strict=True
        ):
            d_out = d_out.contiguous()
            d_weights = d_out @ v.index_select(1, keys).mT
            d_scores = torch._softmax_backward_data(d_weights, weights, -1, weights.dtype)
            dq.append(d_scores @ k.index_select(1, keys))
            dk.index_add_(1, keys, (d_scores.mT @ chunk_q).float())
            dv.index_add_(1, keys, (weights.mT @ d_out).float())
        return torch.cat(dq, dim=1).mul_(ctx.scale).view_as(q), dk * ctx.scale, dv, None, None


def by_products(
    q: Tensor, k: Tensor, v: Tensor, chunks: list[QueryChunk], scale: float | None
) -> Tensor:
    parts = q.unflatten(1, (k.shape[1], -1)), k, v
    heads_first = [part.transpose(0, 1).contiguous() for part in parts]
    with torch.autocast("cpu", enabled=False):
        output = Products.apply(*heads_first, chunks, scale or q.shape[-1] ** -0.5)
    return output.transpose(0, 1).reshape(q.shape)
