"""Robots that are a little unusual get limits and training windows that suit them."""

import numpy as np
import pytest
import torch

from diffpolicy.config.settings import DataSettings
from diffpolicy.data.dataset import open_dataset
from diffpolicy.policy.limits import ChunkLimits
from diffpolicy_client.robot import Robot
from tests.behaviour.plants import ease, episode, fastest, hold

HOME = np.array([0.3, 0.5])


def opened(episodes):
    return open_dataset(DataSettings(fps=30, val_fraction=0), episodes)


def robot_of(episodes):
    return opened(episodes).profile.robot.with_limits([each["action"] for each in episodes])


def reaches(start=HOME, wait=0):
    goals = start + np.random.default_rng(0).uniform(1, 1.4, (12, len(start)))
    return [np.vstack([hold(start, wait), ease(start, goal, 120)]) for goal in goals]


def test_a_reading_that_wraps_does_not_send_the_joint_a_turn_away():
    episodes = [episode(path, path[0]) for path in reaches(np.array([2.4, 0.3]))]
    for each in episodes:
        each["state"][:, 0] = (each["state"][:, 0] + np.pi) % (2 * np.pi) - np.pi
    robot, state, chunk = robot_of(episodes), episodes[0]["state"][100], episodes[0]["action"][100:105]
    assert state[0] < 0
    np.testing.assert_allclose(Robot(robot.model_dump()).holding({"state": state}), chunk[0], atol=0.05)
    limited = ChunkLimits(robot)(torch.tensor(chunk[None]).float(), {"state": torch.tensor(state[None, None]).float()})
    np.testing.assert_allclose(limited[0], chunk, atol=1e-5)


@pytest.mark.parametrize("ticks", [1, 2, 9])
def test_a_joint_that_no_demonstration_moves_ramps_to_its_place(ticks):
    random = np.random.default_rng(0)
    paths = [np.column_stack([path, 0.5 + 0.0015 * random.integers(ticks, size=len(path))]) for path in reaches()]
    episodes = [episode(path, path[0]) for path in paths]
    robot, state = Robot(robot_of(episodes).model_dump()), np.array([*HOME, 1.3])
    first = robot.limit(paths[0][0], robot.start({"state": state}, paths[0][0]))
    assert 0.01 < 1.3 - first[2] < 2 * fastest(episodes).max()


def test_fine_tuning_on_data_that_rests_a_joint_keeps_its_speed_limit():
    source = robot_of([episode(path, HOME) for path in reaches()])
    resting = robot_of([{"state": path[:, :1], "action": path * [1, 0] + [0, 0.5]} for path in reaches()])
    assert resting.columns[1].kind == "constant"
    assert resting.covering(source).columns[1] == source.columns[1]


def test_the_way_to_a_last_set_point_is_no_wait():
    paths = [np.vstack([hold(HOME, 5), hold(path[-1], 75), hold(2 * path[-1], 150)]) for path in reaches()]
    dataset = opened([episode(path, HOME, lambda now, target: now + 0.05 * (target - now)) for path in paths])
    (waits,) = dataset.waits([0])
    assert waits.is_kept[80:125].all()
    assert not waits.is_kept[-30:].any()


def test_dawdling_is_trimmed_for_velocities_beside_an_open_gripper():
    speeds = [np.diff(path, axis=0, prepend=path[:1]) for path in reaches(wait=60)]
    episodes = [{"state": hold([1], 180), "action": np.column_stack([each, np.arange(180) < 150])} for each in speeds]
    assert not opened(episodes).waits([0])[0].is_kept[:50].any()


@pytest.mark.parametrize("unrest", ["settling", "creeping", "conveyor", "lamp", "flicker"])
@pytest.mark.parametrize(("opens_at", "cues"), [(999, []), (90, [90])])
def test_what_was_already_changing_in_a_view_is_no_cue_and_hides_none(unrest, opens_at, cues):
    path = np.vstack([ease([0.0, 0.0], [0.5, 0.2], 40), hold([0.5, 0.2], 70), ease([0.5, 0.2], [1, 0.5], 40)])

    def pixels(episode, frames):
        pictures, time, across = np.full((len(frames), 24, 32), 100.0), frames[:, None, None], np.arange(32)
        if unrest == "settling":
            pictures[:] = 100 + 60 * np.sin((across + np.clip(time, 0, 56)) / 2)
        elif unrest == "creeping":
            pictures[:, 16:20] += 120 * (np.abs(across - (time - 35) / 3) < 2)
        elif unrest == "conveyor":
            pictures[:, 21:] += 120 * ((across + time) % 8 < 3)
        elif unrest == "lamp":
            pictures[:, 18:, 26:] += 120 * (time % 4 < 2)
        pictures[:, 2:6, 4:8] += 110 * (time >= opens_at)
        return (pictures * (1 + 0.35 * np.sin(2 * time) * (unrest == "flicker")))[:, None, None]

    dataset = opened([episode(path * scale, [0, 0]) for scale in (1, 0.9, 1.1)])
    assert dataset.waits([0], pixels)[0].cues == cues


def test_waypoints_are_never_further_apart_than_a_trigger_is_long():
    paths = reaches()
    assert opened([episode(path, HOME) for path in paths]).profile.stride > 2
    fired = [np.column_stack([path, np.abs(np.arange(120) - 60.5 - n) < 1]) for n, path in enumerate(paths)]
    assert (
        opened([episode(path, HOME) | {"action": each} for path, each in zip(paths, fired, strict=True)]).profile.stride
        == 2
    )


@pytest.mark.parametrize("stops_at", [(0.25, 0.35), (0.35, 0.25)])
def test_slow_unnamed_grippers_with_the_same_commands_are_found_and_paired_in_order(stops_at):
    grip = np.vstack([ease([0.1], [1.0], 25), hold([1.0], 35), ease([1.0], [0.1], 25), hold([0.1], 35)])
    episodes = [episode(np.hstack([path, grip, grip]), [*HOME, 0.1, 0.1]) for path in reaches()]
    for each in episodes:  # their fingers stop at the objects
        each["state"][60:, 2:] = each["state"][60:, 2:].clip(min=stops_at)
    grippers = robot_of(episodes).columns[2:]
    assert [(each.kind, each.state) for each in grippers] == [("gripper", ("state", 2)), ("gripper", ("state", 3))]
