"""What the metrics have in common: scorers that take row weights, and helpers for text."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

# Computes a dataset-level score from a weight for each row. Weights of 1 give the score itself,
# and the counts of a bootstrap resample give one replicate for its confidence interval.
Scorer = Callable[[np.ndarray], float]


def ratio(amounts: Sequence[float], sizes: Sequence[float]) -> Scorer:
    """Return a scorer of sum(amounts) / sum(sizes). With sizes of 1, that is the mean."""
    a, b = np.array(amounts, dtype=float), np.array(sizes, dtype=float)
    return lambda weights: float(weights @ a / (weights @ b)) if weights @ b else math.nan


class Mean:
    """A scorer of the mean of per-row values, keyed by row index since some rows have none."""

    def __init__(self, values: dict[int, float]) -> None:
        self.places = np.array(list(values), dtype=int)
        self.values = np.array(list(values.values()), dtype=float)

    def __call__(self, weights: np.ndarray) -> float:
        counts = weights[self.places]
        return float(counts @ self.values / counts.sum()) if counts.any() else math.nan


def composed(text: str) -> str:
    """Normalize to Unicode NFC before comparing text, since tokenizers may compose accents."""
    return unicodedata.normalize("NFC", text)


def paired(scores: np.ndarray) -> list[tuple[int, int]]:
    """Greedily match the rows of a score matrix to its columns, highest score first."""
    pairs: dict[int, int] = {}
    taken = set()
    for flat_index in np.argsort(-scores, axis=None, kind="stable").tolist():
        row, column = divmod(flat_index, scores.shape[1])
        if row not in pairs and column not in taken:
            pairs[row] = column
            taken.add(column)
            if len(pairs) == min(scores.shape):
                break
    return list(pairs.items())


# Thai, Lao, Burmese, Khmer, Japanese and Chinese, which are written without spaces.
UNSPACED = re.compile(
    "([\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff])"
)


def places_of(items: Sequence[Any]) -> dict[Any, int]:
    """Map each item to a bitmask of the positions at which it occurs."""
    masks: dict[Any, int] = defaultdict(int)
    for position, item in enumerate(items):
        masks[item] |= 1 << position
    return masks


def area_under_curve(probabilities: Sequence[float], is_positive: Sequence[bool]) -> Scorer:
    """ROC AUC: how often a positive row outranks a negative one. A tie counts as half."""
    _, ranks = np.unique(probabilities, return_inverse=True)
    positive = np.array(is_positive)

    def score(weights: np.ndarray) -> float:
        positives = np.bincount(ranks, weights * positive)
        negatives = np.bincount(ranks, weights * ~positive)
        pairs = positives.sum() * negatives.sum()
        return (
            float(positives @ (negatives.cumsum() - negatives / 2) / pairs) if pairs else math.nan
        )

    return score


def lower_is_better(name: str) -> bool:
    return name.rpartition("_")[2] in ("loss", "cer", "mse", "rmse", "mae")
