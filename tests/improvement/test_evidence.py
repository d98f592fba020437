import numpy as np
import pytest

from diffpolicy.improvement.evidence import MIN_TRIALS, Evidence


def outcomes(successes, trials):
    return [True] * successes + [False] * (trials - successes)


def adopted_share(source, candidate, trials):
    random = np.random.default_rng(0)
    draws = ([(random.random(trials) < rate).tolist() for rate in (source, candidate)] for _ in range(200))
    return np.mean([Evidence().add(*each) for each in draws])


@pytest.mark.parametrize("rate", [0.2, 0.5, 0.9])
def test_an_equal_candidate_is_seldom_adopted(rate):
    assert adopted_share(rate, rate, 40) < 0.06


@pytest.mark.parametrize("rate", [0.3, 0.6])
def test_the_trials_that_are_asked_for_show_half_the_failures(rate):
    more_of_source, of_candidate = Evidence([outcomes(round(10 * rate), 10)]).more_trials()
    assert more_of_source == of_candidate - 10
    assert 0.65 < adopted_share(rate, (1 + rate) / 2, of_candidate) < 0.9


def test_with_one_candidate_the_p_value_is_fishers():
    assert Evidence([outcomes(1, 4), outcomes(3, 4)]).p_value == pytest.approx(17 / 70, abs=0.02)


def test_nothing_is_adopted_without_trials_of_both():
    assert not Evidence().add([], outcomes(50, 50))
    assert not Evidence().add(outcomes(0, 50), outcomes(MIN_TRIALS - 1, MIN_TRIALS - 1))


def test_rounds_add_up_and_a_worse_candidate_does_not_replace_an_adopted_one():
    evidence = Evidence()
    rounds = [([], 17), ([], 19), ([], 15), (outcomes(25, 25), 20), ([], 23)]
    assert not evidence.add(outcomes(25, 50), [])
    assert [evidence.add(own, outcomes(wins, 25)) for own, wins in rounds] == [False, True, False, False, True]
    assert [len(each) for each in evidence.outcomes] == [50, 25, 50, 25, 25, 25]
