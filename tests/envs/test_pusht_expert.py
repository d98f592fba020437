import numpy as np
import pytest
from gym_pusht.envs import PushTEnv

from diffpolicy.envs.pusht.expert import expert_action

MAX_STEPS = 300


def start_state(seed):
    random = np.random.RandomState(seed)
    return [*random.randint(50, 450, 2), *random.randint(100, 400, 2), random.randn() * 2 * np.pi - np.pi]


def succeeds_from(start):
    env = PushTEnv(obs_type="state")
    state, _ = env.reset(options={"reset_to_state": start})
    for _ in range(MAX_STEPS):
        state, _, success, _, _ = env.step(expert_action(state))
        if success:
            return True
    return False


def mirror(point):
    return 512 - point[::-1]


@pytest.fixture
def states():
    """Arbitrary states, including pushers inside the block and blocks inside the walls."""
    return np.random.default_rng(0).uniform(0, [512, 512, 512, 512, 2 * np.pi], (500, 5))


@pytest.mark.parametrize("seed", range(8))
def test_solves_the_task(seed):
    assert succeeds_from(start_state(seed))


@pytest.mark.parametrize("start", [[100, 100, 399, 399, 0], [400, 100, 100, 399, 2.5]])
def test_fetches_a_block_from_the_wall(start):
    assert succeeds_from(start)


def test_targets_stay_in_the_field(states):
    actions = np.array([expert_action(state) for state in states])
    assert actions.shape == (len(states), 2)
    assert np.all((actions >= 0) & (actions <= 512))


def test_depends_only_on_the_state(states):
    states.setflags(write=False)
    forwards = [expert_action(state) for state in states]
    backwards = [expert_action(state) for state in states[::-1]]
    np.testing.assert_array_equal(forwards, backwards[::-1])


def test_mirrored_state_gives_mirrored_action(states):
    for state in states:
        mirrored = np.array([*mirror(state[:2]), *mirror(state[2:4]), np.pi / 2 - state[4]])
        np.testing.assert_allclose(expert_action(mirrored), mirror(expert_action(state)), atol=1e-6)
