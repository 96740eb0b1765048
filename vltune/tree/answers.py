"""Sampling the next token, and the generated answer as ids and as text."""

import math
import random
from collections.abc import Callable, Collection, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from vltune.data import documents
from vltune.data.boxes import Detections
from vltune.data.samples import Sample
from vltune.options import Options
from vltune.progress import heartbeat
from vltune.transfers import upload


class Generation(list[int]):
    """Generated ids, without the stop token."""

    def __init__(self, sample: Sample, stops: Collection[int], limit: float, seed: int) -> None:
        super().__init__()
        self.stops = stops
        self.limit = limit
        self.stop: int | None = None  # None if the limit cut it short
        self.logprobs: list[float] = []  # of each token, including the stop token

        # Each row has a separate seed, so its answer does not depend on the rest of the batch.
        self.seed = f"{seed} {sample.index}"

    def draw(self) -> float:
        """The random number that picks the next token."""
        return random.Random(f"{self.seed} {len(self)}").random()

    def add(self, token: int, logprob: float) -> bool:
        """Append a token, and return whether generation continues."""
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
    probs = (logits.float() / opts.temperature).softmax(-1)

    # Top-k and top-p need sorted probabilities, but usually only the largest few.
    vocab_size = probs.shape[-1]
    tokens = None
    if opts.top_k:
        probs, tokens = probs.topk(min(opts.top_k, vocab_size))
        probs = probs / probs.sum(-1, keepdim=True)
    elif opts.top_p < 1:
        top = probs.topk(min(256, vocab_size))
        probs, tokens = top if top.values.sum(-1).min() > opts.top_p else probs.topk(vocab_size)
    if opts.top_p < 1:
        probs = probs * (probs.cumsum(-1) - probs <= opts.top_p)

    # Inverse CDF sampling: take the token at which the cumulative sum passes the row's draw.
    cumulative = probs.cumsum(-1)
    draws = torch.tensor([[1 - answer.draw()] for answer in answers])
    draws = upload(draws, cumulative.device) * cumulative[:, -1:]
    indices = torch.searchsorted(cumulative, draws).clamp(max=cumulative.shape[-1] - 1)
    return (indices if tokens is None else tokens.gather(-1, indices))[:, 0]


def extend(answers: Sequence[Generation], logits: Tensor, tokens: Tensor) -> list[int]:
    """Append one token to each answer, and return the indices of the unfinished ones."""
    logprobs = -F.cross_entropy(logits.float(), tokens, reduction="none")
    chosen = torch.stack([tokens.float(), logprobs], dim=1).tolist()  # the step's only sync
    heartbeat()
    unfinished = []
    for index, (answer, (token, logprob)) in enumerate(zip(answers, chosen, strict=True)):
        if answer.add(int(token), logprob):
            unfinished.append(index)
    return unfinished


class Completion(str):
    """An answer's text, with the other fields that predictions.jsonl records about it."""

    ids: list[int]
    stop: int | None = None
    truncated = False
    confidence: float | None = None  # the model's probability of this exact answer
    logprobs: list[float] | None = None  # of each of `ids`, and then of any stop token
    probabilities: dict[str, float] | None = None  # with --labels, normalized over the labels
    thinking = ""
    found = Detections()

    def __init__(self, _text: str = "") -> None:
        self.fields: dict[str, dict[str, Any]] = {}  # of JSON: each field's value and confidence

    @classmethod
    def of(
        cls, answer: Generation, decode: Callable[[list[int]], str], thought_tokens: int = 0
    ) -> Self:
        """The text and its confidences cover only the tokens after the first `thought_tokens`."""
        ids, logprobs = answer[thought_tokens:], answer.logprobs[thought_tokens:]
        text = decode(ids)

        reply = cls(text.lstrip("\n") if thought_tokens else text)
        reply.ids = list(answer)
        reply.logprobs = answer.logprobs
        reply.stop = answer.stop
        reply.truncated = answer.stop is None
        reply.confidence = math.exp(sum(logprobs))
        if documents.is_document(text):
            from vltune.tree import confidence

            reply.fields = confidence.of_fields(text, ids, logprobs, decode)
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
