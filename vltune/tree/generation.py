"""The bookkeeping of generation: which rows are being answered, and when the next ones join.

Each round adds a token to every row that has a slot in the cache. A row that ends leaves its slot
to the next that waits, so a long answer holds up no other.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vltune.data.samples import Sample
from vltune.errors import in_brief
from vltune.options import Options
from vltune.ranks import warn_once
from vltune.transfers import upload
from vltune.tree import agreement, answers, graphs, kv_cache
from vltune.tree.answers import Answer
from vltune.tree.attention import BLOCK
from vltune.tree.graphs import Recorder
from vltune.tree.kv_cache import Cache, Prompts, RecordedRound
from vltune.tree.packing import Pack
from vltune.tree.passes import Passes

MOST_SLOTS = 256  # beyond that, a token costs more in reading the cache than the weights
SHARE_OF_MEMORY = 0.5  # of what a GPU has free
PATIENCE = 400  # plain rounds, which by then have cost about as much as compiling does


@dataclass
class Tip:
    """The growing end of a row."""

    sample: Sample
    answer: Answer
    path: np.ndarray  # the places of its prompt in the cache
    pages: set[int]  # those that hold them
    position: np.ndarray  # (axes,), of the prompt's last token
    stride: np.ndarray  # (axes,); some models have an axis that stands still
    past: Any = None  # for a model that has to keep a cache of its own


def power_of_two(number: float) -> int:
    """The next one up. Each other size of the cache would be compiled anew."""
    return 2 ** math.ceil(math.log2(max(number, 1)))


class Tips:
    """All rows of a stream of packs, from their prompts to their answers. `rows` is how many."""

    def __init__(
        self,
        passes: Passes,
        packs: Iterable[Pack],
        rows: int,
        opts: Options,
        stops: Collection[int],
        longest: float = math.inf,
    ) -> None:
        self.passes = passes
        self.packs = iter(packs)
        self.rows = rows
        self.opts = opts
        self.stops = stops
        self.longest = longest  # no row may outgrow the positions that the model has
        self.on_gpu = opts.device.startswith("cuda")

        self.next_pack: Pack | None = None
        self.waiting: list[Tip] = []  # their prompts are read, and they have no slot yet
        self.seated: list[Tip] = []
        self.cache: Any = None
        self.recorded: RecordedRound | None = None
        self.kind: object = None
        self.hidden = torch.empty(0)  # (seated, width): what predicts each row's next token

    @property
    def answers(self) -> list[Answer]:
        return [tip.answer for tip in self.seated]

    @property
    def ids(self) -> Tensor:
        """(seated,): each row's last token."""
        return upload([tip.answer[-1] for tip in self.seated], self.opts.device)

    @property
    def positions(self) -> Tensor:
        """(seated, axes): that token's position."""
        positions = [tip.position + tip.stride * len(tip.answer) for tip in self.seated]
        return upload(np.stack(positions), self.opts.device)

    # ------------------------------------------------------------------------------------ rows come

    def unfinished(self) -> bool:
        return bool(self.seated or self.waiting or self.peek())

    def peek(self) -> Pack | None:
        if self.next_pack is None:
            self.next_pack = next(self.packs, None)
        return self.next_pack

    def arrivals(self) -> Iterator[tuple[Pack, Prompts]]:
        """While there is room, the next pack and the tree to read it with. Each has to `join`."""
        self.seat_the_waiting()
        while not (self.seated and len(self.seated) == self.cache.slots) and (pack := self.peek()):
            if self.seated and (pack.kind != self.kind or not self.has_room_for(pack)):
                return
            self.next_pack = None
            yield pack.to(self.opts.device), Prompts(pack, self.opts)

    def join(self, prompts: Prompts, hidden: Tensor) -> None:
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
            answer = Answer(sample, self.stops, limit, self.opts.seed)
            pages = set(np.unique(places[path] // BLOCK).tolist())
            stride = positions[last] - positions[path[-2]]
            self.waiting.append(Tip(sample, answer, places[path], pages, positions[last], stride))
        self.prompts = prompts
        self.prompt_hidden = hidden.index_select(0, prompts.last)
        self.seat_the_waiting()

    def seat_the_waiting(self) -> None:
        count = min(len(self.waiting), self.cache.slots - len(self.seated)) if self.waiting else 0
        if not count:
            return
        first = len(self.prompt_hidden) - len(self.waiting)
        coming, self.waiting = self.waiting[:count], self.waiting[count:]
        self.cache.seat(self.prompts, first, [tip.path for tip in coming])
        hidden = self.prompt_hidden[first : first + count]
        self.hidden = torch.cat([self.hidden, hidden]) if self.seated else hidden
        self.seated += coming

    # ----------------------------------------------------------------------------- the cache's size

    def open_cache(self, prompts: Prompts) -> None:
        """Choose the number of slots, by the free memory and the first pack's rows."""
        opts, pack = self.opts, prompts.pack
        self.cache = self.recorded = None
        self.kind = pack.kind
        self.most_pages = math.inf
        if not self.on_gpu:  # there, memory is taken only as answers grow
            self.cache = Cache(prompts, max(1, min(self.rows, opts.eval_batch_size)), BLOCK)
            return

        unused = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        if unused > 1e9:
            torch.cuda.empty_cache()
        budget = SHARE_OF_MEMORY * torch.cuda.mem_get_info()[0]
        room = math.ceil(opts.max_new_tokens / BLOCK) * BLOCK
        token = max(1, prompts.token_bytes())
        prompt = len(pack.ends) / len(pack.samples)  # a row's share of the tree
        slot = room * token + 2 * prompts.state_bytes()

        most = opts.eval_batch_size if "eval_batch_size" in opts.given else MOST_SLOTS
        slots = min(power_of_two(self.rows), most)
        while slots > 1 and slots * (slot + prompt * token) > budget:
            slots //= 2
        self.cache = Cache(prompts, slots, room)
        self.most_pages = (budget - slots * slot) // (BLOCK * token)
        self.enlarge(min(slots, self.rows) * prompt / BLOCK)

    def enlarge(self, pages: float) -> None:
        """Make room for so many pages of prompts, or as many as the memory allows."""
        if self.on_gpu:
            pages = min(power_of_two(pages), self.most_pages)
        if pages > self.cache.pages:
            self.recorded = None
            self.cache.enlarge(math.ceil(pages), self.cache.room)

    def free_pages(self) -> list[int]:
        taken = set().union(*(tip.pages for tip in self.seated))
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

    def grow(self, logits: Tensor, tokens: Tensor) -> list[tuple[Sample, Answer]]:
        """Take one token for each seated row. Returns the rows that end with it."""
        going = answers.extend(self.answers, logits, tokens)
        if len(going) == len(self.seated):
            return []

        # The last rows move into the gaps, so that the slots in use stay the first ones.
        stays = set(going)
        last_ones = [slot for slot in going if slot >= len(going)]
        order = [slot if slot in stays else last_ones.pop() for slot in range(len(going))]
        ended = [tip for slot, tip in enumerate(self.seated) if slot not in stays]
        self.seated = [self.seated[slot] for slot in order]
        self.cache.keep(order)
        return [(tip.sample, tip.answer) for tip in ended]

    def advance(self, *inputs: Tensor) -> None:
        """Run the decoder on each row's last token. `inputs` are as for a pack, with one a row."""
        cache = self.cache
        cache.begin_round([len(tip.answer) - 1 for tip in self.seated])
        cache.tips = self.seated
        if cache.longest > cache.room:
            self.recorded = None
            cache.enlarge(cache.pages, 2 * cache.room)

        if self.recorded is None and self.wants_a_graph():
            self.record(inputs)
        if self.recorded:
            self.hidden = self.recorded(*inputs)
        else:
            self.hidden = self.passes.decoder(cache, *inputs)
            self.passes.plain_rounds += 1

    def wants_a_graph(self) -> bool:
        passes, opts = self.passes, self.opts
        is_possible = Recorder.works_on(opts.device) and not (opts.shard or passes.hindrance)
        if not is_possible or passes.replays_agree is False:
            return False
        return bool(opts.compile) or (passes.plain_rounds > PATIENCE and graphs.is_default(opts))

    def record(self, inputs: Sequence[Tensor]) -> None:
        """Record a round for this cache, and keep it if it gives the plain round's result."""
        passes, cache, opts = self.passes, self.cache, self.opts
        x, *others = inputs
        try:
            recorded = RecordedRound(passes.decoder, cache, inputs)
            with kv_cache.unchanged_states(cache):
                if_nudged = passes.decoder(cache, agreement.nudged(x, opts), *others)
            with kv_cache.unchanged_states(cache):
                wanted = passes.decoder(cache, *inputs)
            with kv_cache.unchanged_states(cache):
                agreement.require_close("outputs", recorded(*inputs), wanted, opts, if_nudged)
        except Exception as error:  # the compiler and the card have errors of many kinds
            passes.replays_agree = False
            warn_once(f"generation takes the plain path, as its graph failed ({in_brief(error)})")
            return
        passes.replays_agree = True
        self.recorded = recorded
