import json
import os

import numpy as np
import pytest

from diffpolicy import UserError
from diffpolicy.cli.main import main
from diffpolicy.config.compose import Overrides
from diffpolicy.data.formats import open_source
from diffpolicy.envs.gym import opengl
from diffpolicy.envs.gym.env import GymnasiumEnv
from diffpolicy.envs.metaworld import env as metaworld
from tests.helpers import TINY

pytest.importorskip("metaworld")


def arm(task="pick-place-v3", **kwargs):
    return GymnasiumEnv(metaworld.ID, {"task": task, **kwargs})


def states(env, seed, actions=()):
    env.reset(seed)
    seen = [env.observe(["state"])["state"]]
    for action in actions:
        env.step(action)
        seen.append(env.observe(["state"])["state"])
    return np.stack(seen)


@pytest.fixture(scope="module")
def demos(tmp_path_factory):
    path = tmp_path_factory.mktemp("arm") / "assembly.zarr"
    assert main(["demos", "--task", "assembly-v3", "--episodes", "2", "--output", str(path)]) == 0
    return path


@pytest.fixture
def backend_variable(monkeypatch):
    """Choosing a backend sets it."""
    monkeypatch.setenv("MUJOCO_GL", os.environ.get("MUJOCO_GL", ""))


@pytest.mark.parametrize("task", ["peg-insert-side-v3", "basketball-v3"])
def test_the_seed_alone_decides_an_episode(task):
    used, actions = arm(task), np.random.default_rng(0).uniform(-1, 1, (10, 4))
    states(used, 8, actions)
    np.testing.assert_array_equal(states(used, 3, actions), states(arm(task), 3, actions))


def test_goals_are_seen_and_never_repeat():
    env = arm()
    goals = [tuple(states(env, seed)[0, -3:]) for seed in [*range(26), *range(100_000, 100_026)]]
    assert len(set(goals)) == 52  # Meta-World's own list has 50


def test_demonstrations_replay_to_success(demos):
    source, env = open_source(demos), arm("assembly-v3")
    recorded, actions = (source.read(key, 1, 0, source.episode_lengths[1]) for key in ("state", "action"))
    assert np.abs(actions).max() == 1  # the expert asks for more
    np.testing.assert_array_equal(states(env, 1, actions[:-1]), recorded)
    assert env.step(actions[-1]).success


def test_the_task_records_trains_and_evaluates_without_opengl(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(opengl, "_works", lambda backend: False)
    task = ["task=metaworld", "env.kwargs.task=assembly-v3", "env.max_steps=9", "data.demos=2"]
    assert main(["train", *task, "run_dir=run", *TINY]) == 0
    assert main(["eval", "checkpoint=run", "eval.episodes=2", "output_dir=scores"]) == 0
    assert "OpenGL does not start" in capsys.readouterr().out
    results = json.loads((tmp_path / "scores/results.json").read_text())
    assert results["env"]["kwargs"]["task"] == "assembly-v3"
    assert [episode["steps"] for episode in results["episodes"]] == [9, 9]
    assert main(["eval", "checkpoint=run", "data.episodes=1", "output_dir=offline"]) == 0
    assert "assembly-v3_scripted" in capsys.readouterr().out


def test_the_task_learns_with_the_general_defaults():
    ours, general = (Overrides([f"task={task}"]).compose()[0] for task in ("metaworld", "custom"))
    ours["data"]["demos"] = None
    assert {group for group in general if ours[group] != general[group]} == {"env", "eval"}


def test_another_tasks_demonstrations_are_refused(demos, refused):
    assert "Add env.kwargs.task=assembly-v3" in refused("train", "task=metaworld", f"data.path={demos}", *TINY)


def test_unknown_names_are_refused(refused):
    assert "Did you mean 'assembly-v3'" in refused("demos", "--task", "assembly")
    with pytest.raises(UserError, match="Did you mean 'topview'"):
        arm(camera="top_view")


@pytest.mark.usefixtures("backend_variable")
def test_a_driver_that_aborts_costs_only_the_images(monkeypatch):
    env = arm()
    monkeypatch.setattr(opengl, "PROBE", "import os, signal; os.kill(os.getpid(), signal.SIGTERM)")
    monkeypatch.setattr(opengl, "_works", opengl._works.__wrapped__)
    with pytest.raises(UserError, match="OpenGL does not start"):
        env.render()
    assert not env.step(np.zeros(4)).done


@pytest.mark.usefixtures("backend_variable")
def test_simulators_side_by_side_draw_their_own_images():
    first, second = arm(size=48), arm("assembly-v3", size=64)
    try:
        image = first.render()
    except UserError as error:
        pytest.skip(str(error))
    assert image.shape == (48, 48, 3) and image.std() > 10
    second.render()
    np.testing.assert_array_equal(first.render(), image)
    second.close()
    np.testing.assert_array_equal(first.render(), image)
    first.close()
