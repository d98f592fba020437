import json

import numpy as np
import pytest

from diffpolicy import UserError
from diffpolicy.cli.main import main
from diffpolicy.data.keys import KeyInfo
from tests.data import writers
from tests.data.reading import dataset, everything, whole
from tests.data.writers import CAMERA, joined, make_episodes
from tests.helpers import TINY, make_trainer, write_zarr

EPISODES = make_episodes([7, 12, 5, 6, 9])


@pytest.fixture
def masked(tmp_path):
    masks = {"train": [0, 1, 4], "valid": [2], "few": [0, 2]}
    return writers.write_robomimic(tmp_path / "masked.hdf5", EPISODES, masks)


@pytest.mark.parametrize(
    ("settings", "training", "validation"),
    [
        ({}, [0, 1, 4], [2]),
        ({"val_fraction": 0}, [0, 1, 2, 3, 4], []),
        ({"val_mask": "few"}, [1, 3, 4], [0, 2]),
        ({"train_mask": "few", "val_mask": "valid"}, [0], [2]),
        ({"train_mask": "few"}, [2], [0]),
        ({"train_mask": "all"}, [1, 2, 3, 4], [0]),
        ({"train_mask": "train", "val_mask": "valid", "episodes": [1, 2, 3]}, [1], [2]),
    ],
)
def test_masks_split_the_episodes(masked, capsys, settings, training, validation):
    found = dataset(masked, **settings)
    assert (found.training, found.validation) == (training, validation)
    assert ("by the masks train and valid" in capsys.readouterr().out) == (not settings)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"train_mask": "trian"}, "Did you mean 'train'"),
        ({"train_mask": "valid", "val_mask": "valid"}, "No episode is left"),
        ({"train_mask": "valid", "episodes": [0]}, "No episode is left"),
        ({"weights": [1, 2]}, "2 numbers for 1 datasets"),
    ],
)
def test_impossible_choices_are_refused(masked, settings, named):
    with pytest.raises(UserError, match=named):
        dataset(masked, **settings)


@pytest.mark.parametrize("stride", [2, 5, 40])
def test_a_stride_takes_every_nth_frame_of_each_episode(tmp_path, monkeypatch, stride):
    monkeypatch.setattr("diffpolicy.data.views.READ_BYTES", 7000)
    source = dataset(writers.write_lerobot(tmp_path / "d", EPISODES, "v3.0"), stride=stride).source
    assert source.fps == 30 / stride
    for key, ours in (("action", "action"), (CAMERA, "camera")):
        np.testing.assert_array_equal(everything(source, key), np.concatenate([e[ours][::stride] for e in EPISODES]))


def test_datasets_of_different_formats_join_through_aliases(tmp_path, masked, capsys):
    others = make_episodes([4, 4, 4], seed=1, size=(32, 64))
    for episode in others:
        episode["camera"][:] = 90
    path = writers.write_buffer(tmp_path / "other.zarr", [e | {"force": e["state"] + 1} for e in others])
    aliases = {"state": "obs/arm/joints", "camera": "obs/agentview_image"}
    found = dataset(masked, more_paths=[str(path)], aliases=aliases)
    assert (found.obs_keys, found.action_keys) == (["state", "camera"], ["actions"])
    assert (found.training, found.validation) == ([0, 1, 4, 6, 7], [2, 5])
    np.testing.assert_array_equal(everything(found.source, "actions"), joined(EPISODES + others, "action"))
    np.testing.assert_array_equal(whole(found.source, "camera", 7), np.full((4, 16, 32, 3), 90))
    assert "Unshared  force" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"'force'.*masked\.hdf5 does not have it"):
        dataset(masked, more_paths=[str(path)], obs_keys=["force"])


def test_datasets_with_different_actions_are_refused(tmp_path):
    paths = [write_zarr(tmp_path / f"{n}.zarr", {"action": np.ones((4, n)), "s": np.ones(4)}, [4]) for n in (2, 3)]
    with pytest.raises(UserError, match=r"shape \(2,\) in .*2\.zarr.*shape \(3,\) in .*3\.zarr"):
        dataset(paths[0], more_paths=[str(paths[1])])


def test_weights_set_each_datasets_share_of_the_samples(tmp_path):
    paths = [
        write_zarr(tmp_path / f"{value}.zarr", {"action": np.full((n, 1), value), "s": np.ones((n, 2))}, [n // 2, n])
        for value, n in ((0.0, 200), (1.0, 20))
    ]
    options = [f"data.more_paths=[{paths[1]}]", "data.weights=[1,3]", "data.val_fraction=0"]
    windows = make_trainer(paths[0], *options).windows
    assert windows.batch(np.arange(len(windows))).actions.mean() == pytest.approx(0.75, abs=0.01)


def test_a_short_name_finds_its_observation_and_an_alias_joins_vectors(masked):
    found = dataset(masked, obs_keys=["agentview_image", "both"], aliases={"both": "obs/arm/joints + states[:1]"})
    state = EPISODES[0]["state"]
    np.testing.assert_array_equal(whole(found.source, "both", 0), np.hstack([state, 2 * state[:, :1]]))
    np.testing.assert_array_equal(whole(found.source, "agentview_image", 0), EPISODES[0]["camera"])


def test_copies_of_the_action_are_found_in_any_type_and_when_joined(tmp_path):
    action = np.random.default_rng(0).random((6, 4))
    arrays = {"action.a": action[:, :3], "action.b": action[:, 3], "all": action.astype("f4"), "last": action[:, 3:]}
    clocks = dict.fromkeys(["t", "timestamps/camera", "frame_number", "observation.rewards.dense"], np.arange(6))
    found = dataset(write_zarr(tmp_path / "d.zarr", arrays | clocks | {"state": action + 1e-3}, [6]))
    assert (found.action_keys, found.obs_keys) == (["action.a", "action.b"], ["state"])


@pytest.mark.parametrize(
    ("shape", "dtype", "kind"),
    [
        ((48, 64), "u2", "depth"),
        ((1, 48, 64), "f4", "depth"),
        ((48, 64, 1), "u1", "image"),
        ((48, 64), "u1", "other"),
        ((48, 64), "?", "other"),
        ((32, 32), "f4", "vector"),
        ((256, 3), "f4", "vector"),
        ((512, 6), "f2", "point_cloud"),
        ((2048,), "f4", "other"),
        ((), "U", "text"),
    ],
)
def test_kinds(shape, dtype, kind):
    assert KeyInfo(shape, np.dtype(dtype)).kind == kind


def test_a_run_on_several_datasets_with_a_missing_video_resumes(tmp_path):
    first, second = (writers.write_lerobot(tmp_path / name, EPISODES) for name in "ab")
    next(second.rglob("episode_000000.mp4")).unlink()
    options = [f"data.path={first}", f"data.more_paths=[{second}]", "data.weights=[1,2]", "data.stride=2"]
    assert main(["train", "task=custom", "run_dir=run", *options, *TINY, "train.stop_at=1"]) == 0
    assert main(["train", "resume=run"]) == 0
    assert (tmp_path / "run/checkpoints/step_00000002").exists()


def test_detection_tells_poses_from_counters_and_instructions_from_other_text(tmp_path):
    random, words = np.random.default_rng(0), np.array([b"a", b"a", b"b", b"b"])
    observed = {"tcp_in_base_frame": random.random((4, 7)), "language_instruction": words}
    others = {
        "action.arm": random.random((4, 6)),
        "action.timestamp": np.arange(4.0),
        "action_valid": np.ones(4, bool),
        "master_actions.joint.position": random.random((4, 6)),
        "__index_level_0__": np.arange(4),
        "image_path": words,
    }
    found = dataset(write_zarr(tmp_path / "d.zarr", observed | others, [2, 4]))
    assert (found.action_keys, set(found.obs_keys)) == (["action.arm"], set(observed))


def test_episodes_that_a_datasets_own_split_omits_are_named(masked, capsys):
    dataset(masked)
    assert "episode demo_3, which neither mask has" in capsys.readouterr().out


def test_columns_named_in_another_order_are_matched_by_name(tmp_path):
    shuffled = [episode | {"state": episode["state"][:, [1, 2, 0, 3]]} for episode in EPISODES[:2]]
    first, second = (
        writers.write_lerobot(tmp_path / name, episodes, embedded=True)
        for name, episodes in (("a", EPISODES[:2]), ("b", shuffled))
    )
    features = json.loads((second / "meta/info.json").read_text())["features"]
    features["observation.state"]["names"] = list("bcad")
    writers.edit_json(second / "meta/info.json", features=features)
    source = dataset(first, more_paths=[str(second)]).source
    np.testing.assert_array_equal(everything(source, "observation.state"), joined(EPISODES[:2] * 2, "state"))
