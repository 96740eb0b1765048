"""95% confidence intervals of scores and of paired differences. docs/evaluation.md has the method.

Rows about one image are not independent, so the sample size is the number of *groups*: of images,
or of the values of --split-by. Standard errors come from a bootstrap over those groups.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from vltune.scores.metrics import Mean, Scorer, lower_is_better

RESAMPLES = 1000
FEWEST_GROUPS = 10  # with fewer, only the Wilson interval is known to have 95% coverage
Z = 1.959964
WRONG_ANSWER = 3.0  # a typical loss per token of a short answer that is confidently wrong
FROM_0_TO_1 = ("bleu4", "map", "auc", "cer")  # besides means of per-row values in [0, 1]

Interval = list[float]  # [low, high]


class Groups:
    """The clusters of rows that the bootstrap resamples together."""

    def __init__(self, names: Sequence[object]) -> None:
        ids: dict[object, int] = {}
        self.of_rows = np.array([ids.setdefault(name, len(ids)) for name in names])
        self.count = len(ids)

    def effective_count(self, scorer: Scorer) -> float:
        """Kish's effective sample size, which is lower if a few groups have most of the rows."""
        rows = self.of_rows[scorer.places] if isinstance(scorer, Mean) else self.of_rows
        sizes = np.bincount(rows).astype(float)
        return sizes.sum() ** 2 / (sizes**2).sum()

    def standard_error(self, scorer: Scorer) -> float:
        generator = np.random.default_rng(0)
        values = []
        for _ in range(RESAMPLES):
            drawn = generator.integers(self.count, size=self.count)
            weights = np.bincount(drawn, minlength=self.count).astype(float)
            values.append(scorer(weights[self.of_rows]))

        finite = [value for value in values if math.isfinite(value)]
        if len(finite) < RESAMPLES / 2:
            return math.nan
        return float(np.std(finite)) * math.sqrt(self.count / (self.count - 1))


def student_t(n: float) -> float:
    """Approximate Student's t 97.5% quantile for sample size n (Cornish-Fisher expansion)."""
    df = max(n - 1, 1)
    return Z + (Z**3 + Z) / (4 * df) + (5 * Z**5 + 16 * Z**3 + 3 * Z) / (96 * df**2)


def wilson(accuracy: float, n: float) -> Interval:
    centre = accuracy * n + Z**2 / 2
    margin = Z * math.sqrt(accuracy * (1 - accuracy) * n + Z**2 / 4)
    return [(centre - margin) / (n + Z**2), (centre + margin) / (n + Z**2)]


def with_extremes(value: float, error: float, n: float, low: float, high: float) -> Interval:
    """Student's t interval, as if the sample had two more groups, which score `low` and `high`.

    A small sample often misses rare failures. These pseudo-observations allow for them, as in the
    Agresti-Coull interval for a proportion, so the interval never has zero width.
    """
    centre = (n * value + low + high) / (n + 2)
    squares = n * (n - 1) * error**2 + n * (value - centre) ** 2
    squares += (low - centre) ** 2 + (high - centre) ** 2
    margin = student_t(n) * math.sqrt(squares / ((n + 2) * (n + 1)))
    return [min(value, centre - margin), max(value, centre + margin)]


def is_right_or_wrong(scorer: Scorer) -> bool:
    return isinstance(scorer, Mean) and bool(np.isin(scorer.values, (0, 1)).all())


def is_skewed(name: str) -> bool:
    """Whether a score is positive and has no upper bound, as a loss or a regression error."""
    return name == "cider" or (lower_is_better(name) and name not in FROM_0_TO_1)


def is_from_0_to_1(name: str, scorer: Scorer) -> bool:
    if isinstance(scorer, Mean) and not is_skewed(name):
        return bool(((scorer.values >= 0) & (scorer.values <= 1)).all())
    return name in FROM_0_TO_1


def of_a_score(name: str, scorer: Scorer, groups: Groups) -> Interval | None:
    """Return a score's confidence interval, or None where none is known to have 95% coverage."""
    value = scorer(np.ones(len(groups.of_rows)))
    if not math.isfinite(value):
        return None
    n = groups.effective_count(scorer)
    if is_right_or_wrong(scorer):
        low, high = wilson(value, n)
        return [max(0.0, min(low, value)), min(1.0, max(high, value))]
    if groups.count < FEWEST_GROUPS or getattr(scorer, "is_biased", False):
        return None

    error = groups.standard_error(scorer)
    if is_from_0_to_1(name, scorer) and math.isfinite(error):
        low, high = with_extremes(value, error, n, 0, 1)
        return [max(0.0, low), high if name == "cer" else min(1.0, high)]
    if not error > 1e-9 * abs(value):
        return None

    margin = student_t(n) * error
    if not is_skewed(name) or value <= 0:
        return [value - margin, value + margin]

    # These metrics are right-skewed, and a small sample tends to miss their largest values.
    low = value * math.exp(-margin / value)
    high = value * math.exp((1 + 10 / n) * margin / value)
    if name == "loss":  # rule of three: up to 3 in n rows may be wrong even if none was seen
        high = max(high, value + 3 / n * WRONG_ANSWER)
    return [low, high]


def of_a_difference(name: str, ours: Scorer, theirs: Scorer, groups: Groups) -> Interval | None:
    """Return the confidence interval of a difference on the same rows, by a paired bootstrap."""

    def difference(weights: np.ndarray) -> float:
        return ours(weights) - theirs(weights)

    if groups.count < FEWEST_GROUPS:
        return None
    value = difference(np.ones(len(groups.of_rows)))
    error = groups.standard_error(difference)
    n = groups.effective_count(ours)

    # Add a pseudo-group that gains and one that loses. For accuracies, this is Bonett-Price.
    is_bounded = is_from_0_to_1(name, ours) and is_from_0_to_1(name, theirs)
    if is_right_or_wrong(ours) and is_right_or_wrong(theirs):
        change = 1.0
    elif is_bounded:
        change = 0.5
    else:
        error *= 1 + 10 / n  # for skew
        change = abs(value) + error
    if not (math.isfinite(value + error) and change > 1e-6):
        return None

    low, high = with_extremes(value, error, n, -change, change)
    if is_bounded and name != "cer":
        return [max(low, -1.0), min(high, 1.0)]
    return [low, high]


def of_scores(scorers: dict[str, Scorer], groups: Groups) -> dict[str, Any]:
    """Return metrics.json's `images` (the number of groups) and `intervals` entries."""
    cis = {name: of_a_score(name, scorer, groups) for name, scorer in scorers.items()}
    return {"images": groups.count, "intervals": {k: v for k, v in cis.items() if v}}


def in_digits(value: float, interval: Interval | None, sign: str = "") -> str:
    """Format a score and its interval with two decimals, or more if the interval is narrow."""
    if interval is None:
        return f"{value:{sign}.3f}"
    low, high = interval
    digits = min(4, max(2, math.ceil(-math.log10(max(high - low, 1e-9) / 4))))
    return f"{value:{sign}.{digits}f} ({low:{sign}.{digits}f} to {high:{sign}.{digits}f})"


def in_a_line(scores: dict[str, float], found: dict[str, Any]) -> str:
    """Format all scores on one line. `found` is the result of `of_scores`."""
    known = found["intervals"]
    return ", ".join(
        f"{name} {in_digits(value, known.get(name))}" for name, value in scores.items()
    )
