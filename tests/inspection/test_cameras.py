import numpy as np
import pytest

import diffpolicy
from diffpolicy.inspection import cameras
from diffpolicy.inspection.report import make_report
from tests.data.writers import CAMERA, write_lerobot
from tests.helpers import reference_file
from tests.inspection.sources import filmed, recording

FRAMES = np.arange(120)


def held(start, stop):
    """Frame numbers, of which `start` repeats until `stop`."""
    return np.where((start <= FRAMES) & (stop > FRAMES), start, FRAMES)


def verdict(data):
    report = diffpolicy.inspect(data, all_episodes=True)
    return [row["faults"] for row in report["episode_table"]], report["exclude"]


def kinds(faults):
    return [[fault.split()[1] for fault in episode] for episode in faults]


def test_faults_are_found_through_a_lossy_codec(tmp_path):
    shown = [FRAMES] * 4 + [held(20, 55), held(75, 120), held(0, 120), FRAMES // 2 * 2, FRAMES]
    episodes = recording(len(shown))
    for episode, numbers in zip(episodes, shown, strict=True):
        episode["camera"] = episode["camera"][numbers]
        episode["action"], episode["state"] = np.tile(episode["action"], 4)[:, :7], np.tile(episode["state"], 2)
    episodes[8]["camera"][10:50] //= 30
    faults, exclude = verdict(write_lerobot(tmp_path / "arm", episodes, lossless=False, g="12"))
    assert kinds(faults) == [[]] * 4 + [["frozen"]] * 3 + [["stalling"], ["black"]]
    assert (faults[8], exclude) == ([f"{CAMERA} black (40 frames)"], [4, 5, 6, 7, 8])


@pytest.mark.parametrize(
    "stored", [lambda x: x, lambda x: np.moveaxis(x, -1, 1) / np.float32(255), lambda x: x[..., :1]]
)
def test_a_freeze_is_placed_however_frames_are_stored_and_read(stored, monkeypatch):
    monkeypatch.setattr(cameras, "NUMBERS_PER_READ", 100_000)
    episodes = recording()
    episodes[1]["camera"] = episodes[1]["camera"][held(20, 55)]
    episodes = [episode | {"camera": stored(episode["camera"])} for episode in episodes]
    (problem,) = diffpolicy.inspect(episodes, all_episodes=True)["problems"]
    assert "frozen while the robot moves in episode 1: 35 of 120 frames, from 20 to 54" in problem
    assert diffpolicy.inspect(episodes)["problems"] == []


def test_a_few_stalls_or_dark_frames_are_reported_and_kept():
    episodes = recording()
    episodes[0]["camera"][:2] = 0
    episodes[1]["camera"] = episodes[1]["camera"][held(20, 28)[held(70, 78)]]
    assert verdict(episodes) == ([["camera black (2 frames)"], ["camera stalling (14 frames)"], []], [])


def test_a_camera_that_is_always_slow_is_one_problem_and_no_episodes_fault():
    episodes = [episode | {"camera": episode["camera"][FRAMES // 2 * 2]} for episode in recording()]
    (problem,) = diffpolicy.inspect(episodes, all_episodes=True)["problems"]
    assert "50% of its frames repeat" in problem and verdict(episodes) == ([[]] * 3, [])


def test_a_camera_that_is_always_frozen_is_left_out_in_place_of_the_episodes(tmp_path):
    for n, episode in enumerate(recording()):
        still = episode["camera"][held(0, 120)]
        np.savez(tmp_path / f"episode_{n}.npz", **episode | {"camera": still, "goal_image": still})
    command, _ = make_report(tmp_path).commands.values()
    assert command.endswith("data.obs_keys='[goal_image,state]'")


def test_a_still_scene_is_no_fault_while_the_robot_waits():
    episodes = recording()
    pauses = np.repeat(FRAMES, np.where(FRAMES == 40, 150, np.where(FRAMES % 20 == 10, 8, 1)))
    episodes[1] = {key: values[pauses] for key, values in episodes[1].items()}
    assert verdict(episodes) == ([[]] * 3, [])


def test_an_arm_that_starts_and_ends_out_of_view_is_no_fault():
    episodes = recording()
    for episode in episodes:
        path = np.stack([np.linspace(-4, 4, 120), episode["state"][:, 1]], axis=1)
        episode |= {"action": path + 0.1, "state": path, "camera": filmed(path)}
    assert verdict(episodes) == ([[]] * 3, [])


def test_fingers_that_move_unseen_before_the_arm_sets_off_gently_are_no_fault():
    episodes = recording()
    for number, episode in enumerate(episodes):
        arm = np.stack([(FRAMES.clip(30) - 30) / 150, np.zeros(120)], axis=1)
        path = np.c_[arm, np.sin(FRAMES / 12 + number / 100)]
        episode |= {"action": path + 0.1, "state": path, "camera": filmed(arm)}
    assert verdict(episodes) == ([[]] * 3, [])


def test_a_parked_arms_camera_is_not_frozen_while_the_other_arm_moves():
    episodes = recording()
    for episode in episodes:
        turns = FRAMES.clip(80) - 80, FRAMES.clip(max=80)
        episode["camera"] = episode["camera"][turns[0]]
        episode |= {key: np.hstack([episode[key][turn] for turn in turns]) for key in ("action", "state")}
    assert verdict(episodes) == ([[]] * 3, [])


def test_a_frame_that_training_refuses_is_found_between_the_probes():
    episodes = [episode | {"camera": episode["camera"].astype(np.float32)} for episode in recording(frames=30)]
    episodes[2]["camera"][7, 0, 0] = np.nan
    assert verdict(episodes) == ([[], [], ["camera unreadable"]], [2])


def test_a_real_camera_at_half_the_rate_spoils_no_episode():
    report = diffpolicy.inspect(reference_file("datasets/g1_bottle"), all_episodes=True)
    (problem,) = [problem for problem in report["problems"] if "cam_high" in problem]
    assert "new images a second, at 30 fps" in problem and report["exclude"] == []
