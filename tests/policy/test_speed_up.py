import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from diffpolicy import UserError
from tests.helpers import random_obs
from tests.policies import POLICY, tiny_policy
from tests.recipe.recordings import arm_episodes, auto_trainer, following, velocity_episodes

LONG = POLICY | {"horizon": 6, "n_action_steps": 2}
SPEED_UP = tiny_policy(policy=LONG | {"min_speed": [1, 10]}).speed_up


def line(x, y=0):
    return torch.arange(1.0, 7)[None, :, None] * torch.tensor([x, y])


@pytest.mark.parametrize(
    ("step", "places"),
    [
        ((1, 0), [1, 2, 3, 4, 5, 6]),
        ((0.8, 0), [1.25, 2.5, 3.5, 4.5, 5.5, 6]),
        ((0, 8), [1.25, 2.5, 3.5, 4.5, 5.5, 6]),
        ((0.1, 0), [2, 4, 5, 6, 6, 6]),
        ((0, 0), [1, 1, 1, 1, 1, 1]),
    ],
)
def test_a_slow_chunk_reaches_the_least_speed_at_up_to_twice_its_own(step, places):
    torch.testing.assert_close(SPEED_UP(line(*step))[0], torch.tensor(places)[:, None] * line(*step)[0, 0])


@given(st.integers(0, 999), st.integers(0, 6))
def test_committed_actions_stay_and_the_others_keep_to_the_plan(seed, committed):
    plan = torch.rand(3, 6, 1, generator=torch.Generator().manual_seed(seed)).cumsum(1).expand(-1, -1, 2)
    chunk = SPEED_UP(plan, committed)
    assert chunk[:, :committed].equal(plan[:, :committed])
    assert (chunk.diff(dim=1) > -1e-5).all()
    assert ((plan - 1e-5 <= chunk) & (chunk <= plan[:, -1:] + 1e-5)).all()


def test_predict_gives_the_faster_chunk():
    plain, hurried = (
        tiny_policy(policy=POLICY | {"n_action_steps": 5}),
        tiny_policy(policy=LONG | {"min_speed": [99, 99]}),
    )
    obs = random_obs(plain, 2, 2)
    np.testing.assert_allclose(hurried.predict(obs, seed=0), plain.predict(obs, seed=0)[:, [1, 3]], atol=1e-5)


def test_speeds_for_another_number_of_columns_are_refused():
    with pytest.raises(UserError, match="needs 2 speeds"):
        tiny_policy(policy=POLICY | {"min_speed": [1]})


def wandering(pause=0):
    """Position targets at a steady speed: 1 a step, in units that are ten times smaller for y."""
    headings = np.random.default_rng(0).normal(0, 0.2, (40, 200)).cumsum(1) + np.arange(40)[:, None]
    paths = np.stack([np.cos(headings), 10 * np.sin(headings)], axis=-1).cumsum(1)
    paths = paths[:, np.insert(np.arange(200), 100, [100] * pause)]
    return [{"state": following(path), "action": path} for path in paths]


def test_the_recipe_takes_the_least_speed_from_demonstrations_that_keep_moving():
    assert auto_trainer(wandering(), continuity__steps=0).config.policy.min_speed == pytest.approx([1, 10], rel=0.15)


@pytest.mark.parametrize("episodes", [lambda: wandering(pause=10), arm_episodes, velocity_episodes])
def test_the_recipe_never_hurries_a_pause_a_gripper_or_velocities(episodes):
    assert auto_trainer(episodes(), continuity__steps=0).config.policy.min_speed == []
