"""An answer as it grows, token by token, and as the text that it ends as."""

import math
import random
from collections.abc import Collection, Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from vltune.data.coordinates import Detections
from vltune.data.samples import Sample
from vltune.options import Options
from vltune.progress import heartbeat
from vltune.transfers import upload


class Generation(list[int]):
    """Generated ids, less the token that stopped them."""

    def __init__(self, sample: Sample, stops: Collection[int], limit: float, seed: int) -> None:
        super().__init__()
        self.stops = stops
        self.limit = limit
        self.stop: int | None = None  # None if the limit cut it short
        self.logprobs: list[float] = []  # of each token, and of the stop

        # A row has random numbers of its own, so its answer does not depend on its neighbours.
        self.seed = f"{seed} {sample.index}"

    def draw(self) -> float:
        """The random number that picks the next token."""
        return random.Random(f"{self.seed} {len(self)}").random()

    def add(self, token: int, logprob: float) -> bool:
        """Returns whether the answer goes on."""
        if token in self.stops:
            self.stop = token
        elif len(self) < self.limit:
            self.append(token)
        else:
            return False
        self.logprobs.append(logprob)
        return self.stop is None and len(self) < self.limit


def pick_tokens(logits: Tensor, answers: Sequence[Generation], opts: Options) -> Tensor:
    """The next token of each answer, from (answers, vocabulary) logits."""
    if opts.temperature < 1e-6:
        return logits.argmax(-1)
    chances = (logits.float() / opts.temperature).softmax(-1)

    # Top-k and top-p need the tokens in order, but only the first ones, which as a rule are few.
    vocabulary = chances.shape[-1]
    tokens = None
    if opts.top_k:
        chances, tokens = chances.topk(min(opts.top_k, vocabulary))
        chances = chances / chances.sum(-1, keepdim=True)
    elif opts.top_p < 1:
        top = chances.topk(min(256, vocabulary))
        chances, tokens = top if top.values.sum(-1).min() > opts.top_p else chances.topk(vocabulary)
    if opts.top_p < 1:
        chances = chances * (chances.cumsum(-1) - chances <= opts.top_p)

    # One random number a row, and the token at which the running sum passes it.
    sums = chances.cumsum(-1)
    draws = torch.tensor([[1 - answer.draw()] for answer in answers])
    draws = upload(draws, sums.device) * sums[:, -1:]
    places = torch.searchsorted(sums, draws).clamp(max=sums.shape[-1] - 1)
    return (places if tokens is None else tokens.gather(-1, places))[:, 0]


def extend(answers: Sequence[Generation], logits: Tensor, tokens: Tensor) -> list[int]:
    """Add one token to each answer. Returns the places of those that go on."""
    logprobs = -F.cross_entropy(logits.float(), tokens, reduction="none")
    chosen = torch.stack([tokens.float(), logprobs], dim=1).tolist()  # the step's one wait
    heartbeat()
    going = []
    for place, (answer, (token, logprob)) in enumerate(zip(answers, chosen, strict=True)):
        if answer.add(int(token), logprob):
            going.append(place)
    return going


class Completion(str):
    """An answer's text, with what else predictions.jsonl records about it."""

    ids: list[int]
    stop: int | None = None
    truncated = False
    confidence: float | None = None  # the model's probability of this very answer
    probabilities: dict[str, float] | None = None  # with --labels, each one's part of their sum
    thinking = ""
    found = Detections()

    @classmethod
    def of(cls, text: str, answer: Generation, thought_tokens: int = 0) -> Self:
        """The confidence is that of what follows the first `thought_tokens`."""
        reply = cls(text)
        reply.ids = list(answer)
        reply.stop = answer.stop
        reply.truncated = answer.stop is None
        reply.confidence = math.exp(sum(answer.logprobs[thought_tokens:]))
        return reply

    @property
    def boxes(self) -> list[list[float]]:
        return self.found.boxes

    @property
    def points(self) -> list[list[float]]:
        return self.found.points

    @property
    def box_labels(self) -> list[str | None]:
        return self.found.box_labels

    @property
    def point_labels(self) -> list[str | None]:
        return self.found.point_labels
