"""A decode step with compiled layers, captured as one CUDA graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from vltune.errors import in_brief
from vltune.options import Options
from vltune.ranks import warn_once
from vltune.transfers import upload
from vltune.tree import compiling, flex, numerics
from vltune.tree.attention import BLOCK
from vltune.tree.graphs import GraphPool
from vltune.tree.kv_cache import KVCache
from vltune.tree.trees import Tree


def attend_in_two(q: Tensor, parts: list[tuple[Any, ...]], scale: float | None) -> Tensor:
    """Attention over several (k, v, mask) segments, merged by their log-sum-exp."""
    outputs, lses = [], []
    for k, v, mask in parts:
        kwargs: Any = {"scale": scale, "enable_gqa": True, "return_aux": AuxRequest(lse=True)}
        output, aux = flex_attention(q, k, v, block_mask=mask, **kwargs)
        outputs.append(output)
        lses.append(aux.lse)
    weighting = torch.stack(lses).softmax(0)[..., None]
    return (weighting * torch.stack(outputs)).sum(0).to(q.dtype)


class StaticKVCache(Tree):
    """The KV cache with static shapes, for a CUDA graph. Every slot is computed, even if unused.

    The methods that look up a layer's buffers are not compiled, or each layer would recompile.
    """

    # With static shapes, flex attention selects its decoding kernel.
    in_two = staticmethod(compiling.compiled_on_use(attend_in_two, dynamic=False))

    def __init__(self, cache: KVCache) -> None:
        self.cache = cache
        self.notes = {}
        self.sees = cache.lengths.new_zeros(cache.slots, cache.pages * BLOCK, dtype=torch.bool)
        self.paths: list[Any] = [None] * cache.slots  # the paths that the mask `sees` is built from

    def follow_the_rows(self) -> None:
        for slot, path in enumerate(self.cache.paths):
            if self.paths[slot] is not path:
                self.sees[slot].zero_().index_fill_(0, upload(path, self.sees.device), True)
                self.paths[slot] = path

    def list_blocks(self) -> None:
        """Build the block masks for the prompt and answer buffers. Each step starts with this."""
        sees, lengths = self.sees, self.cache.lengths
        pages = sees.unflatten(1, (-1, BLOCK)).any(2)
        written = torch.arange(0, self.cache.room, BLOCK, device=sees.device) <= lengths[:, None]
        self.masks = [
            self.mask(pages, lambda slot, _head, _q, k: sees[slot, k]),
            self.mask(written, lambda slot, _head, _q, k: k <= lengths[slot]),
        ]

    def mask(self, blocks: Tensor, rule: Callable[..., Tensor]) -> BlockMask:
        lists: list[Any] = [*flex.listed(blocks[:, None, None]), *[None] * 6]
        sizes = 1, blocks.shape[1] * BLOCK
        return BlockMask(sizes, *lists, BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=rule)  # type: ignore[misc]

    @torch.compiler.disable
    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None
    ) -> Tensor:
        self.cache.write(layer, k, v)
        buffers = self.cache.prompts[layer], self.cache.answers[layer]
        parts = [(*kv, mask) for kv, mask in zip(buffers, self.masks, strict=True)]
        return self.in_two(q.to(v.dtype)[:, :, None].contiguous(), parts, scale)[:, :, 0]

    @torch.compiler.disable
    def recent(self, layer: nn.Module, x: Tensor, count: int) -> Sequence[Tensor]:
        return self.cache.recent(layer, x, count)

    @torch.compiler.disable
    def delta_rule(self, layer: nn.Module, *inputs: Tensor) -> Tensor:
        return self.cache.delta_rule(layer, *inputs)

    def call(self, layer: nn.Module, *inputs: Any, **how: Any) -> Tensor:
        return compiled_step(layer, *inputs, **how, tree=self)


def call_for_a_step(layer: nn.Module, *inputs: Any, **how: Any) -> Tensor:
    return layer(*inputs, **how)


# Dynamo records graph breaks per function, and training must have none, so this one is separate.
compiled_step = compiling.compiled_on_use(call_for_a_step, dynamic=True)


class CapturedStep:
    """One decode step as a CUDA graph. Enlarging the KV cache invalidates it."""

    def __init__(
        self, decoder: Callable[..., Tensor], cache: KVCache, inputs: Sequence[Tensor]
    ) -> None:
        self.tree = tree = StaticKVCache(cache)
        self.inputs = buffers = [part.new_zeros(cache.slots, *part.shape[1:]) for part in inputs]
        self.outputs: list[Tensor] = []
        outputs = self.outputs

        def one_step() -> None:
            tree.list_blocks()
            outputs[:] = [decoder(tree, *buffers)]

        pool = GraphPool(str(cache.device), "generation")
        self.fill(inputs)
        with compiling.settings():
            with unchanged_states(cache):
                pool.warm_up(one_step)
            self.replay = pool.capture(one_step)

    def fill(self, inputs: Sequence[Tensor]) -> None:
        self.tree.follow_the_rows()
        for buffer, part in zip(self.inputs, inputs, strict=True):
            buffer[: len(part)] = part

    def __call__(self, *inputs: Tensor) -> Tensor:
        self.fill(inputs)
        self.replay()
        return self.outputs[0][: len(inputs[0])].clone()


@contextmanager
def unchanged_states(cache: KVCache) -> Iterator[None]:
    """Restore the recurrent states after a trial step. Rewriting the same keys is harmless."""
    before = {key: state.clone() for key, state in cache.states.items()}
    try:
        yield
    finally:
        for key, state in before.items():
            cache.states[key].copy_(state)


def capture(
    decoder: Callable[..., Tensor], cache: KVCache, inputs: Sequence[Tensor], opts: Options
) -> CapturedStep | None:
    """Capture the decode step. Returns None if that fails or disagrees with the eager step."""
    if not GraphPool.works_on(opts.device):
        return None
    x, *others = inputs
    try:
        captured = CapturedStep(decoder, cache, inputs)
        with unchanged_states(cache):
            if_perturbed = decoder(cache, numerics.perturbed(x, opts), *others)
        with unchanged_states(cache):
            expected = decoder(cache, *inputs)
        with unchanged_states(cache):
            numerics.require_close("outputs", captured(*inputs), expected, opts, if_perturbed)
    except Exception as error:  # the compiler and CUDA raise many exception types
        warn_once(f"generation runs eagerly, as its CUDA graph failed ({in_brief(error)})")
        return None
    return captured
