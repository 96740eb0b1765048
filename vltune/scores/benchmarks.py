"""Benchmark metrics, as their authors define them. docs/evaluation.md has worked examples."""

import math
import re
import unicodedata

import numpy as np

from vltune.errors import require
from vltune.scores.metrics import UNSPACED, Scorer, composed, places_of, ratio

# -------------------------------------------------------------------------------------------- VQAv2

VQA_MARKS = ';/[]"{}()=+\\_-><@`,?!'
NUMBER_WORDS = "zero one two three four five six seven eight nine ten"
DIGITS = {word: str(value) for value, word in enumerate(NUMBER_WORDS.split())} | {"none": "0"}

# Contractions without their apostrophes, except those that spell another word (its, well).
CONTRACTION = re.compile(
    r"\w+nt(ve)?|(could|should|would|might|must|not|we|shed|wed)ve|he(d|s|dve)|it(d|ll|dve)"
    r"|(how|that|there|they|what|when|where|who|why|you|yall|some(body|one|thing))(d|ll|s|re|ve|dve)"
    r"|oclock|maam|yall|twas"
)


def vqa_words(text: str) -> list[str]:
    """Normalize case, punctuation, articles, number words and apostrophes, as VQAv2 does."""
    text = text.replace("\n", " ").replace("\t", " ").strip()

    # A mark becomes a space, but is deleted if it touches one or the text has a number like 1,000.
    has_thousands = re.search(r"\d,\d", text)
    cleaned = text
    for mark in VQA_MARKS:
        is_deleted = has_thousands or f"{mark} " in text or f" {mark}" in text
        cleaned = cleaned.replace(mark, "" if is_deleted else " ")
    cleaned = re.sub(r"\.(?!\d)", "", cleaned)

    words = []
    for word in cleaned.lower().split():
        bare = word.replace("'", "")
        if CONTRACTION.fullmatch(bare):
            words.append(bare)
        elif word not in ("a", "an", "the"):
            words.append(DIGITS.get(word, word))
    return words


def vqa(prediction: str, references: list[str]) -> float:
    """VQA accuracy: min(1, agreeing annotators / 3), averaged over leaving each annotator out."""
    answer = vqa_words(prediction)
    agrees = [vqa_words(reference) == answer for reference in references]
    credits = [min(1, (sum(agrees) - left_out) / 3) for left_out in agrees]
    return sum(credits) / len(credits)


# ------------------------------------------------------------------------------- DocVQA and ChartQA


def edit_distance(a: str, b: str) -> int:
    """Levenshtein distance by Myers' bit-parallel algorithm, with a DP column as two bitmasks."""
    masks, all_ones = places_of(a), (1 << len(a)) - 1
    rises, falls = all_ones, 0
    for letter in b:
        equal = masks[letter] | falls
        diagonal = (((equal & rises) + rises) ^ rises) | equal  # where a cell equals its diagonal
        grew = (falls | ~(diagonal | rises)) << 1 | 1  # compared with the previous column
        shrank = (rises & diagonal) << 1
        rises = (shrank | ~(diagonal | grew)) & all_ones
        falls = grew & diagonal & all_ones
    return len(b) + rises.bit_count() - falls.bit_count()


def anls(prediction: str, references: list[str]) -> float:
    """ANLS: 1 minus the normalized edit distance, or 0 if that distance is above 0.5."""
    answer = " ".join(prediction.lower().split())
    best = 0.0
    for reference in references:
        truth = " ".join(reference.lower().split())
        distance = edit_distance(answer, truth) / max(1, len(answer), len(truth))
        if distance <= 0.5:
            best = max(best, 1 - distance)
    return best


def character_edits(prediction: str, references: list[str]) -> tuple[int, int]:
    """For CER, return the edit distance to the nearest reference, and that reference's length."""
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
    """Relaxed accuracy: numbers may be 5% off, and text must match up to case and a full stop."""
    answer, *truths = (text.strip().rstrip(".。 ") for text in (prediction, *references))
    return float(any(is_close(answer, truth) for truth in truths))


# ----------------------------------------------------------------------------------------- captions

INSIDE_A_WORD = re.compile(r"(?<=\w)[-./'](?=\w)|(?<=\d)[,:](?=\d)")
CLITIC = re.compile(r"(n't|'(?:s|re|ve|ll|d|m))\b")


def caption_words(text: str) -> str:
    """Lowercase and drop punctuation. As in Penn Treebank, `two-lane` is one word, `it's` two."""
    text = composed(text).lower().replace("’", "'")
    kept = ""
    for index, letter in enumerate(text):
        is_letter = unicodedata.category(letter)[0] in "LMN"
        kept += letter if is_letter or INSIDE_A_WORD.match(text, index) else " "
    kept = CLITIC.sub(r" \1", kept)
    return " ".join(UNSPACED.sub(r" \1 ", kept).split())


def cider(predictions: list[str], references: list[list[str]]) -> Scorer:
    """CIDEr-D of one prediction and several captions per image, normalized by `caption_words`."""
    scorer = require("pycocoevalcap", "pycocoevalcap.cider.cider").Cider()
    ours = {number: [text] for number, text in enumerate(predictions)}
    _, per_image = scorer.compute_score(dict(enumerate(references)), ours)
    return ratio(per_image, [1] * len(per_image))


def bleu4(predictions: list[str], references: list[list[str]]) -> Scorer:
    """Corpus BLEU-4 of the same inputs as `cider`, from pycocoevalcap's per-image counts."""
    scorer = require("pycocoevalcap", "pycocoevalcap.bleu.bleu_scorer").BleuScorer(n=4)
    for pair in zip(predictions, references, strict=True):
        scorer += pair
    rows = []
    for stats in scorer.ctest:
        _, nearest = min((abs(length - stats["testlen"]), length) for length in stats["reflen"])
        rows.append([*stats["correct"], *stats["guess"], stats["testlen"], nearest])
    counts = np.array(rows)

    def score(weights: np.ndarray) -> float:
        sums = weights @ counts
        precisions = (sums[:4] + 1e-15) / (sums[4:8] + 1e-9)
        brevity = min(1, math.exp(1 - sums[9] / max(sums[8], 1e-9)))
        return float(precisions.prod() ** 0.25 * brevity)

    return score
