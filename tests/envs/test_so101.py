import json
import os
from contextlib import closing
from itertools import islice
from pathlib import Path

import av
import numpy as np
import pytest

import diffpolicy
from diffpolicy import UserError
from diffpolicy.cli.main import main
from diffpolicy.data.formats import open_source
from diffpolicy.envs import opengl
from diffpolicy.envs.so101 import SO101, SO101Expert, arm, scene
from diffpolicy.envs.so101.demonstrator import Demonstrator
from diffpolicy.envs.so101.env import CAMERAS, CUBES, FIELD, JOINTS, OBJECTS
from tests.helpers import TINY

mujoco = pytest.importorskip("mujoco")

NAMES = ["shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper"]
SEEDS = range(200_000, 200_010)


@pytest.fixture
def renders(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", os.environ.get("MUJOCO_GL", ""))  # choosing a backend sets it
    try:
        opengl.choose_backend()
    except UserError as error:
        pytest.skip(str(error))


def demonstrate(env, seed):
    """From the present state. The actions, and the outcome of each."""
    actions, outcomes = [], []
    for action in Demonstrator(env, seed):
        actions.append(action)
        outcomes.append(env.step(action))
        if outcomes[-1].done:
            break
    return np.array(actions), outcomes


def hold_still(env, steps=20):
    return [env.step(env.last_action) for _ in range(steps)][-1]


@pytest.mark.parametrize("task", CUBES)
def test_the_demonstrator_waits_succeeds_and_goes_home(task):
    env = SO101(task, stop_on_success=False)
    for seed in SEEDS:
        env.reset(seed)
        actions, outcomes = demonstrate(env, seed)
        scores = np.array([outcome.score for outcome in outcomes])
        assert outcomes[-1].success and not outcomes[-1].done and scores[:-30].max() == 1
        assert scores[0] == 0 and ((scores > 0) & (scores <= 0.25)).any() and ((scores > 0.5) & (scores <= 0.75)).any()
        assert 0 < np.ptp(actions[:8], axis=0).max() < 1  # only its tremor
        np.testing.assert_allclose(actions[-1], arm.HOME, atol=3)
        assert len(np.unique(actions[:, -1].round())) > 15  # the gripper is analogue


def test_the_demonstrator_tries_again_after_a_miss(monkeypatch):
    monkeypatch.setattr("diffpolicy.envs.so101.demonstrator.MISS_CHANCE", 1)
    env = SO101()
    env.reset(0)
    actions, outcomes = demonstrate(env, 0)
    assert outcomes[-1].success and np.sum(np.diff((actions[:, -1] > 15).astype(int)) < 0) == 2


@pytest.mark.parametrize("task", CUBES)
def test_the_demonstrator_takes_over_from_a_clumsy_start(task):
    env = SO101(task)
    for seed in SEEDS[:6]:
        random = np.random.default_rng(seed)
        env.reset(seed)
        error = random.normal(size=6)
        for action in islice(Demonstrator(env, seed), random.integers(30, 110)):
            env.step(action + error)
        joints = env.joints()
        actions, outcomes = demonstrate(env, seed + 1)
        assert outcomes[-1].success and np.abs(actions[0] - joints)[:-1].max() < 1


def test_the_demonstrator_puts_a_wrong_cube_back():
    env = SO101("colours")
    env.reset(0)
    env.target, demonstrator = 1, Demonstrator(env, 0)
    while env.cubes[1, 2] < 0.04:
        env.step(next(demonstrator))
    env.target = 0
    assert demonstrate(env, 0)[1][-1].success
    np.testing.assert_allclose(env.cubes[1, :2], env.starts[1], atol=0.02)


def test_a_cube_that_is_still_held_is_no_success():
    env = SO101()
    env.reset(1)
    demonstrator = Demonstrator(env, 1)
    while np.linalg.norm(env.cubes[0, :3] - env.destination()) > 0.025:
        env.step(next(demonstrator))
    pose = arm.pose_of(env.last_action)
    pose[2] -= env.cubes[0, 2] - scene.CUBE / 2
    env.step(arm.joints_for(pose))
    assert not hold_still(env).success and env.is_held(0) and env.cubes[0, 2] < scene.CUBE / 2 + 0.002
    env.step(env.last_action + np.array([0, 0, 0, 0, 0, 30]))
    env.step(arm.joints_for(pose + np.array([0, 0, 0.04, 0, 0, 30])))
    assert hold_still(env).success


@pytest.mark.parametrize(("offset", "stays"), [(0.008, True), (0.016, False)])
def test_a_stack_must_stand(offset, stays):
    env = SO101("stack")
    env.reset(0)
    env.cubes[:] = (0.2, offset, 0.04, 1, 0, 0, 0), (0.2, 0, scene.CUBE / 2, 1, 0, 0, 0)
    assert any(env.step(env.last_action).success for _ in range(30)) == stays


def test_only_the_cube_that_the_sentence_names_counts():
    env, misled = SO101("colours"), SO101("colours", wrong_sentence=True)
    reworded = SO101("colours", reworded=True)
    for seed in range(3):
        for cube, colour in enumerate(scene.COLOURS):
            env.reset(seed)
            env.cubes[cube, :2] = scene.TRAY_CENTRE
            outcome = hold_still(env, 10)
            assert outcome.done and outcome.success == (colour in str(env.observe(["task"])["task"])) == (cube == seed)
        misled.reset(seed)
        assert misled.target == env.target and misled.observe(["task"]) != env.observe(["task"])
        reworded.reset(seed)
        said = str(reworded.observe(["task"])["task"])
        assert list(scene.COLOURS)[seed] in said and said != env.observe(["task"])["task"]
    with pytest.raises(UserError, match=r"needs env\.task=colours"):
        SO101(wrong_sentence=True)


def test_the_joints_follow_three_steps_behind_at_the_encoders_resolution():
    env = SO101()
    env.reset(0)
    actions, joints = env.joints() + np.arange(30)[:, None] * [1, 1, -1, -1, 1, 1], []
    for action in actions:
        joints.append(env.observe([JOINTS])[JOINTS])
        env.step(action)
    np.testing.assert_allclose(joints[15:], actions[12:-3], atol=0.4)
    counts = np.array(joints)[:, :5] / 360 * 4096
    np.testing.assert_allclose(counts, counts.round(), atol=1e-3)


def test_the_kinematics_are_the_models():
    env = SO101()
    for joints in np.random.default_rng(0).uniform([-90, -90, -60, -90, 0, 0], [90, 90, 80, 90, 0, 100], (20, 6)):
        env.data.qpos[:5] = np.radians(joints[:5])
        mujoco.mj_kinematics(env.model, env.data)
        x, y, z = env.data.body("hand").xpos + env.data.body("hand").xmat[::3] * 0.095
        pan, radius, height, *_ = pose = arm.pose_of(joints)
        along = radius * np.array([np.cos(np.radians(pan)), -np.sin(np.radians(pan))])
        np.testing.assert_allclose([x, y, z], [*(arm.PAN_AXIS + along), height], atol=1e-6)
        np.testing.assert_allclose(arm.joints_for(pose), joints, atol=1e-4)


@pytest.mark.usefixtures("renders")
def test_the_seed_alone_decides_an_episode():
    settings = {"task": "stack", "light": True, "knocked_camera": True, "clutter": True, "moved_cube": True}
    with closing(SO101(**settings)) as fresh, closing(SO101(**settings)) as used:
        fresh.reset(3)
        actions, _ = demonstrate(fresh, 3)
        used.reset(4)
        demonstrate(used, 4)
        used.reset(3)
        for step, action in enumerate(actions):
            used.observe(CAMERAS if step % 20 == 0 else [])  # drawing changes nothing either
            used.step(action)
        np.testing.assert_equal(used.observe(used.obs_shapes), fresh.observe(fresh.obs_shapes))


@pytest.mark.usefixtures("renders")
@pytest.mark.parametrize(
    ("setting", "changes_wrist"), [("light", True), ("knocked_camera", False), ("clutter", None), ("grey_table", True)]
)
def test_a_change_of_scene_shows_only_in_its_own_frames(setting, changes_wrist):
    with closing(SO101()) as usual, closing(SO101(**{setting: True})) as changed:
        usual.reset(5)
        before = usual.observe(usual.obs_shapes)
        changed.reset(5)
        after = changed.observe(changed.obs_shapes)
        np.testing.assert_equal(usual.observe(usual.obs_shapes), before)
    front, wrist = ((before[key] != after[key]).any(axis=-1).sum() for key in CAMERAS)
    assert front > 50 and changes_wrist in (None, wrist > 0)
    np.testing.assert_equal([after[JOINTS], after[OBJECTS]], [before[JOINTS], before[OBJECTS]])


@pytest.mark.usefixtures("renders")
def test_the_light_dims_or_brightens_the_table_too():
    with closing(SO101()) as usual, closing(SO101(light=True)) as lit:
        levels = []
        for seed in SEEDS:
            usual.reset(seed)
            lit.reset(seed)
            levels.append(lit.render()[-20:, :100].mean() / usual.render()[-20:, :100].mean())
    assert {0.6 if level < 1 else 1.3 for level in levels} == {0.6, 1.3}
    np.testing.assert_allclose(levels, np.where(np.less(levels, 1), 0.6, 1.3), rtol=scene.TINT)


def test_a_cube_that_is_moved_in_mid_reach_defeats_replay_but_not_the_demonstrator():
    usual, moved = SO101(), SO101(moved_cube=True)
    for seed in SEEDS[:5]:
        usual.reset(seed)
        moved.reset(seed)
        np.testing.assert_array_equal(moved.cubes, usual.cubes)
        actions, places, outcomes = demonstrate(usual, seed)[0], [], []
        for action in actions:
            outcomes.append(moved.step(action))
            places.append(moved.cubes[0, :2].copy())
        shifts = np.linalg.norm(np.diff(places, axis=0), axis=1)
        when = np.argmax(shifts > 0.001)
        assert when > 10 and 0.03 <= shifts[when] <= 0.05 and not any(outcome.success for outcome in outcomes)
        assert (FIELD[0] <= places[when + 1]).all() and (places[when + 1] <= FIELD[1]).all()
        moved.reset(seed)
        assert demonstrate(moved, seed)[1][-1].success


@pytest.mark.usefixtures("renders")
def test_the_task_records_trains_from_two_cameras_and_films():
    task = ["task=so101", "data.demos=1", "env.height=24", "env.width=32", "env.max_steps=4", "env.grey_table=true"]
    assert main(["train", *task, "run_dir=run", *TINY]) == 0
    source = open_source("data")
    assert source.fps == diffpolicy.load("run", "cpu").spec.fps == 30
    with closing(SO101(height=24, width=32)) as wooden:
        wooden.reset(0)
        for key, frame in wooden.observe(CAMERAS).items():
            np.testing.assert_array_equal(source.read(key, 0, 0, 1)[0], frame)

    settings = ["eval.episodes=2", "eval.videos=1", "eval.latency=1", "env.clutter=true", "eval.record=trials"]
    assert main(["eval", "checkpoint=run", *settings, "output_dir=scores"]) == 0
    assert json.loads(Path("scores/results.json").read_text())["env"]["clutter"]
    trials = open_source("trials")  # which has its names from the policy
    assert trials.columns["action"] == trials.columns[JOINTS] == [f"{name}.pos" for name in NAMES]
    with av.open(next(Path("scores").glob("*.mp4"))) as video:
        assert next(video.decode(video=0)).to_ndarray(format="rgb24").shape == (192, 512, 3)


def test_recordings_replay_and_are_refused_for_another_task(monkeypatch, capsys):
    monkeypatch.setattr(opengl, "_works", lambda backend: False)  # state needs none
    assert main(["demos", "--task", "so101_stack", "--episodes", "1", "--output", "stack.zarr"]) == 0
    assert "task=so101_state env.task=stack" in capsys.readouterr().out
    source, env = open_source("stack.zarr"), SO101("stack")
    env.reset(0)
    outcomes = [env.step(action) for action in source.read("action", 0, 0, source.episode_lengths[0])]
    assert outcomes[-30].success and outcomes[-30].done  # where a rollout would have stopped
    assert main(["train", "task=so101_state", "env.task=stack", "data.path=stack.zarr", "run_dir=run", *TINY]) == 0
    with pytest.raises(UserError, match=r"Add env\.task=stack"):
        SO101Expert("so101").check_dataset(Path("stack.zarr"))


def test_the_text_task_records_each_sentence_and_rolls_out(monkeypatch):
    def embed(model, sentences):
        return np.array([[len(sentence) / 10, sentence.count("e")] for sentence in sentences])

    monkeypatch.setattr("diffpolicy.modalities.text._embed", embed)
    task = ["task=so101_text", "data.demos=3", "data.val_fraction=0", "env.max_steps=2", "env.wrong_sentence=true"]
    assert main(["train", *task, f"data.obs_keys=[{JOINTS},{OBJECTS},task]", "run_dir=run", *TINY]) == 0
    source = open_source("data")
    assert [source.read("task", episode, 0, 1)[0].split()[2] for episode in range(3)] == ["red", "green", "blue"]
    assert main(["eval", "checkpoint=run", "eval.episodes=3", "eval.videos=0"]) == 0
