"""The gated delta rule (Gated DeltaNet) over a token tree, in its chunked form.

A recurrence takes no attention mask. Run along a pack, it would carry one row's state into the
next. So the tree is cut into chunks without a branch, and each starts from its parent's state.

    pack  A B C D E      chunk    A   B   C   D   E
    ends  5 4 3 4 5      parent   -   A   B   B   A
                         level    0   1   -   -   -

A chunk changes the state linearly: `keep @ state + add`. All chunks compute those two matrices in
parallel. The states are then carried down the tree with one batched matmul for each level. A chunk
without children is in no level, as nothing reads its final state.

Every gather here has a gather or a small matmul as its backward pass. torch's own is `index_add`,
whose atomic additions are slow on a GPU.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

CHUNK = 64  # tokens

# ----------------------------------------------------------------------------------------- the plan


class ChunkPlan(NamedTuple):
    """Indices for one pack. In each, the index just past the end stands for a row of zeros.

    A *cell* is a place in the grid of levels, counted row by row.
    """

    previous: Tensor  # (tokens,): the token before each one in its own row
    following: Tensor  # (tokens,): the next token in the chunk, or tokens + chunk at its end
    children: Tensor  # (chunks, chunks): whether the second chunk is a child of the first
    tokens: Tensor  # (chunks, CHUNK): the tokens of each chunk
    slots: Tensor  # (tokens,): the inverse of `tokens`
    levels: Tensor  # (levels, width): the chunk in each cell. Its parent is in an earlier level
    cells: Tensor  # (chunks,): the inverse of `levels`
    parent_cells: Tensor  # (chunks,): the cell of each chunk's parent


def cut_into_chunks(ends: np.ndarray, row_ends: Sequence[int]) -> tuple[list[range], list[int]]:
    """The tokens of each chunk, and its parent, which is -1 for a root."""
    branches = np.flatnonzero(np.diff(ends, prepend=-1, append=-1))
    cuts = np.union1d(branches, np.array(row_ends, dtype=np.int64) + 1).tolist()

    chunks: list[range] = []
    parents = []
    chunk_ending_at: dict[int, int] = {}
    for start, stop in itertools.pairwise(cuts):
        ancestors = np.flatnonzero(ends[:start] > start)
        parent = chunk_ending_at[ancestors[-1]] if len(ancestors) else -1
        for first in range(start, stop, CHUNK):
            parents.append(parent)
            parent = len(chunks)
            chunks.append(range(first, min(first + CHUNK, stop)))
        chunk_ending_at[stop - 1] = parent
    return chunks, parents


def assign_levels(parents: list[int], carried: list[int], is_static: bool) -> np.ndarray:
    """(levels, width): the `carried` chunks, each in the first level after its parent's with room.

    The width is the mean over the tree's depths, so that a lopsided tree needs little padding.
    Empty cells hold -1.
    """
    depths = {-1: 0}
    for chunk in carried:
        depths[chunk] = depths[parents[chunk]] + 1
    width = max(1, math.ceil(len(carried) / max(1, *depths.values())))
    if is_static:
        width = max(2, 2 ** math.ceil(math.log2(width)))

    levels: list[list[int]] = [[]]
    level_of = {-1: -1}
    for chunk in carried:
        level = level_of[parents[chunk]] + 1
        while level < len(levels) and len(levels[level]) == width:
            level += 1
        if level == len(levels):
            levels.append([])
        levels[level].append(chunk)
        level_of[chunk] = level

    if is_static:
        levels += [[]] * (-len(levels) % 4)
    return np.array([level + [-1] * (width - len(level)) for level in levels])


def chunk_plan(ends: np.ndarray, row_ends: Sequence[int] = (), length: int = 0) -> ChunkPlan:
    """Build the plan on the host. Decode continues from `row_ends`, so their states are kept too.

    For a CUDA graph the tokens are padded to `length`, and the other sizes are rounded up, so that
    many packs have the same shapes.
    """
    chunks, parents = cut_into_chunks(ends, row_ends)
    carried = set(parents) - {-1}
    carried.update(index for index, chunk in enumerate(chunks) if chunk[-1] in row_ends)
    levels = assign_levels(parents, sorted(carried), is_static=length > 0)

    token_count = max(length, len(ends))
    chunk_count = 8 * math.ceil(len(chunks) / 8) if length else len(chunks)
    previous = np.full(token_count, token_count)
    following = np.full(token_count, token_count + chunk_count)
    children = np.zeros((chunk_count, chunk_count), dtype=bool)
    tokens = np.full((chunk_count, CHUNK), token_count)
    slots = np.full(token_count, tokens.size)
    cells = np.full(chunk_count, levels.size)
    parent_cells = np.full(chunk_count, levels.size)

    cells[levels[levels >= 0]] = np.flatnonzero(levels >= 0)
    for index, (chunk, parent) in enumerate(zip(chunks, parents, strict=True)):
        tokens[index, : len(chunk)] = chunk
        slots[chunk] = index * CHUNK + np.arange(len(chunk))
        previous[chunk[1:]] = chunk[:-1]
        following[chunk] = [*chunk[1:], token_count + index]
        if parent >= 0:
            previous[chunk[0]] = chunks[parent][-1]
            children[parent, index] = True
            parent_cells[index] = cells[parent]
    levels[levels < 0] = chunk_count

    arrays = previous, following, children, tokens, slots, levels, cells, parent_cells
    return ChunkPlan._make(map(torch.tensor, arrays))


# ------------------------------------------------------------------------------------------ gathers


def take(x: Tensor, index: Tensor) -> Tensor:
    """x[index], where the index len(x) gives zeros."""
    padded = F.pad(x, (0, 0) * (x.ndim - 1) + (0, 1))
    return padded.index_select(0, index.flatten())


class Rearrange(torch.autograd.Function):
    """`take` with an index that repeats no row of x, so that its inverse gathers the gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return take(x, index)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (inverse,) = ctx.saved_tensors
        return take(gradients[0], inverse), None, None


class Shift(torch.autograd.Function):
    """Shift (tokens, channels) by one, so each token gets the value of its parent in the tree."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: ChunkPlan) -> Tensor:
        ctx.save_for_backward(plan.following, plan.children, plan.tokens)
        return take(x, plan.previous)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        following, children, tokens = ctx.saved_tensors
        (gradient,) = gradients

        # A chunk's last token comes before the first token of each of its children.
        from_children = children.to(gradient.dtype) @ take(gradient, tokens[:, 0])
        return take(torch.cat([gradient, from_children.to(gradient.dtype)]), following), None


def recent(x: Tensor, count: int, plan: ChunkPlan) -> list[Tensor]:
    """For a causal convolution: x at the last `count` tokens of each path, oldest first."""
    shifted = [x]
    while len(shifted) < count:
        shifted.insert(0, Shift.apply(shifted[0], plan))
    return shifted


# ----------------------------------------------------------------------- from one level to the next
# These are custom ops, so that the compiler does not unroll their loops.


@torch.library.custom_op("vltune::carry", mutates_args=())
def carry(keep: Tensor, add: Tensor, parents: Tensor) -> Tensor:
    """The state after each cell, and a final zero state: (cells + 1, heads, key_dim, value_dim).

    `keep` and `add` have a row for each cell. `parents` holds cell indices, as (levels, width).
    """
    states = F.pad(add, (0, 0) * 3 + (0, 1)).contiguous()
    width = parents.shape[1]
    for state, matrix, parent in zip(states.split(width), keep.split(width), parents, strict=False):
        before = states.index_select(0, parent)
        state.flatten(0, 1).baddbmm_(matrix.flatten(0, 1), before.flatten(0, 1))
    return states


@torch.library.custom_op("vltune::carry_back", mutates_args=())
def carry_back(keep: Tensor, gradients: Tensor, children: Tensor) -> Tensor:
    """The gradient of each cell's state, including what flows back from its descendants.

    `children` is (levels, width, cells): for each cell, which cells start from its state.
    """
    gradients = gradients.clone(memory_format=torch.contiguous_format)
    to_parent = torch.empty_like(gradients)
    levels, width, _ = children.shape
    for level in reversed(range(levels)):
        start, stop = level * width, (level + 1) * width
        gradient = gradients[start:stop]
        if level < levels - 1:
            gradient.flatten(1).addmm_(children[level, :, stop:], to_parent[stop:].flatten(1))
        if level > 0:
            torch.matmul(keep[start:stop].mT, gradient, out=to_parent[start:stop])
    return gradients


carry.register_fake(lambda _keep, add, _parents: add.new_empty(add.shape[0] + 1, *add.shape[1:]))
carry_back.register_fake(lambda _keep, gradients, _children: gradients.new_empty(gradients.shape))


class StartStates(torch.autograd.Function):
    """The state that each chunk starts from, and `carry`'s states, which get no gradient."""

    @staticmethod
    def forward(ctx: Any, keep: Tensor, add: Tensor, plan: ChunkPlan) -> tuple[Tensor, Tensor]:
        parents = F.pad(plan.parent_cells, (0, 1), value=len(add))[plan.levels]
        states = carry(keep, add, parents)
        ctx.save_for_backward(keep, states, parents, plan.parent_cells)
        ctx.mark_non_differentiable(states)
        return states.index_select(0, plan.parent_cells), states

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        keep, states, parents, parent_cells = ctx.saved_tensors
        cells = torch.arange(len(keep), device=keep.device)[:, None]

        # Several chunks may start from one state. A matmul with a 0/1 matrix sums their gradients.
        with torch.autocast(keep.device.type, enabled=False):
            from_chunks = (cells == parent_cells).to(keep.dtype) @ gradients[0].flatten(1)
            children = (cells == parents.flatten()).to(keep.dtype).unflatten(0, parents.shape)
            d_states = carry_back(keep, from_chunks.unflatten(1, states.shape[1:]), children)
            return d_states @ states.index_select(0, parents.flatten()).mT, d_states, None


# ----------------------------------------------------------------------------- the gated delta rule
# A head's state is a matrix from keys to values. Each token decays it, moves `k @ state` towards v
# by the fraction beta, and outputs `q @ state`. q, k and v are (tokens, heads, head_dim), and
# `log_decay` and `beta` are (tokens, heads). The state has the dtype of `log_decay`.


def one_token(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
) -> Tensor:
    """The recurrent form, for one decode token of each row. It updates `state` in place."""
    q, k, values = (x.to(state.dtype)[:, :, None] for x in (q, k, v))  # (rows, heads, 1, head_dim)
    with torch.autocast(state.device.type, enabled=False):
        state *= log_decay.exp()[..., None, None]
        correction = beta[..., None, None] * (values - k @ state)
        state.addcmul_(k.mT, correction)
        return (q @ state)[:, :, 0].to(v.dtype)


class UnitLowerInverse(torch.autograd.Function):
    """The inverse of I + L, where L is the strictly lower triangle of the input.

    Its backward pass is two matmuls, where torch's would be another triangular solve.
    """

    @staticmethod
    def forward(ctx: Any, lower: Tensor) -> Tensor:
        identity = torch.eye(CHUNK, dtype=lower.dtype, device=lower.device).expand_as(lower)
        inverse = torch.linalg.solve_triangular(lower, identity, upper=False, unitriangular=True)
        ctx.save_for_backward(inverse)
        return inverse

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        (inverse,) = ctx.saved_tensors
        with torch.autocast(inverse.device.type, enabled=False):
            return -(inverse.mT @ gradients[0] @ inverse.mT).tril(-1)


def in_chunks(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, plan: ChunkPlan
) -> tuple[Tensor, Tensor]:
    """The chunked form, for a whole tree. Returns the outputs, and the state after each cell."""
    output_dtype, dtype = v.dtype, log_decay.dtype
    key_dim, value_dim = k.shape[-1], v.shape[-1]

    def chunked(x: Tensor) -> Tensor:
        """(chunks, heads, CHUNK, dim). Padding is zeros, which leave the state unchanged."""
        x = Rearrange.apply(x, plan.tokens, plan.slots).unflatten(0, (-1, CHUNK))
        return x.transpose(1, 2).to(dtype, memory_format=torch.contiguous_format)

    with torch.autocast(q.device.type, enabled=False):
        q, k, v = chunked(q), chunked(k), chunked(v)
        log_decay, beta = chunked(torch.stack([log_decay, beta.to(dtype)], -1)).split(1, -1)

        # The cumulative decay since the start of the chunk, and between any two of its tokens.
        log_decayed = log_decay.cumsum(2)
        decayed = log_decayed.exp()
        is_later = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=q.device).triu(1)
        between = (log_decayed - log_decayed.mT).masked_fill(is_later, -math.inf).exp()

        # A token's correction depends on those before it, which makes a triangular system.
        # Its solution is `written - erased @ state`, for the state that the chunk starts from.
        inverse = UnitLowerInverse.apply(beta * (k @ k.mT) * between)
        solved = inverse @ (beta * torch.cat([v, decayed * k], dim=-1))
        written, erased = solved.split([value_dim, key_dim], dim=-1)

        # Each parent chunk's linear map of the state, from which the initial states follow.
        def in_levels(x: Tensor) -> Tensor:
            return Rearrange.apply(x, plan.levels, plan.cells)

        late_keys = k * (log_decayed[:, :, -1:] - log_decayed).exp()
        add, forget = (in_levels(late_keys).mT @ in_levels(solved)).split([value_dim, key_dim], -1)
        identity = torch.eye(key_dim, dtype=dtype, device=q.device)
        keep = in_levels(decayed[:, :, -1:]) * identity - forget
        state, final_states = StartStates.apply(keep, add, plan)

        corrections = written - erased @ state
        outputs = decayed * (q @ state) + (q @ k.mT * between) @ corrections
    outputs = outputs.to(output_dtype).transpose(1, 2).flatten(0, 1)
    return Rearrange.apply(outputs, plan.slots, plan.tokens), final_states


def activation_bytes(k: Tensor, v: Tensor, plan: ChunkPlan) -> int:
    """Estimate the bytes of fp32 activations that `in_chunks` saves for its backward pass."""
    (_, heads, key_dim), value_dim = k.shape, v.shape[-1]
    in_a_chunk = CHUNK * (5 * key_dim + 5 * value_dim + 6 * CHUNK) + key_dim * value_dim
    in_a_cell = CHUNK * (2 * key_dim + value_dim) + key_dim * (key_dim + value_dim)
    return 4 * heads * (len(plan.tokens) * in_a_chunk + plan.levels.numel() * in_a_cell)


def delta_rule(*inputs: Tensor, plan: ChunkPlan, spare_bytes: float) -> Tensor:
    """The outputs of `in_chunks`, checkpointed if its activations would exceed `spare_bytes`."""

    def outputs(*inputs: Any) -> Tensor:
        return in_chunks(*inputs)[0]

    _, k, v, *_ = inputs
    if activation_bytes(k, v, plan) <= spare_bytes:
        return outputs(*inputs, plan)
    return checkpoint(outputs, *inputs, plan, use_reentrant=False, preserve_rng_state=False)
