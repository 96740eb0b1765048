"""What a run's table means, from paired differences between its evaluations of the same rows."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from vltune.data.samples import Sample
from vltune.files import read_log
from vltune.options import Options
from vltune.run.summary import BEFORE, CONTROL
from vltune.scores import doubt, scoring
from vltune.scores.scoring import Record

FEWEST_IMAGES = 10  # with fewer, a bootstrap's intervals are far too narrow
LEAST_GAIN = 0.01  # of a score. One that is surely better, but by less, is the same to a user


class Conclusion(NamedTuple):
    sentences: list[str]
    is_of_use: bool  # whether the weights are worth an export


def is_gain(name: str, score: float, other: float) -> bool:
    gain = other - score if scoring.lower_is_better(name) else score - other
    return gain > LEAST_GAIN * abs(other)


def same_rows(a: list[Record], b: list[Record]) -> tuple[list[Record], list[Record]]:
    """A row may have been skipped in one evaluation alone."""

    def key(record: Record) -> tuple[object, ...]:
        return record["file"], record["row"], record["prompt"], record["reference"]

    of_b = {key(record): record for record in b}
    a = [record for record in a if key(record) in of_b]
    return a, [of_b[key(record)] for record in a]


def surely_better(ours: list[Record], other: Path, names: list[str], opts: Options) -> list[str]:
    """Those of some scores in which these answers beat those in another folder."""
    ours, theirs = same_rows(ours, read_log(other / "predictions.jsonl"))
    if not ours:
        return []
    scorers = [scoring.of_an_evaluation(records, opts) for records in (ours, theirs)]
    values = [scoring.values_of(own, len(ours)) for own in scorers]

    better = []
    for name in [name for name in names if name in values[0] and name in values[1]]:
        low, high = doubt.difference(scorers[0][name], scorers[1][name], ours)
        is_sure = high < 0 if scoring.lower_is_better(name) else low > 0
        if is_sure and is_gain(name, values[0][name], values[1][name]):
            better.append(name)
    return better


def against_the_commonest(records: list[Record], train: Sequence[Sample]) -> list[str]:
    answers = Counter(scoring.plain(sample.turns[-1].content) for sample in train)
    ((commonest, _),) = answers.most_common(1)
    always = [record | {"prediction": commonest} for record in records]
    ours, theirs = (scoring.score_all(own, []).get("exact_match", 0) for own in (records, always))
    if theirs < 0.1 or ours > theirs:  # among free answers none is common
        return []
    return [f"It does no better than always answering {commonest[:60]!r}, which gets {theirs:.0%}."]


def conclude(opts: Options, weights: Path, train: Sequence[Sample], has_gained: bool) -> Conclusion:
    """Of a run's last weights or of its best. `has_gained` goes by the scores alone."""
    run, records = Path(opts.out), read_log(weights / "predictions.jsonl")
    images = len(set(map(scoring.subject_of, records)))
    if images < FEWEST_IMAGES:
        cure = "give more, as --val-data or by a higher --val-fraction"
        sentences = [f"Validation has too few images ({images}) to tell if this worked; {cure}."]
        if not has_gained:
            sentences.append("Nothing was gained on those.")
        return Conclusion(sentences, has_gained)

    # The score that the user asked for, and the loss, which tells small differences apart.
    asked = [name for name in scoring.chosen(opts) if name not in opts.own_scores]
    names = list(dict.fromkeys([*asked[:1], "loss"]))

    # A recipe's own score has no rows to pair, and a run of an earlier format kept none.
    better = names if has_gained else []
    if opts.objective == "supervised" and (run / BEFORE).exists():
        better = surely_better(records, run / BEFORE, names, opts)
    if not better:
        cure = "try another --lr or more --epochs, and look at the rows with --mode check"
        return Conclusion([f"Nothing was gained beyond chance; {cure}."], False)
    sentences = ["Training helped."]
    if names[0] not in better:
        sentences = [f"Training lowered the loss, but {names[0]} is not surely better."]

    if weights == run and (run / CONTROL).exists():
        if surely_better(records, run / CONTROL, names, opts):
            sentences.append("The model uses the image.")
        else:
            sentences.append("With wrong images it does as well, so it may go by the text alone.")
    if opts.max_new_tokens:
        sentences += against_the_commonest(records, train)
    return Conclusion(sentences, True)
