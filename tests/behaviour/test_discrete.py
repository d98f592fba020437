"""Discrete actions stay discrete, and sound observations raise no alert."""

import numpy as np
import pytest

from tests.behaviour.plants import ease, episode, hold, trained


def test_each_large_state_gets_exactly_its_own_action():
    episodes = [{"state": hold([10_000 + n % 3], 20), "action": hold([n % 3], 20)} for n in range(30)]
    agent = trained(episodes, steps=200).agent(0)
    for choice in (0, 1, 2, 0, 2):  # with no reset between them
        actions = [agent.act({"state": [10_000 + choice]})[0] for _ in range(12)]
        assert actions[-4:] == [choice] * 4
        assert set(actions) <= {0, 1, 2}
        assert "units" not in [alert.kind for alert in agent.alerts]


def test_integer_actions_are_integers_and_nothing_between_two_of_them_is_sent():
    random, choices = np.random.default_rng(0), np.array([3, 0, 4, 1, 2])
    times = [np.linspace(0, 1, random.integers(150, 250), endpoint=False)[:, None] for _ in range(30)]
    agent = trained([{"phase": each, "action": choices[(5 * each).astype(int)]} for each in times]).agent(0)
    actions = np.array([agent.act({"phase": [phase]})[0] for phase in np.linspace(0, 1, 200, endpoint=False)])
    assert set(actions) == {0, 1, 2, 3, 4}
    assert np.mean(actions == choices.repeat(40)) > 0.9


@pytest.mark.parametrize(
    ("open", "on_object", "on_nothing"), [([100.0], [40.0], [0.3]), ([0.04, -0.04], [0.015, -0.015], [5e-4, -5e-4])]
)
def test_a_gripper_that_closes_on_nothing_is_not_taken_for_radians(open, on_object, on_nothing):
    random, home, episodes = np.random.default_rng(0), np.array([0.2, 0.2, 0.2]), []
    for _ in range(10):
        path = ease(home, random.uniform(60, 90, 3), 60)
        episodes.append(episode(path, home, fingers=np.vstack([hold(open, 40), ease(np.array(open), on_object, 20)])))
    agent = trained(episodes, steps=2).agent(0, strict=True)
    agent.act({"state": np.zeros(3), "fingers": open})
    for joints in episodes[0]["state"][15:50]:
        agent.act({"state": joints, "fingers": on_nothing})
        assert agent.alerts == []
