"""An answer as it grows, token by token, and as the text that it ends as."""

import math
import random
from collections.abc import Collection, Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from vltune.data.coordinates import Found
from vltune.data.samples import Sample


class Answer(list[int]):
    """Generated ids, less the token that stopped them."""

    def __init__(self, sample: Sample, stops: Collection[int], limit: float, seed: int) -> None:
        super().__init__()
        self.stops = stops
        self.limit = limit
        self.stop: int | None = None  # None if the limit cut it short
        self.log_chances: list[float] = []  # of each token, and of the stop

        # A row has random numbers of its own, so its answer does not depend on its neighbours.
        self.seed = f"{seed} {sample.index}"

    def draw(self) -> float:
        """The random number that picks the next token."""
        return random.Random(f"{self.seed} {len(self)}").random()

    def add(self, token: int, log_chance: float) -> bool:
        """Returns whether the answer goes on."""
        if token in self.stops:
            self.stop = token
        elif len(self) < self.limit:
            self.append(token)
        else:
            return False
        self.log_chances.append(log_chance)
        return self.stop is None and len(self) < self.limit


def extend(answers: Sequence[Answer], logits: Tensor, tokens: Tensor) -> list[int]:
    """Add one token to each answer. Returns the places of those that go on."""
    log_chances = -F.cross_entropy(logits.float(), tokens, reduction="none")
    chosen = torch.stack([tokens.float(), log_chances], dim=1).tolist()  # the round's one wait
    going = []
    for place, (answer, (token, log_chance)) in enumerate(zip(answers, chosen, strict=True)):
        if answer.add(int(token), log_chance):
            going.append(place)
    return going


class Reply(str):
    """An answer's text, with what else predictions.jsonl records about it."""

    ids: list[int]
    stop: int | None = None
    truncated = False
    confidence: float | None = None  # the model's probability of this very answer
    probabilities: dict[str, float] | None = None  # with --labels, each one's share
    thinking = ""
    found = Found()

    @classmethod
    def of(cls, text: str, answer: Answer, thought_tokens: int = 0) -> Self:
        """The confidence is that of what follows the first `thought_tokens`."""
        reply = cls(text)
        reply.ids = list(answer)
        reply.stop = answer.stop
        reply.truncated = answer.stop is None
        reply.confidence = math.exp(sum(answer.log_chances[thought_tokens:]))
        return reply

    @property
    def boxes(self) -> list[list[float]]:
        return self.found.boxes

    @property
    def points(self) -> list[list[float]]:
        return self.found.points
