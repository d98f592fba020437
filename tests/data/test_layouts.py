"""Home-made HDF5 and NumPy files give their episodes, or a refusal that shows what they hold."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest

from diffpolicy import UserError
from diffpolicy.data.formats import open_source
from tests.data.reading import dataset, everything, problem_with, whole
from tests.data.writers import ends_of, joined, make_episodes

EPISODES = make_episodes([7, 12, 5, 9, 6, 8, 11, 4, 10, 13, 14], size=(8, 8))
EQUAL = make_episodes([6] * 10, size=(8, 8))


def save(path, arrays, **attributes):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
            file.attrs.update(attributes)
    return path


def named(pattern, episodes):
    return {pattern.format(n=n, key=key): values for n, each in enumerate(episodes) for key, values in each.items()}


def flat(episodes, prefix=""):
    return {prefix + key: joined(episodes, key) for key in episodes[0]}


def assert_reads(path, episodes):
    found = dataset(path)
    assert (found.obs_keys, list(found.source.problems)) in ((["camera", "state"], []), (["state", "camera"], []))
    assert found.source.episode_lengths == [len(each["action"]) for each in episodes]
    for key in episodes[0]:
        np.testing.assert_array_equal(everything(found.source, key), joined(episodes, key))
    return found.source


@pytest.mark.parametrize("episodes", [EPISODES, EQUAL], ids=["unequal", "equal"])
@pytest.mark.parametrize(
    ("file", "pattern"),
    [
        ("d.h5", "episode_{n}/{key}"),
        ("d.h5", "data/run{n}/{key}"),
        ("d.h5", "kitchen/2024-05-{n:02}/{key}"),
        ("d.h5", "{key}/traj_{n}"),
        ("d.h5", "{key}/{n}"),
        ("d.npz", "ep{n}/{key}"),
        ("d.npz", "{key}_{n}"),
    ],
)
def test_episodes_that_are_named_in_one_file(file, pattern, episodes):
    assert assert_reads(save(file, named(pattern, episodes)), episodes).format == {"d.h5": "hdf5", "d.npz": "npz"}[file]


ENDS = ends_of(EPISODES)
ROWS = np.arange(ENDS[-1])
MARKS = {
    "meta/episode_ends": {"meta/episode_ends": ENDS},
    "traj_lengths": {"traj_lengths": np.diff(ENDS, prepend=0)},
    "episode_starts": {"episode_starts": np.isin(ROWS, [0, *ENDS])},
    "episode_index": {"episode_index": np.searchsorted(ENDS, ROWS, "right")},
    "D4RL's": {"terminals": np.isin(ROWS + 1, ENDS[::2]), "timeouts": np.isin(ROWS + 1, ENDS[1::2])},
    "an end flag": {"episode_end": np.isin(ROWS + 1, ENDS)},
    "episode_number": {"episode_number": np.searchsorted(ENDS, ROWS, "right"), "seq": ROWS},
    "a step counter": {"step": np.concatenate([np.arange(len(each["action"])) for each in EPISODES])},
}


@pytest.mark.parametrize(("file", "marks"), [(("d.h5", "d.npz")[n % 2], marks) for n, marks in enumerate(MARKS)])
def test_episodes_that_lie_end_to_end(file, marks):
    source = assert_reads(save(file, flat(EPISODES, "data/" * marks.startswith("meta")) | MARKS[marks]), EPISODES)
    assert len({repr(source.origin("camera", episode)) for episode in range(len(EPISODES))}) == len(EPISODES)


@pytest.mark.parametrize("files", ["data.npz", "data.h5", "{key}.npz", "{key}.h5", "{key}.npy"])
def test_episodes_that_are_folders(files):
    for number, episode in enumerate(EPISODES):
        for key, values in episode.items():
            (path := Path(f"d/take {number}") / files.format(key=key)).parent.mkdir(parents=True, exist_ok=True)
            if path.suffix == ".npy":
                np.save(path, values)
            else:
                save(path, {"arr_0": values} if "{" in files else episode)
    assert_reads("d", EPISODES)


def test_several_files_of_groups_keep_each_groups_instruction_and_outcome():
    for day in range(2):
        with h5py.File(save(f"d/day{day}.h5", named("ep{n}/{key}", EPISODES[2 * day :][:2]), fps=15), "a") as file:
            for name, group in file.items():
                group.attrs.update(instruction=f"{name} of {day}", success=(name, day) != ("ep0", 1))
    found = dataset("d", val_fraction=0)
    assert (found.training, found.source.fps, found.source.label(3)) == ([0, 1, 3], 15, "day1/ep1")
    assert whole(found.source, "task", 3)[0] == "ep1 of 1"


def test_numbered_cameras_and_a_flickering_done_do_not_split_an_episode():
    done = np.isin(np.arange(14), [5, 6, 7, 11, 12, 13])
    for number in range(2):
        last = EPISODES[-1]
        save(
            f"d/episode_{number}.h5",
            {"action": last["action"] + number, "done": done, "rgb/0": last["camera"], "rgb/1": last["camera"]},
        )
    assert open_source("d").episode_lengths == [14, 14] and open_source("d/episode_0.h5").episode_lengths == [14]


REACH = np.linspace([0, 1, 2], [1, 3, 0], 50)
DOUBTFUL = {
    "no marks": (dict.fromkeys(("state", "action"), np.tile(REACH, (3, 1))), "rows 50, 100"),
    "time last": (dict.fromkeys(("state", "action"), REACH.T), r"action \(3, 50\)"),
    "one-number actions, stacked": ({"action": np.ones((9, 50)), "state": np.ones((9, 50, 2))}, "second axis"),
    "environments": ({"action": np.ones((50, 4, 2)), "dones": np.zeros((50, 4))}, "side by side"),
    "episodes on the first axis": (
        {key: np.stack([e[key] for e in EQUAL]) for key in EQUAL[0]},
        r"action \(10, 6, 7\)",
    ),
    "on the second": ({key: np.stack([e[key] for e in EQUAL], 1) for key in EQUAL[0]}, r"action \(6, 10, 7\)"),
    "two arms": ({f"{side}/{key}": v for side in ("left", "right") for key, v in EQUAL[0].items()}, "left/action"),
    "two robots": (named("{key}_{n}", EQUAL[:2]), r"action_1 \(6, 7\)"),
    "an unknown index": (flat(EPISODES) | {"cuts": ENDS}, "'cuts' has 11 rows for 99"),
    "wrong lengths": (flat(EPISODES) | {"traj_lengths": [5, 5]}, "does not add up"),
    "a group a step": (named("{n}/{key}", [{k: v[n] for k, v in EQUAL[0].items()} for n in range(6)]), "single step"),
    "no known name": ({"u": np.ones((99, 2)), "x": np.ones((40, 3))}, r"u \(99, 2\), x \(40, 3\)"),
}


@pytest.mark.parametrize(
    ("layout", "file"),
    [(layout, file) for layout in DOUBTFUL for file in ("d.h5", "d.npz") if (layout, file) != ("two arms", "d.npz")],
)
def test_a_doubtful_layout_is_shown_and_refused(layout, file):
    arrays, shown = DOUBTFUL[layout]
    with pytest.raises(UserError, match=f"(?s)Cannot tell the episodes.*{shown}.*diffpolicy.train"):
        open_source(save(file, arrays))


@pytest.mark.parametrize("file", ["d.h5", "d.npz"])
def test_the_python_in_a_refusal_runs(file, refused, monkeypatch):
    message = refused("train", f"data.path={save(file, flat(EPISODES) | {'cuts': ENDS})}")
    monkeypatch.setattr("diffpolicy.train", (given := []).append)
    names = {"STATE": "state", "ACTION": "action", "EPISODE_BOUNDS": zip([0, *ENDS], ENDS, strict=False)}
    exec("\n".join(line.strip() for line in message.splitlines() if line.startswith(" ")), names)
    np.testing.assert_array_equal(whole(open_source(given[0]), "state", 1), EPISODES[1]["state"])


def maniskill(number, steps, observed=True):
    """As its RecordEpisode wrapper lays an episode out."""
    rows = number + np.arange(steps + 1.0)[:, None] * [1, 2]
    arrays = {"actions": -rows[1:], "terminated": np.arange(steps) % 3 == 1, "truncated": np.zeros(steps, bool)}
    arrays |= {"success": (np.arange(steps) == steps - 1) & (number != 1), "env_states/actors/cube": rows}
    if observed:
        arrays |= {"obs/agent/qpos": rows, "obs/sensor_param/top/intrinsic_cv": np.ones((steps + 1, 3, 3))}
        arrays |= {"obs/sensor_data/top/rgb": np.ones((steps + 1, 40, 40, 3), "u1")}
        arrays |= {
            f"obs/sensor_data/top/{key}": np.ones((steps + 1, 40, 40, 1), "i2") for key in ("depth", "segmentation")
        }
    return {f"traj_{number}/{key}": values for key, values in arrays.items()}


def test_maniskill_has_an_episode_a_group_and_each_action_follows_its_observation():
    save("d/trajectory.h5", {key: values for n in range(11) for key, values in maniskill(n, 5 + n).items()})
    Path("d/trajectory.json").write_text(json.dumps({"env_info": {"env_kwargs": {"sim_config": {"control_freq": 20}}}}))
    found = dataset("d", val_fraction=0)
    source = found.source
    assert (source.format, source.fps, source.episode_lengths, list(source.problems)) == (
        "maniskill",
        20,
        [*range(5, 16)],
        [],
    )
    assert found.obs_keys == ["obs/agent/qpos", "obs/sensor_data/top/depth", "obs/sensor_data/top/rgb"]
    assert found.training == [0, *range(2, 11)]
    assert (whole(source, "obs/agent/qpos", 10)[0, 0], whole(source, "actions", 10)[0, 0]) == (10, -11)
    with pytest.raises(UserError, match="replay_trajectory"):
        dataset(save("raw.h5", maniskill(0, 5, observed=False)))


def test_a_libero_suite_is_one_dataset_with_each_tasks_instruction():
    environment = {"type": 1, "env_name": "Libero_Tabletop", "env_kwargs": {"robots": ["Panda"], "control_freq": 20}}
    stated = {
        "a_demo": '"open the drawer"',
        "b_demo": list("lift the bowl"),
        "KITCHEN_SCENE3_turn_on_the_stove_demo": None,
    }
    for number, (name, sentence) in enumerate(stated.items()):
        episode = EPISODES[number]
        arrays = {
            "actions": episode["action"],
            "obs/agentview_rgb": episode["camera"],
            "robot_states": episode["state"],
        }
        with h5py.File(save(f"suite/{name}.hdf5", named("data/demo_{n}/{key}", [arrays])), "a") as file:
            file["data"].attrs["env_args"] = json.dumps(environment)
            if sentence:
                file["data"].attrs.update(
                    bddl_file_name="x.bddl", problem_info=json.dumps({"language_instruction": sentence})
                )
    Path("suite/c_demo.hdf5").write_text("cut short")
    found = dataset("suite")
    assert (found.source.format, found.source.fps, found.obs_keys) == ("libero", 20, ["obs/agentview_rgb", "task"])
    assert [whole(found.source, "task", e)[0] for e in range(3)] == [
        "turn on the stove",
        "open the drawer",
        "lift the bowl",
    ]
    assert problem_with(found.source, "c_demo")
    assert not open_source("suite/a_demo.hdf5").simulator


@pytest.mark.parametrize("suffix", ["h5", "npz"])
def test_a_file_named_as_one_episode_stays_whole_and_may_state_its_rate(suffix):
    for number in range(2):
        extras = {"done": np.isin(np.arange(50), [40, 49]), "seq": np.arange(50), "fps": 25}
        save(f"d/episode_{number}.{suffix}", {"action": number + REACH, "state": REACH, "obstacle": -REACH} | extras)
    found = dataset("d")
    assert (found.source.episode_lengths, found.source.fps, list(found.source.problems)) == ([50, 50], 25, [])
    assert found.obs_keys == ["obstacle", "state"]


def test_videos_beside_the_arrays_are_not_passed_over():
    for number in range(2):
        save(f"d/take{number}/data.npz", {"action": number + REACH, "state": REACH}).with_name("top.mp4").touch()
    with pytest.raises(UserError, match="would have no camera"):
        dataset("d")
