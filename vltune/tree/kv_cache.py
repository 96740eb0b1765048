"""The KV cache for generation. A row attends only to its prompt and its answer.

Prompts are stored in the pages of one buffer, laid out as in their packs, so a shared prefix is
stored once. Each running row has a *slot* in a second buffer, which holds its answer's keys and
values. A new token's attention is computed over both buffers, with one softmax.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vltune.options import Options
from vltune.transfers import upload
from vltune.tree.attention import BLOCK
from vltune.tree.packing import Pack
from vltune.tree.trees import EagerTree, Tree, recurrence


class Prefill(EagerTree):
    """The tree for prefill. It records the keys, values and recurrent states that decode needs."""

    def __init__(self, pack: Pack, opts: Options) -> None:
        super().__init__(pack, opts)
        self.last = upload(pack.last, opts.device)
        self.kept: dict[nn.Module, list[Tensor]] = {}  # k and v: (tokens, heads, head_dim)
        self.states: dict[object, Tensor] = {}  # of recurrent layers: (rows, ...)

    @cached_property
    def plan(self) -> Any:  # type: ignore[override]
        return self.on_device(recurrence().chunk_plan(self.pack.ends, self.pack.last.tolist()))

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, *more: Any) -> Tensor:  # type: ignore[override]
        self.kept[layer] = [k.to(v.dtype), v.contiguous()]  # a view would keep q and k alive
        return super().attend(layer, q, k, v, *more)

    def recent(self, layer: nn.Module, x: Tensor, count: int) -> Sequence[Tensor]:
        shifted = super().recent(layer, x, count)
        at_row_ends = [part.index_select(0, self.last) for part in shifted]
        self.states[layer, "recent"] = torch.stack(at_row_ends, dim=1)
        return shifted

    def delta_rule(self, layer: nn.Module, *inputs: Any) -> Tensor:
        output, states = recurrence().in_chunks(*inputs, self.plan)
        chunks = self.plan.slots.index_select(0, self.last) // recurrence().CHUNK
        self.states[layer, "state"] = states.index_select(0, self.plan.cells[chunks])
        return output

    def token_bytes(self) -> int:
        return sum(part[0].nbytes for parts in self.kept.values() for part in parts)

    def state_bytes(self) -> int:
        return sum(state[0].nbytes for state in self.states.values())


class KVCache(Tree):
    """The tree for a decode step, in which each running row gets one more token."""

    def __init__(self, like: Prefill, slots: int, room: int) -> None:
        self.slots = slots
        self.room = room  # the capacity of each slot, in tokens
        self.pages = 0
        self.notes = {}
        self.device = like.device

        self.prompts = {}  # k and v: (1, heads, pages x BLOCK, head_dim)
        self.answers = {}  # k and v: (slots, heads, room, head_dim)
        for layer, parts in like.kept.items():
            self.prompts[layer] = [p.new_zeros(1, p.shape[1], 0, p.shape[2]) for p in parts]
            self.answers[layer] = [p.new_zeros(slots, p.shape[1], room, p.shape[2]) for p in parts]
        self.states = {
            key: state.new_zeros(slots, *state.shape[1:]) for key, state in like.states.items()
        }

        self.lengths = torch.zeros(slots, dtype=torch.int64, device=self.device)  # of the answers
        self.longest = 0
        self.paths: list[np.ndarray] = []  # for each row, its prompt's indices in the buffer
        self.gathering: tuple[Tensor, Tensor] | None = None
        self.requests: list[Any] = []  # for a model that decodes one row at a time

    def enlarge(self, pages: int, room: int) -> None:
        growth = [(self.prompts, (pages - self.pages) * BLOCK), (self.answers, room - self.room)]
        for buffers, extra in growth:
            for parts in buffers.values() if extra else []:
                parts[:] = [F.pad(part, (0, 0, 0, extra)) for part in parts]
        self.pages, self.room = pages, room

    def store(self, prompts: Prefill, places: np.ndarray) -> None:
        """Write a pack's keys and values to the prompt buffer, at the indices `places`."""
        index = upload(places, self.device)
        for layer, parts in prompts.kept.items():
            for buffer, part in zip(self.prompts[layer], parts, strict=True):
                buffer[0].index_copy_(1, index, part.transpose(0, 1))
        self.notes |= prompts.notes
        prompts.kept.clear()

    def admit(self, prompts: Prefill, first: int, paths: list[np.ndarray]) -> None:
        """Assign the next free slots to a pack's rows, starting from its row `first`."""
        slots = slice(len(self.paths), len(self.paths) + len(paths))
        for key, states in prompts.states.items():
            self.states[key][slots] = states[first : first + len(paths)]
        self.paths = [*self.paths, *paths]
        self.gathering = None

    def keep(self, slots: list[int]) -> None:
        """Keep only the rows in these slots, and move them to the front in this order."""
        moves = [(new, old) for new, old in enumerate(slots) if new != old]
        if moves:
            new, old = upload(moves, self.device).T
            written = [p[:, :, : self.longest] for parts in self.answers.values() for p in parts]
            for buffer in [*written, *self.states.values()]:
                buffer.index_copy_(0, new, buffer.index_select(0, old))
        self.paths = [self.paths[slot] for slot in slots]
        self.gathering = None

    def begin_step(self, lengths: list[int]) -> None:
        """`lengths` has the number of answer tokens that are already cached for each row."""
        self.lengths.copy_(upload(lengths + [0] * (self.slots - len(lengths)), self.device))
        self.longest = max(lengths) + 1

    def write(self, layer: nn.Module, k: Tensor, v: Tensor) -> None:
        slots = torch.arange(len(k), device=k.device)
        for buffer, part in zip(self.answers[layer], (k, v), strict=True):
            buffer[slots, :, self.lengths[: len(k)]] = part.to(buffer.dtype)

    def prompt_places(self) -> tuple[Tensor, Tensor]:
        """The buffer indices of each row's prompt, and a padding mask: (rows, longest prompt)."""
        if self.gathering is None:
            indices = np.full((len(self.paths), max(map(len, self.paths))), -1)
            for row, path in zip(indices, self.paths, strict=True):
                row[: len(path)] = path
            self.gathering = upload(indices.clip(0), self.device), upload(indices < 0, self.device)
        return self.gathering

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None
    ) -> Tensor:
        self.write(layer, k, v)
        rows, _, head_dim = q.shape
        q = q.unflatten(1, (k.shape[1], -1)).float()  # (rows, kv_heads, group, head_dim)
        q = q * (scale or head_dim**-0.5)

        indices, is_padding = self.prompt_places()
        gathered = [part[0].index_select(1, indices.flatten()) for part in self.prompts[layer]]
        prompt_k, prompt_v = (part.unflatten(1, indices.shape) for part in gathered)
        answer_k, answer_v = (part[:rows, :, : self.longest] for part in self.answers[layer])
        is_unwritten = torch.arange(self.longest, device=q.device) > self.lengths[:rows, None]

        # Scores are in fp32, because Qwen2's overflow fp16 and are too coarse in bf16.
        # The gathered prompts are (heads, rows, ...), whereas the answers are (rows, heads, ...).
        with torch.autocast(q.device.type, enabled=False):
            prompt_scores = (q.transpose(0, 1) @ prompt_k.float().mT).transpose(0, 1)
            scores = torch.cat([prompt_scores, q @ answer_k.float().mT], dim=-1)
        is_masked = torch.cat([is_padding, is_unwritten], dim=1)[:, None, None]
        scores.masked_fill_(is_masked, -math.inf)
        on_prompt, on_answer = scores.softmax(-1).to(v.dtype).tensor_split([indices.shape[1]], -1)
        from_prompt = (on_prompt.transpose(0, 1) @ prompt_v).transpose(0, 1)
        return (from_prompt + on_answer @ answer_v).flatten(1, 2)

    def recent(self, layer: nn.Module, x: Tensor, count: int) -> Sequence[Tensor]:
        window = self.states[layer, "recent"][: len(x)]  # (rows, count, channels)
        window.copy_(torch.cat([window[:, 1:], x[:, None]], dim=1))
        return window.unbind(1)

    def delta_rule(self, layer: nn.Module, *inputs: Any) -> Tensor:
        return recurrence().one_token(*inputs, self.states[layer, "state"][: len(inputs[0])])
