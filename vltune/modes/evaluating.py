"""Computes losses and generates answers for many rows, with a script's model."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vltune.data.samples import Sample, Skip
from vltune.model import devices, sharding
from vltune.model.prompting import Prompter
from vltune.progress import Bar
from vltune.ranks import world_size
from vltune.scores import scoring
from vltune.scores.scoring import Evaluation, Result
from vltune.tree.answers import Completion
from vltune.tree.packing import Batch

TokenLosses = Callable[[Any, Any], Tensor]  # a script's `token_losses(model, pack)`


class Answered(NamedTuple):
    """A batch and its answers. It holds no pixels, as it may have to wait for an earlier batch."""

    samples: list[Sample]
    skipped: list[Skip]
    asked_as: dict[int, int]
    replies: dict[int, Completion]  # by a sample's index


def answer(
    model: Any, prompter: Any, packs: Iterable[Any], rows: int
) -> Iterator[tuple[Sample, Completion]]:
    """Generate answers to about `rows` prompts, and yield each as soon as it finishes."""
    with devices.inference(prompter.opts):
        for sample, ids in model.generate(prompter, packs, rows):
            yield sample, prompter.reply(sample, ids)


def choose_labels(
    model: Any, prompter: Prompter, packs: Iterable[Any], token_losses: TokenLosses
) -> Iterator[tuple[Sample, Completion]]:
    """Classify: each question has one row per label, and the label with the lowest loss wins."""
    opts = prompter.opts
    losses: list[float] = []
    for pack in packs:
        with devices.inference(opts):
            results = scoring.results(pack, token_losses(model, pack.to(opts.device)))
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
    model: Any,
    prompter: Prompter,
    batches: Iterable[Batch],
    rows: int,
    token_losses: TokenLosses,
    bar: Bar,
    share: float = 1,
) -> Iterator[Answered]:
    """Answer a stream of about `rows` rows, and yield the batches in their original order.

    Each row advances the bar by `share`. Half of that counts once its prompt is prefilled, since
    many prompts are prefilled before the first answer is finished.
    """
    opts = prompter.opts
    waiting: deque[Answered] = deque()
    replies: dict[int, Completion] = {}
    rows_of = Counter[int]()  # how many rows each prompt answers

    def prompts() -> Iterator[Any]:
        for batch in batches:
            samples = [row.sample for row in batch.rows]
            waiting.append(Answered(samples, batch.skipped, batch.asked_as, {}))
            rows_of.update(batch.asked_as.values())
            yield from bar.over(batch.prompts, len(batch.asked_as) * share / 2)

    def finished() -> Iterator[Answered]:
        while waiting and all(index in replies for index in waiting[0].asked_as.values()):
            first = waiting.popleft()
            first.replies.update({i: replies[index] for i, index in first.asked_as.items()})
            for index in set(first.asked_as.values()):
                del replies[index]
            yield first

    if opts.labels:
        stream = choose_labels(model, prompter, prompts(), token_losses)
    else:
        stream = answer(model, prompter, prompts(), rows)
    for sample, reply in stream:
        replies[sample.index] = reply
        bar.update(rows_of.pop(sample.index) * share / 2)
        yield from finished()
    yield from finished()


def evaluate(
    model: Any,
    prompter: Prompter,
    samples: list[Sample],
    token_losses: TokenLosses,
    prepare: Any = None,
    pack_losses: TokenLosses | None = None,
) -> Evaluation:
    """Return the loss and the generated answer of each sample in this rank's part of `samples`.

    A recipe that has its own packs makes them with `prepare`, and scores them with `pack_losses`.
    """
    model.eval()
    opts = prompter.opts

    scored = list(map(prompter.to_score, samples))
    results: dict[int, Result] = {}
    rows = math.ceil(len(samples) / world_size())
    share = 0.5 if opts.max_new_tokens else 1  # of the progress, for the losses and for the answers

    def after_their_losses(bar: Bar) -> Iterator[Batch]:
        for batch in prompter.eval_batches(scored, prepare, has_bar=False):
            count = len({row.sample.index for row in batch.rows})  # DPO has two rows for each
            with model.cache.one_batch():  # keeps the features until the prompts are prefilled
                for pack in bar.over(batch.packs, count * share):
                    with devices.inference(opts):
                        losses = (pack_losses or token_losses)(model, pack.to(opts.device))
                    for result in scoring.results(pack, losses):
                        results.setdefault(result.sample.index, result)  # DPO: keep the chosen one
                yield batch

    skipped = []
    with Bar("evaluating row", rows) as bar:
        batches = after_their_losses(bar)
        for answered in answer_batches(model, prompter, batches, rows, token_losses, bar, share):
            skipped += answered.skipped
            for index, reply in answered.replies.items():
                results[index] = results[index]._replace(prediction=reply)
    sharding.wait_for_others()
    return Evaluation(list(results.values()), skipped, {})
