import json
import os
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import diffpolicy
from diffpolicy import UserError
from diffpolicy.cli.main import main
from diffpolicy.config.compose import Overrides
from diffpolicy.data.formats import open_source
from diffpolicy.envs import opengl
from diffpolicy.envs.demos import dataset_for
from diffpolicy.envs.gym.env import GymnasiumEnv
from diffpolicy.envs.metaworld import env as metaworld
from diffpolicy.envs.metaworld.cloud import WORKSPACE, farthest_points, workspace_cloud
from diffpolicy.evaluation.report import opened
from diffpolicy.training.run_config import new_config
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


@pytest.mark.parametrize("task", ["window-close-v3", "reach-v3"])
def test_the_first_frame_has_the_furniture_and_the_goal_in_their_places(task):
    env = metaworld.make(task)
    env.reset(seed=3)
    data = env.unwrapped.data
    first = np.vstack([data.geom_xpos, data.site_xpos])
    env.step(np.zeros(4))
    np.testing.assert_allclose(first, np.vstack([data.geom_xpos, data.site_xpos]), atol=0.01)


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


@pytest.fixture
def renders(backend_variable):
    try:
        opengl.prepare(metaworld.make())
    except UserError as error:
        pytest.skip(str(error))


@pytest.mark.usefixtures("renders")
def test_simulators_that_share_a_context_draw_what_their_own_renderers_would():
    with closing(metaworld.make("shelf-place-v3", size=48, render_mode="rgb_array")) as first:
        with closing(metaworld.make("shelf-place-v3", size=48, render_mode="rgb_array")) as second:
            first.reset(seed=1)
            second.reset(seed=2)
            assert (first.render() != second.render()).any()
        np.testing.assert_array_equal(first.render(), first.unwrapped.render()[::-1, ::-1])


@pytest.mark.usefixtures("renders")
def test_depth_and_clouds_are_in_metres_and_show_the_scene():
    with closing(metaworld.make("pick-place-v3", "dp3", 128)) as env:
        env.reset(seed=0)
        state, *_ = env.step(np.zeros(4))
        cloud, depth, hand = env.point_cloud(), env.depth(), env.hand()
    assert cloud.shape == np.unique(cloud, axis=0).shape == (512, 3)
    assert ((cloud > WORKSPACE[0]) & (cloud < WORKSPACE[1])).all()
    for place in (state[4:7], state[-3:], hand[3:6], hand[6:]):  # the puck, the goal's marker and the fingertips
        assert np.linalg.norm(cloud - place, axis=1).min() < 0.03
    np.testing.assert_allclose(hand[:3], state[:3], atol=1e-6)
    assert not depth[0, 64] and 0.7 < depth[-1, 64] < 1  # upright: the far floor, and the table


def test_each_point_taken_is_the_farthest_from_those_before():
    points = np.random.default_rng(0).random((300, 3))
    taken = farthest_points(points, 40)
    for count in range(1, 40):
        distances = np.linalg.norm(points[:, None] - taken[:count], axis=-1).min(axis=1)
        np.testing.assert_array_equal(taken[count], points[distances.argmax()])


@pytest.mark.parametrize("inside", [0, 3])
def test_a_nearly_empty_workspace_still_gives_a_whole_cloud(inside):
    points = np.random.default_rng(0).uniform(*WORKSPACE, (5, 3))
    points[inside:, 2] = 0
    assert workspace_cloud(points).shape == (512, 3)


@pytest.mark.parametrize(
    ("overrides", "name"),
    [
        ("task=metaworld", "50"),
        ("task=metaworld env.kwargs.camera=dp3", "50"),
        ("task=metaworld env.max_steps=300", "50_max300steps"),
        ("task=metaworld_image", "50_images"),
        ("task=metaworld_image env.kwargs.size=64", "50_images_corner4_64px"),
        ("task=metaworld_image env.kwargs.camera=dp3", "50_images_dp3_96px"),
        ("task=metaworld_rgb", "10_images_hand_dp3_128px_200steps"),
        ("task=metaworld_depth env.stop_on_success=true", "10_depth_hand_dp3_128px_max200steps"),
        ("task=metaworld_cloud", "10_point_cloud_hand_dp3_128px_200steps"),
    ],
)
def test_recordings_are_cached_by_what_they_depend_on(overrides, name):
    config, cached = new_config(Overrides(overrides.split())), Path(f"data/pick-place-v3_scripted_v2_{name}.zarr")
    cached.mkdir(parents=True)
    assert dataset_for(config.data, config.env) == cached


@pytest.mark.usefixtures("renders")
@pytest.mark.parametrize(("task", "key"), [("rgb", "image"), ("depth", "depth"), ("cloud", "point_cloud")])
def test_demonstrations_show_what_rollouts_will(task, key, monkeypatch):
    monkeypatch.setattr("diffpolicy.envs.metaworld.demos.MIN_STEPS", 1)
    view = [f"task=metaworld_{task}", "env.kwargs.task=reach-v3", "env.kwargs.size=48", "env.max_steps=50"]
    assert main(["train", *view, "data.demos=1", "run_dir=run", *TINY]) == 0
    assert main(["eval", "checkpoint=run", "eval.episodes=1", "eval.videos=0", "env.max_steps=9"]) == 0
    spec, source = diffpolicy.load("run").spec, open_source("data")
    assert set(spec.observations) == {key, "hand"}
    assert source.episode_lengths == [50]
    with opened(spec.env) as env:
        states(env, 0, source.read("action", 0, 0, 3))
        for name, values in env.observe(spec.observations).items():
            np.testing.assert_array_equal(source.read(name, 0, 3, 4)[0], values)
