"""The benchmarks' own definitions of a good answer. docs/evaluation.md has worked cases."""

import json
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from vltune.errors import require

# A score of a whole set, from how often each of its rows counts. All ones give the score itself,
# and rows that are drawn again at random show how far it could be off.
Scorer = Callable[[np.ndarray], float]


def ratio(amounts: Sequence[float], sizes: Sequence[float]) -> Scorer:
    """The sum of some amounts over that of their sizes. With sizes of 1, that is their mean."""
    above, below = np.array(amounts, dtype=float), np.array(sizes, dtype=float)
    return lambda times: float(times @ above / (times @ below)) if times @ below else math.nan


class Mean:
    """The mean of a value that some of the rows have, by their places."""

    def __init__(self, values: dict[int, float]) -> None:
        self.places = np.array(list(values), dtype=int)
        self.values = np.array(list(values.values()), dtype=float)

    def __call__(self, times: np.ndarray) -> float:
        counts = times[self.places]
        return float(counts @ self.values / counts.sum()) if counts.any() else math.nan


def composed(text: str) -> str:
    """Tokenizers may compose accents, so all text is compared in one Unicode form."""
    return unicodedata.normalize("NFC", text)


# Thai, Lao, Burmese, Khmer, Japanese and Chinese, which are written without spaces.
UNSPACED = re.compile(
    "([\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff])"
)

# -------------------------------------------------------------------------------------------- VQAv2

VQA_MARKS = ';/[]"{}()=+\\_-><@`,?!'
NUMBER_WORDS = "zero one two three four five six seven eight nine ten"
DIGITS = {word: str(value) for value, word in enumerate(NUMBER_WORDS.split())} | {"none": "0"}

# A contraction, less its apostrophes. Those that would be another word (its, well) are not here.
CONTRACTION = re.compile(
    r"\w+nt(ve)?|(could|should|would|might|must|not|we|shed|wed)ve|he(d|s|dve)|it(d|ll|dve)"
    r"|(how|that|there|they|what|when|where|who|why|you|yall|some(body|one|thing))(d|ll|s|re|ve|dve)"
    r"|oclock|maam|yall|twas"
)


def vqa_words(text: str) -> list[str]:
    """An answer up to case, punctuation, articles, number words and missing apostrophes."""
    text = text.replace("\n", " ").replace("\t", " ").strip()

    # A mark vanishes if it touches a space somewhere, or in a text like 1,000. Else it parts words.
    has_thousands = re.search(r"\d,\d", text)
    cleaned = text
    for mark in VQA_MARKS:
        vanishes = has_thousands or f"{mark} " in text or f" {mark}" in text
        cleaned = cleaned.replace(mark, "" if vanishes else " ")
    cleaned = re.sub(r"\.(?!\d)", "", cleaned)

    found = []
    for word in cleaned.lower().split():
        bare = word.replace("'", "")
        if CONTRACTION.fullmatch(bare):
            found.append(bare)
        elif word not in ("a", "an", "the"):
            found.append(DIGITS.get(word, word))
    return found


def vqa(prediction: str, references: list[str]) -> float:
    """Three annotators who agree make an answer right. Each of them is left out in turn."""
    answer = vqa_words(prediction)
    agrees = [vqa_words(reference) == answer for reference in references]
    credits = [min(1, (sum(agrees) - left_out) / 3) for left_out in agrees]
    return sum(credits) / len(credits)


# ------------------------------------------------------------------------------- DocVQA and ChartQA


def places_of(items: Sequence[Any]) -> dict[Any, int]:
    """For each item, a number whose bits are set where it stands."""
    places: dict[Any, int] = defaultdict(int)
    for place, item in enumerate(items):
        places[item] |= 1 << place
    return places


def edit_distance(a: str, b: str) -> int:
    """Myers' method. A column of the usual table is two numbers: where it rises, and falls."""
    places, everywhere = places_of(a), (1 << len(a)) - 1
    rises, falls = everywhere, 0
    for letter in b:
        equal = places[letter] | falls
        diagonal = (((equal & rises) + rises) ^ rises) | equal  # where a cell equals its diagonal
        grew = (falls | ~(diagonal | rises)) << 1 | 1  # against the column before
        shrank = (rises & diagonal) << 1
        rises = (shrank | ~(diagonal | grew)) & everywhere
        falls = grew & diagonal & everywhere
    return len(b) + rises.bit_count() - falls.bit_count()


def anls(prediction: str, references: list[str]) -> float:
    """One less the fraction of letters to edit, or 0 if that is more than half of them."""
    answer = " ".join(prediction.lower().split())
    best = 0.0
    for reference in references:
        truth = " ".join(reference.lower().split())
        distance = edit_distance(answer, truth) / max(1, len(answer), len(truth))
        if distance <= 0.5:
            best = max(best, 1 - distance)
    return best


def character_edits(prediction: str, references: list[str]) -> tuple[int, int]:
    """For the error rate: the edits to the nearest reference, and its length."""
    truths = [reference.strip() for reference in references]
    return min((edit_distance(prediction.strip(), truth), len(truth)) for truth in truths)


def as_number(text: str) -> float | None:
    try:
        return float(text.rstrip("%")) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return None


def is_close(answer: str, truth: str) -> bool:
    given, wanted = as_number(answer), as_number(truth)
    if given is None or not wanted:  # as in the benchmark's code, a 0 has to match as text
        return answer.lower() == truth.lower()
    return abs(given - wanted) / abs(wanted) <= 0.05


def relaxed(prediction: str, references: list[str]) -> float:
    """A number may be 5% off. Any other answer has to match, up to case and a last full stop."""
    answer, *truths = (text.strip().rstrip(".。 ") for text in (prediction, *references))
    return float(any(is_close(answer, truth) for truth in truths))


# --------------------------------------------------------------------------------------------- JSON

WRAPPERS = (("```", "```"), ("<tool_call>", "</tool_call>"))
INVALID = object()


def parsed(text: str) -> Any:
    """The JSON that a text is, or that it has in a Markdown fence or as a tool call."""
    inside = [text.partition(start)[2].partition(end)[0] for start, end in WRAPPERS]
    for candidate in (text, *(re.sub(r"^(?i:json\w*|[a-z]+\n)", "", own) for own in inside)):
        with suppress(ValueError, RecursionError):
            return json.loads(candidate)
    return INVALID


def field_count(value: Any) -> int:
    if isinstance(value, dict | list) and value:
        return sum(map(field_count, value.values() if isinstance(value, dict) else value))
    return 1


def as_field(value: Any) -> object:
    """A number equals the same digits in quotes. true, false and null equal no text."""
    if value is None or isinstance(value, bool):
        return (value,)
    is_whole = isinstance(value, float) and value.is_integer()
    return composed(str(int(value) if is_whole else value)).strip()


def paired(scores: np.ndarray) -> list[tuple[int, int]]:
    """Pair the rows of a table with its columns, the best pairs first."""
    pairs: dict[int, int] = {}
    taken = set()
    for place in np.argsort(-scores, axis=None, kind="stable").tolist():
        row, column = divmod(place, scores.shape[1])
        if row not in pairs and column not in taken:
            pairs[row] = column
            taken.add(column)
            if len(pairs) == min(scores.shape):
                break
    return list(pairs.items())


def equal_fields(ours: Any, theirs: Any) -> int:
    """How many values two documents share, each under the same keys and in the same item."""
    if isinstance(ours, dict) and isinstance(theirs, dict) and ours and theirs:
        ours, theirs = ({composed(key): item for key, item in d.items()} for d in (ours, theirs))
        return sum(equal_fields(ours[key], theirs[key]) for key in ours.keys() & theirs.keys())
    if not (isinstance(ours, list) and isinstance(theirs, list) and ours and theirs):
        return int(
            as_field(ours) == as_field(theirs) and field_count(ours) == field_count(theirs) == 1
        )

    if all(isinstance(item, int | float) for item in theirs):  # as in a box, their order counts
        return sum(map(equal_fields, ours, theirs))
    shared = np.array([[equal_fields(a, b) for b in theirs] for a in ours])
    sizes = np.add.outer(list(map(field_count, ours)), list(map(field_count, theirs)))
    return int(sum(shared[pair] for pair in paired(shared / sizes)))


def json_f1(prediction: str, references: list[str]) -> float:
    """The F1 of an answer's fields."""
    ours, best = parsed(prediction), 0.0
    for theirs in map(parsed, references):
        if INVALID not in (ours, theirs):
            with suppress(RecursionError):
                size = field_count(ours) + field_count(theirs)
                best = max(best, 2 * equal_fields(ours, theirs) / size)
    return best


# ----------------------------------------------------------------------------------------- captions

INSIDE_A_WORD = re.compile(r"(?<=\w)[-./'](?=\w)|(?<=\d)[,:](?=\d)")
CLITIC = re.compile(r"(n't|'(?:s|re|ve|ll|d|m))\b")


def caption_words(text: str) -> str:
    """Lower case and no punctuation. As in the Treebank, `two-lane` is one word and `it's` two."""
    text = composed(text).lower().replace("’", "'")
    kept = ""
    for place, letter in enumerate(text):
        is_letter = unicodedata.category(letter)[0] in "LMN"
        kept += letter if is_letter or INSIDE_A_WORD.match(text, place) else " "
    kept = CLITIC.sub(r" \1", kept)
    return " ".join(UNSPACED.sub(r" \1 ", kept).split())


def cider(predictions: list[str], references: list[list[str]]) -> Scorer:
    """CIDEr-D, with one prediction and several captions for each image, as `caption_words`."""
    scorer = require("pycocoevalcap", "pycocoevalcap.cider.cider").Cider()
    ours = {number: [text] for number, text in enumerate(predictions)}
    _, of_each = scorer.compute_score(dict(enumerate(references)), ours)
    return ratio(of_each, [1] * len(of_each))


def bleu4(predictions: list[str], references: list[list[str]]) -> Scorer:
    """BLEU-4 of the same. The library counts each image's matches, and they are summed here."""
    scorer = require("pycocoevalcap", "pycocoevalcap.bleu.bleu_scorer").BleuScorer(n=4)
    for pair in zip(predictions, references, strict=True):
        scorer += pair
    rows = []
    for own in scorer.ctest:
        _, nearest = min((abs(length - own["testlen"]), length) for length in own["reflen"])
        rows.append([*own["correct"], *own["guess"], own["testlen"], nearest])
    counts = np.array(rows)

    def score(times: np.ndarray) -> float:
        sums = times @ counts
        precisions = (sums[:4] + 1e-15) / (sums[4:8] + 1e-9)
        brevity = min(1, math.exp(1 - sums[9] / max(sums[8], 1e-9)))
        return float(precisions.prod() ** 0.25 * brevity)

    return score


# ------------------------------------------------------------------------------------------- labels


def area_under_curve(chances: Sequence[float], is_positive: Sequence[bool]) -> Scorer:
    """How often a positive row is given more than a negative one. A tie counts half."""
    _, ranks = np.unique(chances, return_inverse=True)
    positive = np.array(is_positive)

    def score(times: np.ndarray) -> float:
        positives = np.bincount(ranks, times * positive)
        negatives = np.bincount(ranks, times * ~positive)
        pairs = positives.sum() * negatives.sum()
        return (
            float(positives @ (negatives.cumsum() - negatives / 2) / pairs) if pairs else math.nan
        )

    return score
