"""A decoding step with compiled layers, as one CUDA graph."""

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
    """Attention over several sets of (k, v, mask), each weighed by its part of the softmax."""
    outputs, log_sums = [], []
    for k, v, mask in parts:
        how: Any = {"scale": scale, "enable_gqa": True, "return_aux": AuxRequest(lse=True)}
        output, extra = flex_attention(q, k, v, block_mask=mask, **how)
        outputs.append(output)
        log_sums.append(extra.lse)
    weighting = torch.stack(log_sums).softmax(0)[..., None]
    return (weighting * torch.stack(outputs)).sum(0).to(q.dtype)


class StaticKVCache(Tree):
    """The same buffers for compiled layers in a CUDA graph. All slots compute, in use or not.

    Looking up a layer's buffers is kept from the compiler, or it would compile each layer anew.
    """

    # With fixed shapes, flex attention takes its kernel for decoding.
    in_two = staticmethod(compiling.compiled_on_use(attend_in_two, dynamic=False))

    def __init__(self, cache: KVCache) -> None:
        self.cache = cache
        self.notes = {}
        self.sees = cache.lengths.new_zeros(cache.slots, cache.pages * BLOCK, dtype=torch.bool)
        self.paths: list[Any] = [None] * cache.slots  # those that `sees` shows

    def follow_the_rows(self) -> None:
        for slot, path in enumerate(self.cache.paths):
            if self.paths[slot] is not path:
                self.sees[slot].zero_().index_fill_(0, upload(path, self.sees.device), True)
                self.paths[slot] = path

    def list_blocks(self) -> None:
        """The first thing in each step: which blocks of the two buffers each slot reads."""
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
        parts = [(*own, mask) for own, mask in zip(buffers, self.masks, strict=True)]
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


# The compiler remembers by function where it had to break off, and training must not break off.
compiled_step = compiling.compiled_on_use(call_for_a_step, dynamic=True)


class CapturedStep:
    """A step of the decoder as one CUDA graph. It is of no use once the cache is enlarged."""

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
    """A step may be repeated: it writes the same keys again. But a recurrent state moves on."""
    before = {key: state.clone() for key, state in cache.states.items()}
    try:
        yield
    finally:
        for key, state in before.items():
            cache.states[key].copy_(state)


def capture(
    decoder: Callable[..., Tensor], cache: KVCache, inputs: Sequence[Tensor], opts: Options
) -> CapturedStep | None:
    """The step for this cache as a graph, if that gives the eager step's result."""
    if not GraphPool.works_on(opts.device):
        return None
    x, *others = inputs
    try:
        captured = CapturedStep(decoder, cache, inputs)
        with unchanged_states(cache):
            if_perturbed = decoder(cache, numerics.perturbed(x, opts), *others)
        with unchanged_states(cache):
            wanted = decoder(cache, *inputs)
        with unchanged_states(cache):
            numerics.require_close("outputs", captured(*inputs), wanted, opts, if_perturbed)
    except Exception as error:  # the compiler and the GPU have errors of many kinds
        warn_once(f"generation runs eagerly, as its CUDA graph failed ({in_brief(error)})")
        return None
    return captured
