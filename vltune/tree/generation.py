"""The scheduler for generation with continuous batching.

Each decode step adds a token to every row that has a slot in the KV cache. A finished row frees its
slot for the next waiting row, so a long answer does not hold up the others.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vltune import progress
from vltune.data.samples import Sample
from vltune.options import Options
from vltune.transfers import upload
from vltune.tree import answers, compiling
from vltune.tree.answers import Generation
from vltune.tree.attention import BLOCK
from vltune.tree.decoder_runner import DecoderRunner
from vltune.tree.kv_cache import KVCache, Prefill
from vltune.tree.packing import Pack

MOST_SLOTS = 256  # beyond this, reading the KV cache costs more than reading the weights
MEMORY_FRACTION = 0.5  # the KV cache's share of the free GPU memory
PATIENCE = 400  # eager decode steps before compiling; they cost about as much as compiling does


@dataclass
class Request:
    """A row whose answer is being generated."""

    sample: Sample
    answer: Generation
    path: np.ndarray  # the indices of its prompt's tokens in the KV cache
    pages: set[int]  # the KV cache pages that hold those tokens
    position: np.ndarray  # (axes,), of the prompt's last token
    stride: np.ndarray  # (axes,), the position's step per token, which is 0 on some models' axes
    past: Any = None  # for a model that keeps a separate KV cache


def power_of_two(number: float) -> int:
    """Round up to a power of two, because each new size of the KV cache forces a recompile."""
    return 2 ** math.ceil(math.log2(max(number, 1)))


class Scheduler:
    """Schedules prefill and decode for a stream of packs, which hold about `rows` rows in all."""

    def __init__(
        self,
        runner: DecoderRunner,
        packs: Iterable[Pack],
        rows: int,
        opts: Options,
        stops: Collection[int],
        longest: float = math.inf,
    ) -> None:
        self.runner = runner
        self.packs = iter(packs)
        self.rows = rows
        self.opts = opts
        self.stops = stops
        self.longest = longest  # the model's context length, which no row may exceed
        self.on_gpu = opts.device.startswith("cuda")

        self.next_pack: Pack | None = None
        self.waiting: list[Request] = []  # prefilled, but without a slot yet
        self.running: list[Request] = []
        self.cache: Any = None
        self.captured: Any = None  # the decode step as a CUDA graph
        self.kind: object = None
        self.hidden = torch.empty(0)  # (running, width): what predicts each row's next token

    @property
    def answers(self) -> list[Generation]:
        return [request.answer for request in self.running]

    @property
    def ids(self) -> Tensor:
        """(running,): each row's last token."""
        return upload([request.answer[-1] for request in self.running], self.opts.device)

    @property
    def positions(self) -> Tensor:
        """(running, axes): the position ids of each row's last token."""
        positions = [
            request.position + request.stride * len(request.answer) for request in self.running
        ]
        return upload(np.stack(positions), self.opts.device)

    # -------------------------------------------------------------------------------------- prefill

    def unfinished(self) -> bool:
        return bool(self.running or self.waiting or self.peek())

    def peek(self) -> Pack | None:
        if self.next_pack is None:
            self.next_pack = next(self.packs, None)
        return self.next_pack

    def prefills(self) -> Iterator[tuple[Pack, Prefill]]:
        """While there is room, yield the next pack and its tree. Call `add_prefill` on each."""
        self.admit_waiting()
        while not (self.running and len(self.running) == self.cache.slots) and (
            pack := self.peek()
        ):
            if self.running and (pack.kind != self.kind or not self.has_room_for(pack)):
                return
            self.next_pack = None
            progress.heartbeat()
            yield pack.to(self.opts.device), Prefill(pack, self.opts)

    def add_prefill(self, prompts: Prefill, hidden: Tensor) -> None:
        """Store a prefilled pack in the KV cache and queue its rows, given its hidden states."""
        pack = prompts.pack
        if self.cache is None or pack.kind != self.kind:
            self.open_cache(prompts)
        indices = self.places_for(pack)
        self.cache.store(prompts, indices)

        positions = pack.positions.numpy().T
        for sample, last in zip(pack.samples, pack.last, strict=True):
            path = pack.path(last)
            limit = min(self.opts.max_new_tokens, self.longest - len(path))
            answer = Generation(sample, self.stops, limit, self.opts.seed)
            pages = set(np.unique(indices[path] // BLOCK).tolist())
            stride = positions[last] - positions[path[-2]]
            self.waiting.append(
                Request(sample, answer, indices[path], pages, positions[last], stride)
            )
        self.prompts = prompts
        self.prompt_hidden = hidden.index_select(0, prompts.last)
        self.admit_waiting()

    def admit_waiting(self) -> None:
        count = min(len(self.waiting), self.cache.slots - len(self.running)) if self.waiting else 0
        if not count:
            return
        first = len(self.prompt_hidden) - len(self.waiting)
        admitted, self.waiting = self.waiting[:count], self.waiting[count:]
        self.cache.admit(self.prompts, first, [request.path for request in admitted])
        hidden = self.prompt_hidden[first : first + count]
        self.hidden = torch.cat([self.hidden, hidden]) if self.running else hidden
        self.running += admitted

    # -------------------------------------------------------------------------- KV cache allocation

    def open_cache(self, prompts: Prefill) -> None:
        """Create the KV cache. The free memory and the first pack decide the number of slots."""
        opts, pack = self.opts, prompts.pack
        self.cache = self.captured = None
        self.kind = pack.kind
        self.most_pages = math.inf
        if not self.on_gpu:  # on a CPU, the cache grows only as the answers do
            self.cache = KVCache(prompts, max(1, min(self.rows, opts.eval_batch_size)), BLOCK)
            return

        unused = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        if unused > 1e9:
            torch.cuda.empty_cache()
        budget = MEMORY_FRACTION * torch.cuda.mem_get_info()[0]
        room = math.ceil(opts.max_new_tokens / BLOCK) * BLOCK
        token_bytes = max(1, prompts.token_bytes())
        prompt_len = len(pack.ends) / len(pack.samples)  # mean prompt tokens per row
        slot_bytes = room * token_bytes + 2 * prompts.state_bytes()

        max_slots = opts.eval_batch_size if "eval_batch_size" in opts.given else MOST_SLOTS
        slots = min(power_of_two(self.rows), max_slots)
        while slots > 1 and slots * (slot_bytes + prompt_len * token_bytes) > budget:
            slots //= 2
        self.cache = KVCache(prompts, slots, room)
        self.most_pages = (budget - slots * slot_bytes) // (BLOCK * token_bytes)
        self.enlarge(min(slots, self.rows) * prompt_len / BLOCK)

    def enlarge(self, pages: float) -> None:
        """Grow the prompt buffer to `pages` pages, or to as many as the memory allows."""
        if self.on_gpu:
            pages = min(power_of_two(pages), self.most_pages)
        if pages > self.cache.pages:
            self.captured = None
            self.cache.enlarge(math.ceil(pages), self.cache.room)

    def free_pages(self) -> list[int]:
        taken = set().union(*(request.pages for request in self.running))
        return [page for page in range(self.cache.pages) if page not in taken]

    def has_room_for(self, pack: Pack) -> bool:
        missing = math.ceil(len(pack.ends) / BLOCK) - len(self.free_pages())
        return self.cache.pages + missing <= max(self.most_pages, self.cache.pages)

    def places_for(self, pack: Pack) -> np.ndarray:
        """Allocate pages for a pack, and return each token's index in the KV cache."""
        count = math.ceil(len(pack.ends) / BLOCK)
        self.most_pages = max(self.most_pages, count)
        self.enlarge(self.cache.pages + count - len(self.free_pages()))
        pages = np.array(self.free_pages()[:count])
        return (pages[:, None] * BLOCK + np.arange(BLOCK)).flatten()[: len(pack.ends)]

    # --------------------------------------------------------------------------------------- decode

    def append_tokens(self, logits: Tensor, tokens: Tensor) -> list[tuple[Sample, Generation]]:
        """Append one token to each running row, and return the rows that have finished."""
        unfinished = answers.extend(self.answers, logits, tokens)
        if len(unfinished) == len(self.running):
            return []

        # Move the last rows into the freed slots, so that the slots in use stay contiguous.
        kept = set(unfinished)
        movable = [slot for slot in unfinished if slot >= len(unfinished)]
        order = [slot if slot in kept else movable.pop() for slot in range(len(unfinished))]
        finished = [request for slot, request in enumerate(self.running) if slot not in kept]
        self.running = [self.running[slot] for slot in order]
        self.cache.keep(order)
        return [(request.sample, request.answer) for request in finished]

    def decode_step(self, *inputs: Tensor) -> None:
        """Run the decoder on each row's last token. `inputs` have one token per running row."""
        cache = self.cache
        cache.begin_step([len(request.answer) - 1 for request in self.running])
        cache.requests = self.running
        if cache.longest > cache.room:
            self.captured = None
            cache.enlarge(cache.pages, 2 * cache.room)

        if self.captured is None and self.wants_a_graph():
            with progress.compilation():
                self.capture(inputs)
        if self.captured:
            self.hidden = self.captured(*inputs)
        else:
            self.hidden = self.runner.decoder(cache, *inputs)
            self.runner.eager_steps += 1

    def wants_a_graph(self) -> bool:
        runner, opts = self.runner, self.opts
        if opts.shard or runner.why_not_compiled or runner.replays_agree is False:
            return False
        return bool(opts.compile) or (runner.eager_steps > PATIENCE and compiling.is_default(opts))

    def capture(self, inputs: Sequence[Tensor]) -> None:
        from vltune.tree import compiled_step

        self.captured = compiled_step.capture(self.runner.decoder, self.cache, inputs, self.opts)
        self.runner.replays_agree = self.captured is not None
