"""The bookkeeping of generation: which rows are being answered, and when the next ones join.

Each step adds a token to every row that has a slot in the cache. A row that ends leaves its slot
to the next that waits, so a long answer holds up no other.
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

MOST_SLOTS = 256  # beyond that, a token costs more in reading the cache than the weights
MEMORY_FRACTION = 0.5  # of what a GPU has free
PATIENCE = 400  # plain steps, which by then have cost about as much as compiling does


@dataclass
class Request:
    """A row that is being answered."""

    sample: Sample
    answer: Generation
    path: np.ndarray  # the places of its prompt in the cache
    pages: set[int]  # those that hold them
    position: np.ndarray  # (axes,), of the prompt's last token
    stride: np.ndarray  # (axes,); some models have an axis that stands still
    past: Any = None  # for a model that has to keep a cache of its own


def power_of_two(number: float) -> int:
    """The next one up. Each other size of the cache would be compiled anew."""
    return 2 ** math.ceil(math.log2(max(number, 1)))


class Scheduler:
    """All rows of a stream of packs, from their prompts to their answers. `rows` is how many."""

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
        self.longest = longest  # no row may outgrow the positions that the model has
        self.on_gpu = opts.device.startswith("cuda")

        self.next_pack: Pack | None = None
        self.waiting: list[Request] = []  # their prompts are read, and they have no slot yet
        self.running: list[Request] = []
        self.cache: Any = None
        self.captured: Any = None  # the decoding step as a CUDA graph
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
        """(running, axes): that token's position."""
        positions = [
            request.position + request.stride * len(request.answer) for request in self.running
        ]
        return upload(np.stack(positions), self.opts.device)

    # ------------------------------------------------------------------------------------ rows come

    def unfinished(self) -> bool:
        return bool(self.running or self.waiting or self.peek())

    def peek(self) -> Pack | None:
        if self.next_pack is None:
            self.next_pack = next(self.packs, None)
        return self.next_pack

    def prefills(self) -> Iterator[tuple[Pack, Prefill]]:
        """While there is room, the next pack and the tree for it, then for `add_prefill`."""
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
        """Take in a pack's rows, given the decoder's output on it."""
        pack = prompts.pack
        if self.cache is None or pack.kind != self.kind:
            self.open_cache(prompts)
        places = self.places_for(pack)
        self.cache.store(prompts, places)

        positions = pack.positions.numpy().T
        for sample, last in zip(pack.samples, pack.last, strict=True):
            path = pack.path(last)
            limit = min(self.opts.max_new_tokens, self.longest - len(path))
            answer = Generation(sample, self.stops, limit, self.opts.seed)
            pages = set(np.unique(places[path] // BLOCK).tolist())
            stride = positions[last] - positions[path[-2]]
            self.waiting.append(
                Request(sample, answer, places[path], pages, positions[last], stride)
            )
        self.prompts = prompts
        self.prompt_hidden = hidden.index_select(0, prompts.last)
        self.admit_waiting()

    def admit_waiting(self) -> None:
        count = min(len(self.waiting), self.cache.slots - len(self.running)) if self.waiting else 0
        if not count:
            return
        first = len(self.prompt_hidden) - len(self.waiting)
        coming, self.waiting = self.waiting[:count], self.waiting[count:]
        self.cache.admit(self.prompts, first, [request.path for request in coming])
        hidden = self.prompt_hidden[first : first + count]
        self.hidden = torch.cat([self.hidden, hidden]) if self.running else hidden
        self.running += coming

    # ----------------------------------------------------------------------------- the cache's size

    def open_cache(self, prompts: Prefill) -> None:
        """Choose the number of slots, by the free memory and the first pack's rows."""
        opts, pack = self.opts, prompts.pack
        self.cache = self.captured = None
        self.kind = pack.kind
        self.most_pages = math.inf
        if not self.on_gpu:  # there, memory is taken only as answers grow
            self.cache = KVCache(prompts, max(1, min(self.rows, opts.eval_batch_size)), BLOCK)
            return

        unused = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        if unused > 1e9:
            torch.cuda.empty_cache()
        budget = MEMORY_FRACTION * torch.cuda.mem_get_info()[0]
        room = math.ceil(opts.max_new_tokens / BLOCK) * BLOCK
        token = max(1, prompts.token_bytes())
        prompt = len(pack.ends) / len(pack.samples)  # a row's part of the tree
        slot = room * token + 2 * prompts.state_bytes()

        most = opts.eval_batch_size if "eval_batch_size" in opts.given else MOST_SLOTS
        slots = min(power_of_two(self.rows), most)
        while slots > 1 and slots * (slot + prompt * token) > budget:
            slots //= 2
        self.cache = KVCache(prompts, slots, room)
        self.most_pages = (budget - slots * slot) // (BLOCK * token)
        self.enlarge(min(slots, self.rows) * prompt / BLOCK)

    def enlarge(self, pages: float) -> None:
        """Make room for so many pages of prompts, or as many as the memory allows."""
        if self.on_gpu:
            pages = min(power_of_two(pages), self.most_pages)
        if pages > self.cache.pages:
            self.captured = None
            self.cache.enlarge(math.ceil(pages), self.cache.room)

    def free_pages(self) -> list[int]:
        taken = set().union(*(request.pages for request in self.running))
        return [page for page in range(self.cache.pages) if page not in taken]

    def has_room_for(self, pack: Pack) -> bool:
        lacking = math.ceil(len(pack.ends) / BLOCK) - len(self.free_pages())
        return self.cache.pages + lacking <= max(self.most_pages, self.cache.pages)

    def places_for(self, pack: Pack) -> np.ndarray:
        """(tokens,): where in the cache a pack goes."""
        count = math.ceil(len(pack.ends) / BLOCK)
        self.most_pages = max(self.most_pages, count)
        self.enlarge(self.cache.pages + count - len(self.free_pages()))
        pages = np.array(self.free_pages()[:count])
        return (pages[:, None] * BLOCK + np.arange(BLOCK)).flatten()[: len(pack.ends)]

    # ------------------------------------------------------------------------------------ rows grow

    def append_tokens(self, logits: Tensor, tokens: Tensor) -> list[tuple[Sample, Generation]]:
        """Take one token for each running row. Returns the rows that end with it."""
        going = answers.extend(self.answers, logits, tokens)
        if len(going) == len(self.running):
            return []

        # The last rows move into the gaps, so that the slots in use stay the first ones.
        stays = set(going)
        last_ones = [slot for slot in going if slot >= len(going)]
        order = [slot if slot in stays else last_ones.pop() for slot in range(len(going))]
        ended = [request for slot, request in enumerate(self.running) if slot not in stays]
        self.running = [self.running[slot] for slot in order]
        self.cache.keep(order)
        return [(request.sample, request.answer) for request in ended]

    def decode_step(self, *inputs: Tensor) -> None:
        """Run the decoder on each row's last token. `inputs` are as for a pack, with one a row."""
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
