"""Losses and answers of many rows, from a script's model."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vltune.data.samples import Sample, Skip
from vltune.model import devices, sharding
from vltune.model.prompting import Prompter
from vltune.ranks import world_size
from vltune.scores import scoring
from vltune.scores.scoring import Evaluation, Result
from vltune.tree.answers import Completion
from vltune.tree.packing import Batch

TokenLosses = Callable[[Any], Tensor]  # of a pack


class Answered(NamedTuple):
    """A batch, less its pixels, which may have to wait for a long answer in an earlier one."""

    samples: list[Sample]
    skipped: list[Skip]
    asked_as: dict[int, int]
    replies: dict[int, Completion]  # by a sample's index


def choose_labels(
    prompter: Prompter, model: Any, packs: Iterable[Any]
) -> Iterator[tuple[Sample, Completion]]:
    """Each question has a row for each label, and the one with the least loss is its answer."""
    opts = prompter.opts
    losses: list[float] = []
    for pack in packs:
        with devices.inference(opts):
            results = scoring.results(pack, model.token_losses(pack.to(opts.device)))
        for result in results:
            losses.append(result.loss)
            if len(losses) < len(opts.labels):
                continue
            probabilities = torch.tensor(losses, dtype=torch.float64).neg().softmax(0)
            reply = Completion(opts.labels[int(probabilities.argmax())])
            reply.ids = prompter.encode(str(reply))
            reply.probabilities = dict(zip(opts.labels, probabilities.tolist(), strict=True))
            reply.confidence = reply.probabilities[reply]
            yield result.sample, reply
            losses = []


def answer_batches(
    batches: Iterable[Batch], rows: int, prompter: Prompter, model: Any
) -> Iterator[Answered]:
    """Answer a stream of about so many rows. The batches come back in their order."""
    opts = prompter.opts
    waiting: deque[Answered] = deque()
    replies: dict[int, Completion] = {}

    def prompts() -> Iterator[Any]:
        for batch in batches:
            samples = [row.sample for row in batch.rows]
            waiting.append(Answered(samples, batch.skipped, batch.asked_as, {}))
            yield from batch.prompts

    def finished() -> Iterator[Answered]:
        while waiting and all(index in replies for index in waiting[0].asked_as.values()):
            first = waiting.popleft()
            first.replies.update({own: replies[index] for own, index in first.asked_as.items()})
            for index in set(first.asked_as.values()):
                del replies[index]
            yield first

    if opts.labels:
        stream = choose_labels(prompter, model, prompts())
    else:
        stream = model.answer(prompter, prompts(), rows)
    for sample, reply in stream:
        replies[sample.index] = reply
        yield from finished()
    yield from finished()


def evaluate(
    batches: Iterable[Batch], rows: int, prompter: Prompter, model: Any, token_losses: TokenLosses
) -> Evaluation:
    """Each row in this rank's batches, with its loss and its answer. All ranks have `rows`."""
    opts = prompter.opts
    results: dict[int, Result] = {}

    def after_their_losses() -> Iterator[Batch]:
        for batch in batches:
            with prompter.cache.one_batch():  # which lasts until its prompts have been read
                for pack in batch.packs:
                    with devices.inference(opts):
                        losses = token_losses(pack.to(opts.device))
                    for result in scoring.results(pack, losses):
                        results.setdefault(result.sample.index, result)  # a pair's first is chosen
                yield batch

    skipped = []
    own_rows = math.ceil(rows / world_size())
    for answered in answer_batches(after_their_losses(), own_rows, prompter, model):
        skipped += answered.skipped
        for index, reply in answered.replies.items():
            results[index] = results[index]._replace(prediction=reply)
    sharding.wait_for_others()
    return Evaluation(list(results.values()), skipped, {})
