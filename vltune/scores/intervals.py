"""95% confidence intervals of scores and of paired differences. docs/evaluation.md has the method.

Rows about one image are not independent, so the sample size is the number of *groups*: of images,
or of the values of --split-by. Standard errors come from a bootstrap over those groups.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from vltune.scores.metrics import Mean, Scorer

RESAMPLES = 1000
FEWEST_GROUPS = 10  # with fewer, only Wilson's interval is known to cover
Z = 1.959964
WRONG_ANSWER = 3.0  # a typical loss per token of a short answer that is confidently wrong
FROM_0_TO_1 = ("bleu4", "map", "auc", "cer")  # besides the means of values in that range
POSITIVE = ("loss", "cider")

Interval = list[float]  # [low, high]


class Groups:
    """Which rows are resampled together."""

    def __init__(self, names: Sequence[object]) -> None:
        numbers: dict[object, int] = {}
        self.of_rows = np.array([numbers.setdefault(name, len(numbers)) for name in names])
        self.count = len(numbers)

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
            times = np.bincount(drawn, minlength=self.count).astype(float)
            values.append(scorer(times[self.of_rows]))

        finite = [value for value in values if math.isfinite(value)]
        if len(finite) < RESAMPLES / 2:
            return math.nan
        return float(np.std(finite)) * math.sqrt(self.count / (self.count - 1))


def student_t(n: float) -> float:
    """The 97.5% quantile for a sample of n, by the Cornish-Fisher expansion."""
    freedom = max(n - 1, 1)
    return Z + (Z**3 + Z) / (4 * freedom) + (5 * Z**5 + 16 * Z**3 + 3 * Z) / (96 * freedom**2)


def wilson(accuracy: float, n: float) -> Interval:
    centre = accuracy * n + Z**2 / 2
    margin = Z * math.sqrt(accuracy * (1 - accuracy) * n + Z**2 / 4)
    return [(centre - margin) / (n + Z**2), (centre + margin) / (n + Z**2)]


def with_extremes(value: float, error: float, n: float, low: float, high: float) -> Interval:
    """Student's t interval, as if the sample had two more groups, which score `low` and `high`.

    A small sample often has none of the rare failures. This allows for them, as Agresti and
    Coull's interval does for a proportion, and so it never has zero width.
    """
    centre = (n * value + low + high) / (n + 2)
    squares = n * (n - 1) * error**2 + n * (value - centre) ** 2
    squares += (low - centre) ** 2 + (high - centre) ** 2
    margin = student_t(n) * math.sqrt(squares / ((n + 2) * (n + 1)))
    return [min(value, centre - margin), max(value, centre + margin)]


def is_right_or_wrong(scorer: Scorer) -> bool:
    return isinstance(scorer, Mean) and bool(np.isin(scorer.values, (0, 1)).all())


def is_from_0_to_1(name: str, scorer: Scorer) -> bool:
    if isinstance(scorer, Mean) and name not in POSITIVE:
        return bool(((scorer.values >= 0) & (scorer.values <= 1)).all())
    return name in FROM_0_TO_1


def of_a_score(name: str, scorer: Scorer, groups: Groups) -> Interval | None:
    """None where no interval is known to cover."""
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
    if name not in POSITIVE or value <= 0:
        return [value - margin, value + margin]

    # These are skewed, and a small sample tends to lack their largest values.
    low = value * math.exp(-margin / value)
    high = value * math.exp((1 + 10 / n) * margin / value)
    if name == "loss":  # up to 3 rows in n may be wrong although none of these is
        high = max(high, value + 3 / n * WRONG_ANSWER)
    return [low, high]


def of_a_difference(name: str, ours: Scorer, theirs: Scorer, groups: Groups) -> Interval | None:
    """Of two scores on the same rows. Both get the same resamples, so what they share cancels."""

    def difference(times: np.ndarray) -> float:
        return ours(times) - theirs(times)

    if groups.count < FEWEST_GROUPS:
        return None
    value = difference(np.ones(len(groups.of_rows)))
    error = groups.standard_error(difference)
    n = groups.effective_count(ours)

    # One more group is taken to gain, and one to lose. For accuracies that is Bonett and Price's.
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
    """For metrics.json: the number of groups as `images`, and the `intervals` that there are."""
    found = {name: of_a_score(name, scorer, groups) for name, scorer in scorers.items()}
    return {"images": groups.count, "intervals": {k: v for k, v in found.items() if v}}


def in_digits(value: float, interval: Interval | None, sign: str = "") -> str:
    """A score with its interval: two decimals, or more if the interval is narrow."""
    if interval is None:
        return f"{value:{sign}.3f}"
    low, high = interval
    digits = min(4, max(2, math.ceil(-math.log10(max(high - low, 1e-9) / 4))))
    return f"{value:{sign}.{digits}f} ({low:{sign}.{digits}f} to {high:{sign}.{digits}f})"


def in_a_line(scores: dict[str, float], found: dict[str, Any]) -> str:
    """`found` is what `of_scores` gave."""
    known = found["intervals"]
    return ", ".join(
        f"{name} {in_digits(value, known.get(name))}" for name, value in scores.items()
    )
