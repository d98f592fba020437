import json

import gymnasium
import numpy as np
import pytest

from diffpolicy.cli.main import main
from diffpolicy.config.compose import Overrides
from diffpolicy.envs.kitchen import Kitchen
from tests.helpers import TINY, write_zarr

kitchen_env = pytest.importorskip("gymnasium_robotics.envs.franka_kitchen.kitchen_env")

ACTIONS = np.random.default_rng(0).uniform(-1, 1, (6, 9))


def start(env, seed):
    env.reset(seed)
    return env.observe(["state"])["state"]


def test_simulators_that_share_a_model_each_follow_the_original():
    original = gymnasium.make("FrankaKitchen-v1", disable_env_checker=True)
    ours, other = Kitchen(), Kitchen(displacement=0.1)
    ours.reset(1)
    ours.step(ACTIONS[-1])
    for env in (original, ours, other):
        env.reset(seed=5)
    for action in ACTIONS:
        ours.step(action)
        other.step(-action)
        seen = original.step(action)[0]["observation"].astype(np.float32)
        np.testing.assert_array_equal(ours.observe(["state"])["state"], np.r_[seen[:9], seen[18:39]])


def test_the_seed_displaces_the_arm_and_nothing_else():
    usual, displaced = Kitchen(), Kitchen(displacement=0.1)
    offsets = np.stack([start(displaced, seed) - start(usual, seed) for seed in [*range(40), 0]])
    assert not offsets[:, 7:].any()
    assert np.abs(offsets).max() <= 0.1
    assert (np.ptp(offsets[:, :7], axis=0) > 0.15).all()
    np.testing.assert_array_equal(offsets[0], offsets[-1])


def test_any_four_subtasks_end_an_episode():
    env, outcomes = Kitchen(), []
    env.reset(0)
    for subtask in ("hinge cabinet", "top burner", "microwave", "slide cabinet"):
        env._env.data.qpos[kitchen_env.OBS_ELEMENT_INDICES[subtask]] = kitchen_env.OBS_ELEMENT_GOALS[subtask]
        outcomes.append(env.step(np.zeros(9)))
    assert outcomes == [(0.25, False, False), (0.5, False, False), (0.75, False, False), (1, True, True)]
    env.reset(0)
    assert env.step(np.zeros(9)).score == 0


def test_the_task_trains_and_evaluates_from_another_start(tmp_path, refused):
    random = np.random.default_rng(0)
    data = write_zarr("k.zarr", {"state": random.normal(size=(20, 30)), "action": random.normal(size=(20, 9))}, [9, 20])
    assert main(["train", "task=kitchen", f"data.path={data}", "run_dir=run", *TINY]) == 0
    short = ["checkpoint=run", "eval.episodes=2", "eval.videos=0", "env.max_steps=3"]
    assert main(["eval", *short, "env.displacement=0.1", "output_dir=scores"]) == 0
    results = json.loads((tmp_path / "scores/results.json").read_text())
    assert results["env"]["displacement"] == 0.1
    assert [episode["steps"] for episode in results["episodes"]] == [3, 3]
    assert "Did you mean 'displacement'" in refused("eval", *short, "env.displacment=0.1")


def test_the_task_learns_with_the_general_defaults():
    ours, general = (Overrides([f"task={task}"]).compose()[0] for task in ("kitchen", "custom"))
    assert {group for group in general if ours[group] != general[group]} == {"env", "eval", "data"}
