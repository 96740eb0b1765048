"""How far a score could be off. Rows about one image are alike, so it is images that are drawn."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from vltune.scores.metrics import Scorer
from vltune.scores.scoring import Record, subject_of

DRAWS = 1000

Interval = list[float]  # [low, high]


def intervals(scorers: dict[str, Scorer], records: Sequence[Record]) -> dict[str, Any]:
    """For metrics.json: the number of `images`, and each score's 95% interval by the bootstrap."""
    subjects, image_of = np.unique(list(map(subject_of, records)), return_inverse=True)
    count = len(subjects)
    generator = np.random.default_rng(0)

    drawn: dict[str, list[float]] = {name: [] for name in scorers}
    for _ in range(DRAWS):
        times = np.bincount(generator.integers(count, size=count), minlength=count)
        of_rows = times[image_of].astype(float)
        for name, scorer in scorers.items():
            if math.isfinite(value := scorer(of_rows)):
                drawn[name].append(value)

    found = {name: np.percentile(own, [2.5, 97.5]).tolist() for name, own in drawn.items() if own}
    return {"images": count, "intervals": found}


def difference(a: Scorer, b: Scorer, records: Sequence[Record]) -> Interval:
    """Of a's score less b's on the same rows. In the same draws, what they share cancels."""
    found = intervals({"gain": lambda times: a(times) - b(times)}, records)
    return found["intervals"].get("gain", [math.nan, math.nan])


def in_digits(value: float, interval: Interval | None) -> str:
    """A score with its interval, down to the first digit that the interval leaves open."""
    if interval is None:
        return f"{value:.3f}"
    low, high = interval
    digits = 2
    if high - low > 1e-9:
        digits = min(4, max(1, math.ceil(-math.log10((high - low) / 4))))
    return f"{value:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def in_a_line(scores: dict[str, float], found: dict[str, Any]) -> str:
    """`found` is what `intervals` gave."""
    own = found["intervals"]
    return ", ".join(f"{name} {in_digits(value, own.get(name))}" for name, value in scores.items())
