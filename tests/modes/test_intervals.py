"""The 95% confidence intervals cover the true score, also on few images."""

import math

import numpy as np
import pytest

from vltune.scores import detection, intervals
from vltune.scores.intervals import Groups
from vltune.scores.metrics import Mean, ratio

IMAGES = 20
TRIALS = 300


@pytest.fixture
def few_resamples(monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 60)


def mean_of(values):
    return Mean(dict(enumerate(map(float, values))))


def interval_of(name, values, groups=None):
    scorer = ratio(list(values), [1] * len(values)) if name == "loss" else mean_of(values)
    return intervals.of_a_score(name, scorer, Groups(groups or range(len(values))))


@pytest.mark.parametrize("accuracy", [0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98])
def test_an_accuracy_is_covered_on_twenty_images(accuracy):
    by_count = [interval_of("exact_match", np.arange(IMAGES) < k) for k in range(IMAGES + 1)]
    counts = np.random.default_rng(0).binomial(IMAGES, accuracy, size=5000)
    assert np.mean([by_count[k][0] <= accuracy <= by_count[k][1] for k in counts]) >= 0.9


def rarely(rng, rare, usual):
    return np.where(rng.random(IMAGES) < 0.05, rare, usual)


@pytest.mark.usefixtures("few_resamples")
@pytest.mark.parametrize(
    ("name", "draw", "truth"),
    [
        ("loss", lambda rng: rng.lognormal(0, 1, IMAGES), math.exp(0.5)),
        ("loss", lambda rng: rarely(rng, 4, rng.exponential(0.05, IMAGES)), 0.2475),
        ("rougeL", lambda rng: rng.beta(2, 3, IMAGES), 0.4),
        ("json", lambda rng: rarely(rng, 0.2, rng.uniform(0.98, 1, IMAGES)), 0.9505),
    ],
    ids=["skewed loss", "rare large loss", "partial scores", "rare failure"],
)
def test_other_scores_are_covered_on_twenty_images(name, draw, truth):
    rng = np.random.default_rng(0)
    found = [interval_of(name, draw(rng)) for _ in range(TRIALS)]
    assert np.mean([low <= truth <= high for low, high in found]) >= 0.9


@pytest.mark.usefixtures("few_resamples")
@pytest.mark.parametrize(("ours", "theirs"), [(0.5, 0.5), (0.75, 0.55), (1, 0.9), (0.98, 0.1)])
def test_a_difference_of_accuracies_is_covered_on_twenty_images(ours, theirs):
    rng = np.random.default_rng(0)
    covered = 0
    for _ in range(TRIALS):
        scorers = [mean_of(rng.random(IMAGES) < accuracy) for accuracy in (ours, theirs)]
        low, high = intervals.of_a_difference("exact_match", *scorers, Groups(range(IMAGES)))
        assert -1 <= low < high <= 1
        covered += low <= ours - theirs <= high
    assert covered >= 0.9 * TRIALS


def test_twenty_of_twenty_has_wilsons_interval():
    assert interval_of("exact_match", [1] * 20) == pytest.approx([0.8389, 1], abs=1e-4)


def test_more_rows_about_the_same_images_do_not_narrow_an_interval():
    alone = interval_of("exact_match", [1, 0] * 200)
    assert alone == pytest.approx([0.451, 0.549], abs=1e-3)
    assert interval_of("exact_match", [1, 0] * 1000, list(range(400)) * 5) == pytest.approx(alone)


@pytest.mark.parametrize("name", ["loss", "rougeL", "mine"])
@pytest.mark.parametrize("images", [1, 5, 20])
def test_no_interval_has_zero_width(name, images):
    found = interval_of(name, [0.7 if name == "rougeL" else 7.0] * images)
    assert found is None or found[1] - found[0] > 0.01


def test_map_has_no_interval_while_its_labels_have_few_images():
    def interval(labels):
        box = [[0, 0, 9, 9]]
        records = {}
        for image in range(40):
            label = [str(image % labels)]
            records[image] = {"boxes": box[: image % 3], "box_labels": label[: image % 3]}
            records[image] |= {"reference_boxes": box, "reference_box_labels": label}
        return intervals.of_a_score("map", detection.MeanAveragePrecision(records), Groups(records))

    assert interval(labels=2) and interval(labels=20) is None


def test_a_score_is_printed_with_at_least_two_decimals():
    assert intervals.in_digits(5 / 20, [0.112, 0.469]) == "0.25 (0.11 to 0.47)"
    assert intervals.in_digits(0.51234, [0.501, 0.524]) == "0.512 (0.501 to 0.524)"
