import gymnasium
import numpy as np
import pytest

from diffpolicy.data.io.zarr_source import ZarrSource
from diffpolicy.envs.pusht.env import PushT, start_state
from diffpolicy.envs.pusht.expert import expert_action
from tests.helpers import reference_file


def test_seed_zero_is_the_papers_first_start():
    env = PushT()
    env.reset(0)
    assert env.observe(["state"])["state"] == pytest.approx([222, 97, 222.99, 381.60, 3.008], abs=0.01)


def test_an_episode_matches_stock_gym_pusht():
    ours = PushT()
    stock = gymnasium.make("gym_pusht:gym_pusht/PushT-v0", obs_type="pixels_agent_pos")
    ours.reset(3)
    stock.reset(options={"reset_to_state": start_state(3)})
    done = False
    while not done:
        action = expert_action(ours.observe(["state"])["state"].astype(float))
        obs, reward, terminated, _, _ = stock.step(action)
        score, success, done = ours.step(action)
        assert (score, success) == (pytest.approx(reward, abs=1e-12), terminated)
        assert np.array_equal(ours._state[:2], obs["agent_pos"])
        np.testing.assert_array_equal(ours.observe(["image"])["image"], obs["pixels"])
    assert success


@pytest.mark.parametrize("seed", range(12))
def test_shoving_the_block_into_walls_matches_stock_gym_pusht(seed):
    ours, random = PushT(), np.random.default_rng(seed)
    stock = gymnasium.make("gym_pusht:gym_pusht/PushT-v0", obs_type="state").unwrapped
    ours.reset(seed)
    state, _ = stock.reset(options={"reset_to_state": start_state(seed)})
    for step in range(80):
        action = state[2:4] + random.normal(0, 60, 2)
        state = stock.step(action)[0]
        ours.step(action)
        assert np.array_equal(ours._state, state)
        if step % 10 == 0:
            np.testing.assert_array_equal(ours.observe(["image"])["image"], stock._render())


def test_imported_policies_find_their_own_keys():
    ours = PushT()
    stock = gymnasium.make("gym_pusht:gym_pusht/PushT-v0", obs_type="environment_state_agent_pos")
    ours.reset(3)
    expected, _ = stock.reset(options={"reset_to_state": start_state(3)})
    obs = ours.observe(ours.obs_shapes)
    assert {key: values.shape for key, values in obs.items()} == ours.obs_shapes
    np.testing.assert_allclose(obs["observation.environment_state"], expected["environment_state"], rtol=1e-6)
    np.testing.assert_allclose(obs["observation.state"], expected["agent_pos"], rtol=1e-6)
    assert obs["obs"].tolist() == [*obs["keypoint"].ravel(), *obs["agent_pos"]]


def test_an_episode_times_out():
    env = PushT(max_steps=5)
    env.reset(0)
    assert [env.step(np.array([222.0, 97.0])).done for _ in range(5)] == [False] * 4 + [True]


def test_observations_match_the_human_demonstrations():
    source, env = ZarrSource(reference_file("datasets/pusht/pusht_cchi_v7_replay.zarr")), PushT()
    env.reset(0)
    obs = env.observe(["keypoint", "image"])
    assert np.abs(obs["keypoint"] - source.read("keypoint", 0, 0, 1)[0]).max() < 0.1
    assert np.abs(obs["image"] - source.read("img", 0, 0, 1)[0]).mean() < 0.5


def test_recorded_demonstrations_replay_to_success(pusht):
    source, env = ZarrSource(pusht), PushT()
    assert {key: info.shape for key, info in source.keys.items()} == {
        "action": (2,),
        "img": (96, 96, 3),
        "keypoint": (9, 2),
        "state": (5,),
    }
    states, actions = (source.read(key, 1, 0, source.episode_lengths[1]) for key in ("state", "action"))
    env.reset(1)
    for state, action in zip(states[:-1], actions[:-1], strict=True):
        np.testing.assert_array_equal(env.observe(["state"])["state"], state)
        outcome = env.step(action)
    assert outcome.success
