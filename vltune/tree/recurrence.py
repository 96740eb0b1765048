"""The gated delta rule over a token tree, in shapes that depend only on its number of chunks.

A recurrence takes no mask. Run along a pack, it would carry one row's state into the next. So the
tree is cut into chunks without a branch, and each chunk starts from the state of its parent.

    pack  A B C D E      chunk    A   B   C   D   E
    ends  5 4 3 4 5      parent   -   A   B   B   A

What a chunk does to a state is linear: `keep @ state + add`. All chunks work out those two matrices
side by side, and only one small product for each has to wait for its parent.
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

CHUNK = 64


class ChunkPlan(NamedTuple):
    """The way through a pack. The place just after its last token stands for padding."""

    previous: Tensor  # (tokens + 1,): the token before each one in its own row
    places: Tensor  # (chunks, CHUNK): the tokens of each chunk
    parents: Tensor  # (chunks,): the chunk that each grows from, counted from 1; 0 for none
    order: Tensor  # (tokens,): where each token stands among the chunks' places


def chunk_plan(
    ends: np.ndarray, row_ends: Sequence[int] = (), length: int = 0, grain: int = 1
) -> ChunkPlan:
    """The plan, on the host. Generation goes on from the `row_ends`, so chunks end there too.

    For fixed shapes, the tokens are padded to a `length` and the chunks to a multiple of `grain`.
    """
    padding = max(length, len(ends))
    branches = np.flatnonzero(np.diff(ends, prepend=-1, append=-1))
    cuts = np.union1d(branches, np.array(row_ends, dtype=np.int64) + 1)

    previous = np.full(padding + 1, padding)
    order = np.zeros(padding, dtype=np.int64)
    chunks: list[np.ndarray] = []
    parents = []
    for start, stop in itertools.pairwise(cuts):
        ancestors = np.flatnonzero(ends[:start] > start)
        previous[start] = ancestors[-1] if len(ancestors) else padding
        previous[start + 1 : stop] = np.arange(start, stop - 1)

        for first in range(start, stop, CHUNK):
            tokens = np.arange(first, min(first + CHUNK, stop))
            before = previous[first]
            parents.append(0 if before == padding else 1 + order[before] // CHUNK)
            order[tokens] = len(chunks) * CHUNK + np.arange(len(tokens))
            chunks.append(np.pad(tokens, (0, CHUNK - len(tokens)), constant_values=padding))

    spare = (0, -len(chunks) % grain)
    places = np.pad(chunks, (spare, (0, 0)), constant_values=padding)
    return ChunkPlan._make(map(torch.tensor, (previous, places, np.pad(parents, spare), order)))


def padded(x: Tensor) -> Tensor:
    """(tokens, ...) with one more token, of zeros."""
    return F.pad(x, (0, 0) * (x.ndim - 1) + (0, 1))


def recent(x: Tensor, count: int, plan: ChunkPlan) -> list[Tensor]:
    """`count` tensors like x: for each token, what came before it in its row, and last itself."""
    source = padded(x)
    places = plan.previous[:-1]
    found = [x]
    while len(found) < count:
        found.insert(0, source.index_select(0, places))
        places = plan.previous.index_select(0, places)
    return found


# ----------------------------------------------------------------------- from one chunk to the next
# These are operators of their own, so that the compiler does not unroll their loops.


@torch.library.custom_op("vltune::carry", mutates_args=())
def carry(keep: Tensor, add: Tensor, parents: Tensor) -> Tensor:
    """An empty state, and then the state after each chunk: (1 + chunks, heads, keys, values)."""
    states = torch.cat([torch.zeros_like(add[:1]), add])
    for state, own, parent in zip(states[1:], keep, parents[:, None], strict=True):
        state.baddbmm_(own, states.index_select(0, parent)[0])
    return states


@torch.library.custom_op("vltune::carry_back", mutates_args=())
def carry_back(keep: Tensor, gradients: Tensor, parents: Tensor) -> Tensor:
    """Each state's gradient, with all that its descendants hand back to it."""
    gradients = gradients.clone(memory_format=torch.contiguous_format)
    for chunk in reversed(range(len(keep))):
        handed = keep[chunk].mT @ gradients[1 + chunk]
        gradients.index_add_(0, parents[chunk, None], handed[None])
    return gradients


def save_for_backward(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    keep, _, parents = inputs
    ctx.save_for_backward(keep, parents, output)


def carry_gradients(ctx: Any, gradients: Tensor) -> tuple[Tensor, Tensor, None]:
    keep, parents, states = ctx.saved_tensors
    with torch.autocast(keep.device.type, enabled=False):
        gradients = carry_back(keep, gradients, parents)[1:]
        return gradients @ states.index_select(0, parents).mT, gradients, None


carry.register_fake(lambda _keep, add, _parents: add.new_empty(1 + add.shape[0], *add.shape[1:]))
carry_back.register_fake(lambda _keep, gradients, _parents: gradients.new_empty(gradients.shape))
carry.register_autograd(carry_gradients, setup_context=save_for_backward)

# ----------------------------------------------------------------------------------------- the rule
# A head's state is a matrix from keys to values. Each token decays it, moves what it gives for the
# token's key towards the token's value, and reads it with its query. q, k and v are (tokens, heads,
# size), and `log_decay` and `beta` are (tokens, heads). The state has the type of `log_decay`.


def one_token(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
) -> Tensor:
    """The rule as it is defined, for one token of each row. It changes `state` in place."""
    q, k, values = (x.to(state.dtype)[:, :, None] for x in (q, k, v))  # (rows, heads, 1, size)
    with torch.autocast(state.device.type, enabled=False):
        state *= log_decay.exp()[..., None, None]
        correction = beta[..., None, None] * (values - k @ state)
        state.addcmul_(k.mT, correction)
        return (q @ state)[:, :, 0].to(v.dtype)


def in_chunks(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, plan: ChunkPlan
) -> tuple[Tensor, Tensor]:
    """The same for a whole tree. Returns the outputs, and the states of `carry`."""
    output_type = v.dtype

    def chunked(x: Tensor) -> Tensor:
        """(chunks, heads, CHUNK, size). Padding is all zeros, which leave a state as it is."""
        x = padded(x).index_select(0, plan.places.flatten()).to(log_decay.dtype)
        return x.unflatten(0, (-1, CHUNK)).transpose(1, 2)

    with torch.autocast(q.device.type, enabled=False):
        q, k, v = chunked(q), chunked(k), chunked(v)
        beta = chunked(beta[..., None])

        # How much has decayed since the chunk began, and between any two of its tokens.
        log_decayed = chunked(log_decay[..., None]).cumsum(2)
        decayed = log_decayed.exp()
        identity = torch.eye(CHUNK, dtype=q.dtype, device=q.device)
        is_later = torch.ones_like(identity, dtype=torch.bool).triu(1)
        between = (log_decayed - log_decayed.mT).masked_fill(is_later, -math.inf).exp()

        # A token's correction depends on those before it, which makes a triangular system.
        # Its solution is `written - erased @ state`, for the state that the chunk starts from.
        overlap = ((beta * k) @ k.mT * between).tril(-1)
        inverse = torch.linalg.solve_triangular(
            overlap, identity.expand_as(overlap), upper=False, unitriangular=True
        )
        written = inverse @ (beta * v)
        erased = inverse @ (beta * decayed * k)

        # What each chunk does to a state, and from that the state which each starts from.
        late_keys = (k * (log_decayed[:, :, -1:] - log_decayed).exp()).mT
        unchanged = torch.eye(k.shape[-1], dtype=q.dtype, device=q.device)
        keep = decayed[:, :, -1:] * unchanged - late_keys @ erased
        states = carry(keep, late_keys @ written, plan.parents)
        state = states.index_select(0, plan.parents)

        corrections = written - erased @ state
        outputs = (decayed * q) @ state + (q @ k.mT * between) @ corrections
    outputs = outputs.to(output_type).transpose(1, 2).flatten(0, 1)
    return outputs.index_select(0, plan.order), states


def delta_rule(*inputs: Tensor, plan: ChunkPlan) -> Tensor:
    """The outputs of `in_chunks`. What that keeps for a backward pass is too large to hold."""

    def outputs(*inputs: Any) -> Tensor:
        return in_chunks(*inputs)[0]

    return checkpoint(outputs, *inputs, plan, use_reentrant=False, preserve_rng_state=False)
