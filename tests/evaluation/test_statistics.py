import numpy as np
import pytest

from diffpolicy.evaluation.rollout import Episode
from diffpolicy.evaluation.statistics import bootstrap_mean, compare, success_rate


def episodes(successes):
    return [Episode(seed, float(success), success) for seed, success in enumerate(successes)]


@pytest.mark.parametrize(("successes", "low", "high"), [(0, 0, 0.0370), (50, 0.4038, 0.5962), (100, 0.9630, 1)])
def test_wilsons_interval(successes, low, high):
    estimate = success_rate([index < successes for index in range(100)])
    assert (estimate.low, estimate.high) == pytest.approx((low, high), abs=1e-4)


def test_the_bootstrap_agrees_with_the_normal_interval_on_normal_data():
    values = np.random.default_rng(0).normal(size=400)
    estimate = bootstrap_mean(values)
    assert estimate.high - estimate.low == pytest.approx(2 * 1.96 * values.std() / 20, rel=0.06)


@pytest.mark.parametrize(
    ("wins", "losses", "exact_p", "verdict"),
    [
        (0, 0, 1, "within noise"),
        (7, 3, 0.344, "within noise"),
        (9, 1, 0.0215, "first is"),
        (0, 12, 0.0005, "second is"),
    ],
)
def test_comparison_matches_mcnemars_exact_test(wins, losses, exact_p, verdict):
    first = episodes([True] * wins + [False] * losses + [True] * 50)
    second = episodes([False] * wins + [True] * losses + [True] * 50)
    difference = compare(first, second)["success"]
    assert difference.p_value == pytest.approx(exact_p, abs=0.02)
    assert verdict in difference.describe("+.1%")
