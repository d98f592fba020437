import numpy as np
import pytest

from diffpolicy.inspection.trials import sequential_test


def decisions(first, second, pairs, runs=400):
    random = np.random.default_rng(0)
    return [sequential_test(*(random.random((2, pairs)) < [[first], [second]]).tolist()) for _ in range(runs)]


@pytest.mark.parametrize("rate", [0.2, 0.5])
def test_looking_after_every_pair_seldom_parts_equal_policies(rate):
    assert np.mean([bool(each.better) for each in decisions(rate, rate, 200)]) <= 0.05


def test_a_better_policy_is_found_early():
    tests = decisions(0.3, 0.9, 60)
    assert {each.better for each in tests} <= {"second", None}
    assert np.median([each.pairs for each in tests]) < 20


def test_it_says_how_many_more_pairs_could_decide():
    assert (
        "0 after 6 pairs: neither is better yet, and at least 3 more"
        in sequential_test([1] * 9, [1] + [0] * 5).describe()
    )
    assert sequential_test([1] * 9, [0] * 9).describe().startswith("8 to 0 after 8 pairs: the first is better")
