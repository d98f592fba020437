import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import torch

from diffpolicy import UserError
from diffpolicy.cli.main import main
from diffpolicy.data import formats
from diffpolicy.data.formats import open_source
from tests.data import writers
from tests.data.reading import dataset, everything, problem_with, whole, windows_of
from tests.data.writers import FORMATS, joined, make_episodes
from tests.helpers import ROOT, TINY, reference_file, write_zarr

EPISODES = make_episodes()


def samples(found, state, camera, cache_dir):
    (action,) = found.action_keys
    windows = windows_of(found.source, [state], [camera], action, found.training, cache_dir, horizon=4, history_steps=2)
    batch = windows.batch(torch.randperm(len(windows), generator=torch.Generator().manual_seed(0)))
    return batch.actions, batch.vectors[state], batch.frames[camera], batch.action_mask


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    path = writers.write_buffer(tmp_path_factory.mktemp("expected") / "d.zarr", EPISODES)
    return samples(dataset(path), "state", "camera", None)


@pytest.mark.parametrize("name", FORMATS)
def test_the_same_episodes_give_identical_samples_in_every_format(tmp_path, expected, name):
    write, keys = FORMATS[name]
    (folder := tmp_path / "my [data], größe").mkdir()
    found = dataset(write(folder, EPISODES))
    assert (found.source.format, list(found.source.problems)) == (name.split(",")[0], [])
    assert {key for key in found.obs_keys if not key.startswith(("robot0_eef", "robot0_gripper"))} == set(keys)
    np.testing.assert_array_equal(everything(found.source, keys[1]), joined(EPISODES, "camera"))
    for cache_dir in (None, tmp_path / "cache"):
        torch.testing.assert_close(samples(found, *keys, cache_dir), expected, rtol=0, atol=0)


def test_a_folder_with_one_dataset_opens_it_and_one_with_several_lists_them(tmp_path):
    path = writers.write_robomimic(tmp_path / "a.hdf5", EPISODES)
    assert open_source(tmp_path).path == path
    writers.write_robomimic(tmp_path / "b.hdf5", EPISODES)
    with pytest.raises(UserError, match=r"2 datasets: .*a\.hdf5, .*b\.hdf5.*more_paths"):
        open_source(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("d.hdf5", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("d.hdf5", b"", "is empty"),
        ("d.hdf5", b"words", "damaged"),
        ("d.tar.gz", b"words", "Unpack"),
        ("d.csv", b"1,2", "not a dataset in a known format"),
    ],
)
def test_a_file_that_is_no_dataset_is_explained(tmp_path, name, content, named):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=named):
        open_source(tmp_path / name)


def test_robomimic_demos_go_by_number_and_only_obs_is_observed(tmp_path):
    episodes = make_episodes(range(2, 14))
    found = dataset(writers.write_robomimic(tmp_path / "d.hdf5", episodes))
    assert list(found.source.episode_lengths) == list(range(2, 14))
    assert (found.source.label(10), found.source.fps) == ("demo_10", 20)
    assert found.obs_keys == ["obs/agentview_image", "obs/arm/joints"]


def test_robomimic_keys_that_disagree_with_the_actions_are_named(tmp_path, capsys):
    path = writers.write_robomimic(tmp_path / "d.hdf5", EPISODES, {"train": [0, 7]})
    with h5py.File(path, "a") as file:
        for name, demo in file["data"].items():
            steps = len(demo["actions"])
            demo["obs/stacked"], demo["obs/one_more"] = np.ones((3 * steps, 3)), np.arange(steps + 1.0)
            demo["obs/wider"] = np.ones((steps, 3 if name == "demo_2" else 2))
        file["data/demo_1/obs/rare"] = np.ones((12, 2))
        file["data/demo_5/obs/alone"] = np.ones((12, 2))
    found = dataset(path, val_fraction=0)
    source = found.source
    assert found.obs_keys == ["obs/agentview_image", "obs/arm/joints", "obs/one_more", "obs/wider"]
    assert (len(source.episode_lengths), found.training) == (3, [0, 1])
    assert "next_obs/*, states: not under obs/\nIgnores   obs/rare: only 1 of the 3" in capsys.readouterr().out
    assert whole(source, "obs/one_more", 2).tolist() == [0, 1, 2, 3, 4]
    assert problem_with(source, "obs/stacked", "21 rows for 7")
    assert problem_with(source, "obs/wider", "demo_2", "(3,)")
    assert problem_with(source, "obs/rare", "demo_0, demo_2")
    assert problem_with(source, "demo_5", "no 'actions'")
    assert problem_with(source, "mask/train", "demo_7")
    with pytest.raises(UserError, match="21 rows for 7"):
        dataset(path, obs_keys=["obs/stacked"])


def test_isaac_lab_extras_are_understood(tmp_path):
    path = writers.write_robomimic(tmp_path / "d.hdf5", EPISODES)
    with h5py.File(path, "a") as file:
        file["data"].attrs["env_args"] = '{"type": 2, "sim_args": {"dt": 0.01, "decimation": 5}}'
        for name, demo in file["data"].items():
            steps = len(demo["actions"])
            demo.attrs["success"], demo.attrs["ep_meta"] = name != "demo_1", f'{{"lang": "stack {name}"}}'
            demo["initial_state/robot/pose"], demo["obs/datagen_info/target"] = np.ones((1, 7)), np.ones((steps, 4, 4))
            demo["obs/actions"], demo["obs/depth"] = np.ones((steps, 7)), np.ones((steps, 40, 40, 1), ">f4")
            demo["obs/seg_instance"] = np.ones((steps, 40, 40, 1), "i4")
        file["data/demo_3/initial_state/robot/pose"] = np.ones((1, 7))
    found = dataset(path, train_mask="successful", val_fraction=0)
    assert found.obs_keys == ["obs/agentview_image", "obs/arm/joints", "obs/depth", "task"]
    assert (found.training, found.source.fps) == ([0, 2], 20)
    assert whole(found.source, "task", 2).tolist() == ["stack demo_2"] * 5
    assert torch.from_numpy(whole(found.source, "obs/depth", 0)).eq(1).all()
    assert dataset(path, val_fraction=0).training == [0, 2]


def test_aloha_jpegs_come_out_as_opencv_decodes_them(tmp_path):
    cv2 = pytest.importorskip("cv2")
    episodes = make_episodes([3])
    episodes[0]["camera"][:] = np.array([[200, 90, 20], [10, 20, 30], [0, 0, 250]])[:, None, None]
    path = writers.write_aloha(tmp_path / "d", episodes, "JPEG") / "episode_0.hdf5"
    frames = whole(open_source(path), "observations/images/top", 0)
    np.testing.assert_allclose(frames.astype(int), episodes[0]["camera"], atol=3)
    with h5py.File(path) as file:
        np.testing.assert_array_equal(frames, [cv2.imdecode(row, 1) for row in file["observations/images/top"]])


def test_aloha_joins_the_base_action_and_names_unreadable_episodes(tmp_path):
    folder = writers.write_aloha(tmp_path / "d", make_episodes([3] * 11))
    for number in range(11):
        with h5py.File(folder / f"episode_{number}.hdf5", "a") as file:
            file["base_action"] = np.full((3, 2), number)
    (folder / "episode_0.hdf5").write_bytes((folder / "episode_0.hdf5").read_bytes()[:3000])
    (folder / "._episode_1.hdf5").write_bytes(b"what macOS leaves behind")
    found = dataset(folder, episodes=[2, 10], val_fraction=0)
    assert found.action_keys == ["action", "base_action"]
    assert [whole(found.source, "base_action", episode)[0, 0] for episode in found.training] == [2, 10]
    assert found.source.problems == [problem_with(found.source, "episode_0.hdf5", "copy it again")]


def test_hdf5_images_and_text_of_varying_length_behind_a_link(tmp_path):
    path = writers.write_robomimic(tmp_path / "real.hdf5", EPISODES[:1])
    with h5py.File(path, "a") as file:
        demo = file["data/demo_0"]
        images = demo.create_dataset("obs/packed", (7,), h5py.vlen_dtype(np.uint8))
        for row, frame in enumerate(EPISODES[0]["camera"]):
            images[row] = np.frombuffer(writers.encoded(frame), np.uint8)
        demo["obs/said"], demo["language_instruction"] = list("abcdefü"), "pour"
    with h5py.File(tmp_path / "links.hdf5", "w") as file:
        file["data/demo_4"] = h5py.ExternalLink("real.hdf5", "data/demo_0")
        file["data/demo_5"] = h5py.ExternalLink("gone.hdf5", "data/demo_0")
    source = open_source(tmp_path / "links.hdf5")
    np.testing.assert_array_equal(whole(source, "obs/packed", 0), EPISODES[0]["camera"])
    assert [whole(source, key, 0)[-1] for key in ("obs/said", "task")] == ["ü", "pour"]
    assert problem_with(source, "Leaving out episode demo_5")


def test_an_array_that_was_never_written_is_named(tmp_path):
    folder = writers.write_aloha(tmp_path / "d", EPISODES)
    with h5py.File(folder / "episode_1.hdf5", "a") as file:
        del file["observations/qpos"]
        file.create_dataset("observations/qpos", (12, 4), "f4")
    assert problem_with(open_source(folder), "qpos", "episode_1.hdf5", "no values")


@pytest.mark.parametrize(("frames", "is_usable"), [(1500, True), (1468, True), (1467, False)])
def test_real_robot_steps_take_every_third_frame_and_ten_repeats_at_most(tmp_path, frames, is_usable):
    times = 1672900000.05 + np.arange(500) * 0.1
    write_zarr(tmp_path / "replay_buffer.zarr", {"action": np.ones((500, 2)), "timestamp": times}, [500])
    writers.write_video(tmp_path / "videos/0/3.mp4", writers.numbered_frames(range(frames)), lossless=False)
    if is_usable:
        shown = writers.numbers_shown(whole(open_source(tmp_path), "camera_3", 0))
        assert shown == [min(3 * step, frames - 1) for step in range(500)]
    else:
        with pytest.raises(UserError, match=r"episode 0.*3\.mp4 lacks 11 of"):
            dataset(tmp_path)


def test_a_real_robot_buffer_without_its_videos_says_so(tmp_path):
    root = writers.write_real_robot(tmp_path / "d", EPISODES)
    for path in (root / "replay_buffer.zarr", shutil.make_archive(str(root), "zip", root)):
        assert problem_with(open_source(path), "videos", "not read")


def test_the_documented_example_adds_a_format(tmp_path, monkeypatch):
    example, *_ = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    exec(example, module := {})
    monkeypatch.setattr(formats, "_formats", lambda: [SimpleNamespace(**module)])
    for number, episode in enumerate(EPISODES):
        header = [f"{key}.{n}" for key in ("state", "action") for n in range(episode[key].shape[1])]
        values = np.hstack([episode["state"], episode["action"]])
        np.savetxt(tmp_path / f"episode_{number}.csv", values, delimiter=",", header=",".join(header), comments="")
    found = dataset(tmp_path)
    assert found.obs_keys == ["state"]
    np.testing.assert_array_equal(everything(found.source, "state"), joined(EPISODES, "state"))


def test_umi_joins_each_gripper_into_the_action(tmp_path):
    parts = {"eef_pos": 3, "eef_rot_axis_angle": 3, "gripper_width": 1, "demo_start_pose": 6}
    keys = [(f"robot{robot}_{part}", width) for robot in (0, 1) for part, width in parts.items()]
    arrays = {key: np.full((4, width), float(number)) for number, (key, width) in enumerate(keys)}
    found = dataset(write_zarr(tmp_path / "d.zarr", arrays, [4]))
    assert whole(found.source, "action", 0)[0].tolist() == [0, 0, 0, 1, 1, 1, 2, 4, 4, 4, 5, 5, 5, 6]
    assert sorted(found.obs_keys) == sorted(key for key in arrays if "demo" not in key)


def test_jpeg_xl_trains_with_two_workers(tmp_path):
    path = writers.write_umi(tmp_path / "d.zarr.zip", make_episodes([4], size=(32, 32)))
    assert main(["train", "task=custom", f"data.path={path}", "data.workers=2", "data.cache_dir=null", *TINY]) == 0


WITHOUT_EXTRAS = """
import sys
from types import SimpleNamespace
sys.modules.update(imagecodecs=None, h5py=None, pyarrow=None)
from diffpolicy.data import formats
from diffpolicy.data.formats import open_source
for path in sys.argv[1:]:
    try:
        open_source(path)
    except ValueError as error:
        print(error)
"""


def test_a_missing_package_comes_with_its_install_command(tmp_path):
    paths = [
        writers.write_umi(tmp_path / "u.zarr.zip", EPISODES),
        writers.write_robomimic(tmp_path / "r.hdf5", EPISODES),
        writers.write_aloha(tmp_path / "a", EPISODES),
        writers.write_lerobot(tmp_path / "l", EPISODES),
    ]
    lines = subprocess.check_output([sys.executable, "-c", WITHOUT_EXTRAS, *paths], cwd=ROOT, text=True).splitlines()
    for line, extra in zip(lines, ["umi", "hdf5", "hdf5", "lerobot"], strict=True):
        assert "pip install" in line
        assert f"[{extra}]" in line


def test_zarr_strings_are_text(tmp_path):
    arrays = {"action": np.ones((3, 2)), "instruction": np.array(["grün".encode(), b"red", b"red"])}
    source = open_source(write_zarr(tmp_path / "d.zarr", arrays, [1, 3]))
    assert source.keys["instruction"].kind == "text"
    assert everything(source, "instruction").tolist() == ["grün", "red", "red"]


def test_a_hub_address_is_read_from_the_hub_cache(tmp_path, monkeypatch):
    """The cache as the hub lays it out: a folder of links for each commit."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub/datasets--lab--cubes"
    (repository / "refs").mkdir(parents=True)
    for revision, commit, episodes in (("main", "a" * 40, EPISODES), ("v2.1", "b" * 40, EPISODES[:1])):
        (repository / "refs" / revision).write_text(commit)
        files = writers.write_lerobot(repository / "snapshots" / commit, episodes).rglob("*.*")
        for number, file in enumerate([file for file in files if file.is_file()]):
            file.symlink_to(file.rename(repository / f"blob-{revision}-{number}"))
    for address, count in (("hf://lab/cubes", 1), ("hf:/lab/cubes@main", 3), ("hf://datasets/lab/cubes@v2.1", 1)):
        source = dataset(address).source
        np.testing.assert_array_equal(everything(source, writers.CAMERA), joined(EPISODES[:count], "camera"))
    for address, named in (("hf://lab/other", "hf://lab/other is not cached"), ("hf://cubes", "owner/name")):
        with pytest.raises(UserError, match=named):
            open_source(address)


@pytest.mark.parametrize(
    ("name", "episodes", "frames", "observed", "named"),
    [
        ("demogen/bear.zarr", 3, 198, "point_cloud state", ""),
        ("demogen/egg.zarr", 3, 105, "point_cloud state", ""),
        ("demogen/jar.zarr", 1, 36, "agent_pos point_cloud", ""),
        ("gr00t_picknplace", 5, 2096, "ego_view state task", "egoview"),
        ("g1_bottle", 2, 736, "state cam_high", "98 of the 100"),
        ("droid_sample", 1, 722, "cartesian_position joint_positions gripper_position exterior_image_2_left", "wrist"),
        ("lerobot_tiny/lerobotv2", 2, 6, "state cam", ""),
        ("lerobot_tiny/lerobotv2-image", 2, 6, "state cam", ""),
        ("lerobot_tiny/lerobotv3", 2, 6, "state cam", ""),
        ("franka_reach/bctraj_10train_1valid.hdf5", 11, 1320, "obs/eef_pos", ""),
        ("franka_reach/aggr_dataset.hdf5", 19, 2280, "obs/eef_pos", "360 rows"),
        ("screwdriver_no_videos", 5, 1217, "state", "images.side"),
    ],
)
def test_other_peoples_datasets_are_counted_and_read(name, episodes, frames, observed, named):
    found = dataset(reference_file(f"datasets/{name}"))
    source = found.source
    assert (len(source.episode_lengths), sum(source.episode_lengths)) == (episodes, frames)
    assert len(found.training) + len(found.validation) == episodes
    assert [key.split(".")[-1] for key in found.obs_keys] == observed.split()
    assert problem_with(source, named) if named else not source.problems
    length = source.episode_lengths[-1]
    for key in found.obs_keys:
        assert source.read(key, episodes - 1, length - 2, length).shape == (2, *source.keys[key].shape)


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("broken_lfs_pointers/v21_apple_storage", "git lfs pull"),
        ("broken_lfs_pointers/v30_apple_storage", "git lfs pull"),
        ("broken_no_obs/rollout_traj.hdf5", "no 'obs' group"),
        ("broken_real_no_data", "has no 'data'"),
    ],
)
def test_other_peoples_broken_datasets_are_refused_with_the_cause(refused, name, named):
    assert named in refused("train", "task=custom", f"data.path={reference_file(f'datasets/{name}')}")
