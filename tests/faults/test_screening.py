"""By default, nothing is trained on that is known to be wrong. Each fault is planted in several formats."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import diffpolicy
from diffpolicy import UserError
from diffpolicy.cli.main import main
from diffpolicy.config.settings import DataSettings
from diffpolicy.data.dataset import open_dataset
from diffpolicy.data.fingerprints import find_copies, row_hashes
from diffpolicy.data.formats import open_source
from diffpolicy.data.joining import ColumnNames
from diffpolicy.inspection.screening import check_sensors
from tests.data import writers
from tests.data.reading import dataset, everything, problem_with, whole
from tests.faults.arm import SMALL, arm, one_with, train, warnings, write_arm
from tests.helpers import make_trainer, reference_file
from tests.inspection.sources import recording

ARM, FILMED = arm(8), recording(4, 60)


def write_hdf5(folder, episodes, **attributes):
    folder.mkdir()
    for number, episode in enumerate(episodes):
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            file.attrs.update(attributes)
            file.update(episode)
    return folder


def write_demos(path, episodes):
    with h5py.File(path := path.with_suffix(".hdf5"), "w") as file:
        for number, episode in enumerate(episodes):
            names = {key: key if key in ("action", "success") else f"obs/{key}" for key in episode}
            file.update({f"data/demo_{number}/{names[key]}": values for key, values in episode.items()})
    return path


WRITERS = {
    "arrays": lambda path, episodes: episodes,
    "npz": writers.write_npz,
    "hdf5": write_hdf5,
    "robomimic": write_demos,
    "zarr": lambda path, episodes: writers.write_buffer(path.with_suffix(".zarr"), episodes),
}


def stored(format, episodes, name="d"):
    return WRITERS[format](Path(name), episodes)


def screened(data, **settings):
    return open_dataset(DataSettings(**{"val_fraction": 0} | settings), data, check_sensors=check_sensors)


def changed(episodes, number, **values):
    return [episode | values if n == number else episode for n, episode in enumerate(episodes)]


def problems(data):
    return diffpolicy.inspect(data)["problems"]


@pytest.mark.parametrize("format", ["arrays", "npz", "hdf5", "robomimic"])
@pytest.mark.parametrize("lost", [1, 3, -3])
def test_a_camera_array_that_is_a_few_frames_off_is_repaired(format, lost):
    frames = np.arange(60 - lost) % 60
    found = dataset(stored(format, [each | {"camera": each["camera"][frames]} for each in FILMED]))
    (key,) = [key for key in found.obs_keys if "camera" in key]
    np.testing.assert_array_equal(whole(found.source, key, 2), FILMED[2]["camera"][np.arange(60).clip(max=59 - lost)])
    assert problem_with(found.source, key, "repeated" if lost > 0 else "trimmed")


@pytest.mark.parametrize(("key", "rows"), [("camera", 30), ("state", 59)])
@pytest.mark.parametrize("format", ["npz", "hdf5"])
def test_a_sensor_that_cannot_be_repaired_stops_the_run(format, key, rows):
    with pytest.raises(UserError, match=f"Cannot use '{key}'. It has {rows} rows for 60"):
        dataset(stored(format, [each | {key: each[key][:rows]} for each in FILMED]))


SPOILT = {
    "black": lambda frames: 0 * frames,
    "black from two thirds on": lambda frames: frames * (np.arange(60) < 38)[:, None, None, None].astype(np.uint8),
    "frozen": lambda frames: frames[np.arange(60).clip(max=20)],
}


@pytest.mark.parametrize(("format", "fault"), [*zip(["zarr", "robomimic", "arrays"], SPOILT, strict=True)])
def test_an_episode_whose_camera_failed_is_left_out_and_named(format, fault, capsys):
    data = stored(format, changed(FILMED, 1, camera=SPOILT[fault](FILMED[1]["camera"])))
    assert screened(data).training == [0, 2, 3]
    assert one_with(warnings(capsys), "Leaving out episode", "1: ", f"camera' is {fault.split()[0]}")
    assert screened(data, screen=False).training == [0, 1, 2, 3]


def test_train_leaves_a_black_video_out_and_resumes_so(capsys):
    episodes = writers.make_episodes([6] * 4)
    path = writers.write_lerobot(Path("d"), changed(episodes, 2, camera=0 * episodes[2]["camera"]))
    train(path, "data.val_fraction=0", "train.stop_at=1")
    assert one_with(warnings(capsys), "Leaving out episode 2", "black")
    assert len(json.loads(Path("run/episodes.json").read_text())["trained"]) == 3
    assert main(["train", "resume=run"]) == 0


def test_blank_depth_a_stuck_state_and_an_unwritten_array_are_left_out():
    episodes = [each | {"depth": np.full((60, 40, 40), n, "u2")} for n, each in enumerate(ARM)]
    folder = stored("hdf5", changed(episodes, 3, state=np.ones((60, 6))))
    with h5py.File(folder / "episode_5.hdf5", "a") as file:
        del file["action"]
        file.create_dataset("action", (60, 6), "f8")
    assert screened(folder).training == [1, 2, 4, 6, 7]


def test_a_camera_that_is_mostly_black_is_ignored_unless_it_is_the_only_one():
    episodes = [each | {"wrist": each["camera"] * (n == 0)} for n, each in enumerate(FILMED)]
    found = screened(episodes)
    assert (found.obs_keys, found.training) == (["camera", "state"], [0, 1, 2, 3])
    with pytest.raises(UserError, match="'camera' is black in 4 of the 4"):
        screened(capped := [each | {"camera": 0 * each["camera"]} for each in FILMED])
    with pytest.raises(UserError, match="Every episode would be left out: 'camera' is black"):
        screened(capped, obs_keys=["camera"])


def test_sound_recordings_lose_nothing_and_raise_nothing(capsys):
    waiting = {key: values[np.arange(60).clip(max=20)] for key, values in FILMED[1].items()}
    assert screened(changed(FILMED, 1, **waiting)).training == [0, 1, 2, 3]
    assert not warnings(capsys)


OUTCOMES = {
    "at the end": lambda won: (np.arange(60) > 55) & won,
    "once": lambda won: won,
    "in the row after the last action": lambda won: (np.arange(61) == 60) & won,
}


@pytest.mark.parametrize(
    ("format", "flag"),
    [("zarr", "at the end"), *((format, flag) for format in list(WRITERS)[:4] for flag in list(OUTCOMES)[1:])],
)
def test_failed_episodes_are_left_out_and_named(format, flag, capsys):
    data = stored(format, [each | {"success": OUTCOMES[flag](n % 3 == 0)} for n, each in enumerate(ARM)])
    assert dataset(data, val_fraction=0).training == [0, 3, 6]
    assert one_with(warnings(capsys), "Leaving out episodes", "marked as failed")
    assert len(dataset(data, val_fraction=0, screen=False).training) == 8


def test_inspect_names_failures_and_a_flag_that_is_never_set_means_nothing():
    assert one_with(problems([each | {"success": n != 2} for n, each in enumerate(ARM)]), "failed: episode 2")
    unset = [each | {"next.success": np.zeros(60, bool)} for each in ARM]
    assert len(dataset(unset, val_fraction=0).training) == 8 and not problems(unset)


@pytest.mark.parametrize(("format", "frames", "held"), [("arrays", 300, 60), ("zarr", 120, 60), ("npz", 150, 35)])
def test_a_camera_with_a_new_picture_every_second_or_two_is_named(format, frames, held):
    shown, clock = np.arange(frames) // held * held, np.arange(frames) / 30
    data = stored(
        format, [each | {"camera": each["camera"][shown], "timestamp": clock} for each in recording(2, frames)]
    )
    assert one_with(problems(data), "'camera'", f"about {30 / held:.2g} new images a second")


def with_depth(root, depth, unit):
    """As LeRobot stores depth that is not a video."""
    write_arm(root, arm(2, 8, seed=len(unit)))
    for file in root.rglob("*.parquet"):
        writers.edit_table(file, lambda rows: [row | {"observation.depth": depth.tolist()} for row in rows])
    writers.edit_json(root / "meta/info.json", features={"observation.depth": {"info": {"depth_unit": unit}}})
    return str(root)


@pytest.mark.parametrize(("first", "second"), [("mm", "m"), ("m", "mm")])
def test_depth_is_converted_to_the_first_datasets_declared_unit(first, second):
    # The scenes are so unlike that their values would not tell.
    depths = {"mm": np.full((40, 40), 250), "m": np.full((40, 40), 8.0)}
    paths = [with_depth(Path(unit), depths[unit], unit) for unit in (first, second)]
    source = dataset(paths[0], more_paths=paths[1:]).source
    found = [whole(source, "observation.depth", episode).mean() for episode in (0, 2)]
    assert found == pytest.approx([250, 8000] if first == "mm" else [8, 0.25])


@pytest.mark.parametrize(("format", "dtype"), [("npz", "u2"), ("zarr", "f4")])
def test_undeclared_depth_in_millimetres_and_in_metres_is_converted_too(format, dtype):
    first = stored(format, [each | {"depth": np.full((60, 40, 40), 900, dtype)} for each in ARM[:2]], "a")
    second = stored("hdf5", [each | {"depth": np.full((60, 40, 40), 1.2, "f4")} for each in ARM[2:]], "b")
    source = dataset(first, more_paths=[str(second)]).source
    assert [whole(source, "depth", episode).mean() for episode in (0, 2)] == pytest.approx([900, 1200])


def test_a_copied_file_is_reported():
    shutil.copy(stored("hdf5", ARM) / "episode_1.hdf5", "d/episode_1 copy.hdf5")
    assert one_with(problems("d"), "copies", "episode_1 copy", "episode_1 ")


@pytest.mark.parametrize(
    ("format", "kept"), [("npz", slice(2, None)), ("zarr", slice(-2)), ("robomimic", slice(9, 40))]
)
def test_trimmed_copies_are_reported_and_stay_with_their_originals(format, kept, capsys):
    data = stored(format, ARM + [{key: values[kept].astype("f4") for key, values in each.items()} for each in ARM])
    found = dataset(data, val_fraction=0.25)
    assert found.training and {e % 8 for e in found.training}.isdisjoint(e % 8 for e in found.validation)
    assert one_with(warnings(capsys), "copies of others", "8, 9, 10")


def test_a_replay_before_another_scene_is_no_copy():
    assert not problems([FILMED[0] | {"camera": camera} for camera in (FILMED[0]["camera"], 255 - FILMED[0]["camera"])])


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 25), st.integers(35, 60)), max_size=6))
def test_any_part_of_an_episode_is_traced_to_it_and_nothing_else_is(parts):
    # All rest at the same home first.
    paths = [np.vstack([np.zeros((200, 6)), each["state"]]) for each in ARM]
    paths += [ARM[original]["state"][start:stop] for original, start, stop in parts]
    assert find_copies(dict(enumerate(map(row_hashes, paths)))) == {8 + n: part[0] for n, part in enumerate(parts)}


@pytest.mark.parametrize(("format", "unit", "offset"), [("arrays", 1, 15), ("zarr", np.pi / 180, -15), ("npz", 11, 8)])
def test_a_joint_whose_action_is_always_off_is_named(format, unit, offset):
    shift = offset * np.eye(6)[2]
    data = stored(format, [{"state": unit * each["state"], "action": unit * (each["action"] + shift)} for each in ARM])
    assert one_with(problems(data), "action[2]", f"{abs(unit * offset):.3g}", "calibration")


@pytest.mark.parametrize(("format", "is_step"), [("arrays", False), ("zarr", False), ("hdf5", True)])
def test_actions_that_are_the_next_state_are_named(format, is_step):
    episodes = [{"state": e["state"][:-1], "action": e["state"][1:] - is_step * e["state"][:-1]} for e in ARM]
    assert one_with(problems(stored(format, episodes)), "next state", "grip force")


def test_train_says_both_too(capsys):
    make_trainer(write_arm(Path("a"), [each | {"action": each["action"] + 15 * np.eye(6)[1]} for each in ARM]), *SMALL)
    make_trainer(write_arm(Path("b"), [{"state": e["state"][:-1], "action": e["state"][1:]} for e in ARM]), *SMALL)
    found = warnings(capsys)
    assert len(found) == 2 and one_with(found, "lift", "calibration") and one_with(found, "grip force")


def test_the_policy_gets_the_rate_of_the_clock():
    path = write_arm(Path("d"), [each | {"times": np.arange(60) / 18.2} for each in ARM], fps=20)
    assert make_trainer(path, *SMALL).ema.policy.fps == 18.2
    assert dataset(path, fps=20).source.fps == 20


def test_so_it_does_in_other_formats_and_units():
    late = np.cumsum(np.where(np.arange(60) % 10, 0.05, 0.1))  # every tenth step overruns
    buffer = stored("zarr", [each | {"timestamp": 1.7e9 + late} for each in ARM])
    zarr.open_group(buffer).attrs["fps"] = 20
    files = write_hdf5(Path("h"), [each | {"timestamp_ms": 1000 * late} for each in ARM], fps=20)
    unstated = [each | {"timestamp": late} for each in ARM]
    assert [open_source(data).fps for data in (buffer, files, unstated)] == pytest.approx([18.2] * 3, abs=0.03)
    assert open_source([each | {"timestamp": np.arange(60)} for each in ARM]).fps is None


def test_datasets_at_two_rates_stop_the_run():
    with pytest.raises(UserError, match="30 and 50 frames a second"):
        dataset(write_arm(Path("a"), ARM), more_paths=[str(write_arm(Path("b"), arm(seed=1), fps=50))])


@pytest.mark.parametrize(
    ("format", "keys", "centre"),
    [("npz", ("state", "action"), 0), ("zarr", ("state",), 1), ("hdf5", ("action",), 1)],
)
def test_unnamed_columns_in_another_order_stop_the_run(format, keys, centre):
    """Once centred, all joints have the same range."""
    middle = centre * np.array([10, -20, 30, 5, -8, 20])
    ours, theirs = ([{k: v - middle for k, v in each.items()} for each in arm(seed=seed)] for seed in (0, 1))
    first = stored(format, ours, "a")
    assert len(dataset(first, more_paths=[str(stored(format, theirs, "b"))], val_fraction=0).training) == 12
    swapped = stored(format, [each | {key: each[key][:, [0, 2, 1, 3, 4, 5]] for key in keys} for each in theirs], "c")
    with pytest.raises(UserError, match="in another order"):
        dataset(first, more_paths=[str(swapped)])


def test_an_episode_with_a_contact_is_not_taken_for_one_in_other_units():
    noise = np.random.default_rng(0).normal(size=(8, 60, 3))
    episodes = [each | {"force": noise[n] * (100 if n == 2 else 1)} for n, each in enumerate(ARM)]
    assert len(dataset(episodes, val_fraction=0).training) == 8


def test_a_hole_in_a_zarrs_actions_stops_the_run():
    path = stored("zarr", ARM)
    actions = everything(open_source(path), "action")
    zarr.open_group(path).create_array("data/action", data=actions, chunks=(100, 6), overwrite=True)
    (path / "data/action/2.0").unlink()
    with pytest.raises(UserError, match="1 of the 5 chunks of 'action'"):
        dataset(path)


def leaping(episode, frame, *keys):
    return episode | {
        key: episode[key] + 200 * np.eye(6)[0] * (np.arange(60) >= frame + 2 * n)[:, None] for n, key in enumerate(keys)
    }


def test_steps_that_belong_to_the_motion_are_no_jumps():
    episodes = [leaping(each, 30, "action", "state") if n == 1 else each for n, each in enumerate(ARM)]
    for number, episode in enumerate(episodes):
        angle = np.linspace(0, 2, 60) + number
        turn = np.c_[np.sin(angle)[:, None] * [0.6, 0.64, 0.48], np.cos(angle)]
        kick = 0.01 * episode["state"][:, :2] + 50 * (np.arange(60) == 9)[:, None]
        episodes[number] = episode | {
            "quat": turn * np.sign(turn[:, 3:]),
            "yaw": 2 * angle % (2 * np.pi),
            "eef_vel": kick,
        }
    assert not problems(episodes)


@pytest.mark.parametrize("keys", [("state",), ("action",), ("state", "action")])
def test_a_glitch_or_a_reset_still_is_one(keys):
    broken = ARM[1] | {key: leaping(ARM[1], 30, key)[key] for key in keys}
    assert [line.split()[:2] for line in sorted(problems(changed(ARM, 1, **broken)))] == [
        [f"'{key}'", "jumps"] for key in sorted(keys)
    ]


def test_a_real_hands_quick_fingers_raise_nothing():
    assert problems(reference_file("datasets/demogen/bear.zarr")) == []


def test_an_action_that_only_loosely_goes_with_a_position_may_leap_among_increments():
    random, episodes = np.random.default_rng(0), []
    for number, each in enumerate(ARM):
        steps = np.diff(each["state"][:, :3], axis=0)
        spin = np.sin(np.arange(59) / 9 + random.uniform(0, 6)) + 3.0 * (np.arange(59) > 0) * (number == 1)
        episodes.append({"state": each["state"][:-1, :3], "action": np.c_[steps, spin]})
    assert not problems(episodes)


def test_an_outcome_counts_under_a_stride_and_beside_a_dataset_without_any():
    episodes = [each | {"success": (np.arange(60) == 59 - n % 2) & (n != 3)} for n, each in enumerate(ARM)]
    assert screened(episodes, stride=2).training == [0, 1, 2, 4, 5, 6, 7]
    found = screened(arm(2, seed=1), more_paths=[str(stored("npz", episodes))])
    assert found.training == [0, 1, 2, 3, 4, 6, 7, 8, 9]


def test_an_episode_without_a_verdict_is_no_failure(capsys):
    verdicts = [{"episode_success": value} for value in (1.0, 0.0, np.nan)] + [{}] * 5
    assert screened([each | own for each, own in zip(ARM, verdicts, strict=True)]).training == [0, *range(2, 8)]
    assert len(warnings(capsys)) == 1


@pytest.mark.parametrize("follows", [False, True])
def test_an_arm_that_is_shown_to_rest_stays_in(follows, capsys):
    jitter = np.random.default_rng(0).normal(0, 0.2, (60, 6))
    slow = arm(8, 20)  # so that a step is a fair part of the range
    assert len(screened([*slow, {"state": follows * jitter[1:], "action": jitter[:-1]}]).training) == 9
    assert not warnings(capsys)


def test_a_finer_task_and_a_gripper_that_seldom_closes_stop_nothing():
    assert len(screened(ARM + arm(2, seed=1, scale=0.09)).training) == 10
    settling = 1e-5 * np.linspace(0, 1, 60)
    episodes = [each | {"gripper": settling + (n < 2) * (np.arange(60) > 30)} for n, each in enumerate(ARM)]
    assert len(screened(episodes).training) == 8


def test_a_shared_scripted_start_makes_no_copy_and_hides_none():
    paths = [np.vstack([ARM[0]["state"][:51], each["state"][51:]]) for each in ARM]
    assert find_copies(dict(enumerate(map(row_hashes, paths)))) == {}
    assert find_copies(dict(enumerate(map(row_hashes, [*paths, paths[5][2:]])))) == {8: 5}


def test_zeros_that_zarr_left_out_for_a_rest_are_no_hole():
    path = stored("zarr", ARM)
    actions = everything(open_source(path), "action")
    actions[130:165] = 0
    zarr.open_group(path).create_array("data/action", data=actions, chunks=(20, 6), overwrite=True)
    assert not (path / "data/action/7.0").exists() and len(screened(path).training) == 8


def test_a_camera_that_reaches_into_the_dark_or_lights_up_at_a_touch_is_sound(capsys):
    def lit(episode, light):
        return (episode["camera"] * light[:, None, None, None]).astype(np.uint8)

    frames = np.arange(60)
    episodes = changed(FILMED, 1, camera=lit(FILMED[1], np.interp(frames, [15, 35], [1, 0])))
    episodes = [each | {"touch": lit(FILMED[0], abs(frames - 45) < 6)} for each in episodes]
    found = screened(episodes)
    assert (found.obs_keys, found.training, warnings(capsys)) == (["camera", "state", "touch"], [0, 1, 2, 3], [])


def test_a_camera_that_froze_for_good_after_the_first_episode_stops_the_run():
    with pytest.raises(UserError, match="'camera' is frozen in 3 of the 4"):
        screened([FILMED[0], *(each | {"camera": FILMED[0]["camera"][[-1] * 60]} for each in FILMED[1:])])


def test_a_slow_depth_camera_is_named_and_a_live_one_is_not():
    def with_depth(shown):
        clock = {"timestamp": np.arange(120) / 30}
        return [each | clock | {"depth": 500 + each["camera"][shown, ..., 0].astype("u2")} for each in recording(2)]

    assert one_with(problems(with_depth(np.arange(120) // 40 * 40)), "'depth'", "0.75 new images a second")
    assert not problems(with_depth(np.arange(120)))


@pytest.mark.parametrize(
    ("key", "times", "rate"),
    [
        ("timestamp_ms", 55 * np.arange(60), 18.18),
        ("timestamp", 1_750_000_000 * 10**9 + 55_000_000 * np.arange(60), 18.18),
        ("time", 1.75e9 + 0.055 * np.arange(60), 18.18),
        ("time", np.linspace(0, 1, 60), None),
    ],
)
def test_a_clock_gives_the_rate_if_its_name_or_its_date_tells_the_unit(key, times, rate):
    assert open_source([each | {key: times} for each in ARM]).fps == rate


def test_one_loop_on_a_slower_day_is_no_other_rate():
    other = write_arm(Path("b"), arm(seed=1), fps=28.5)
    assert dataset(write_arm(Path("a"), ARM), more_paths=[str(other)]).source.fps == 30


def test_a_run_from_before_the_screening_still_leaves_out_the_few_short_cameras():
    data = stored("npz", changed(FILMED, 1, camera=FILMED[1]["camera"][:-1]))
    assert (screened(data).training, screened(data, screen=False).training) == ([0, 1, 2, 3], [0, 2, 3])


def test_a_policy_that_learnt_its_instructions_in_quotes_is_given_them_so():
    episodes = [ARM[0] | {"task": "open it"}, ARM[1] | {"task": "shut it"}]
    order = ColumnNames({}, (), sentences={'"open it"', "shut it"})
    source = open_dataset(DataSettings(), episodes, order=order).source
    assert [whole(source, "task", episode)[0] for episode in (0, 1)] == ['"open it"', "shut it"]
