"""Every dataset here is written by Minari, and what it reads back is the reference."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from gymnasium import spaces

import diffpolicy
from diffpolicy import UserError
from diffpolicy.cli.main import main
from diffpolicy.config.stored import read_config
from diffpolicy.data.formats import open_source
from tests.data.reading import dataset, problem_with, whole
from tests.helpers import TINY

minari = pytest.importorskip("minari")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")  # of missing authors and links

LENGTHS = [5, 3, *[2] * 9]  # past episode_10, which sorts before episode_2
CAMERA = spaces.Box(0, 255, (32, 40, 3), np.uint8)


def box(*shape):
    return spaces.Box(-1, 1, shape)


def sample(space, count):
    if isinstance(space, spaces.Dict):
        return {name: sample(part, count) for name, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(sample(part, count) for part in space)
    values = [space.sample() for _ in range(count)]
    return values if isinstance(space, spaces.Text) else np.stack(values)


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Returns the dataset's folder, and its episodes as Minari reads them."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def write(observations, actions=None, lengths=(5, 3), **options):
        actions = box(2) if actions is None else actions
        observations.seed(0)
        actions.seed(1)
        buffers = [
            minari.data_collector.EpisodeBuffer(
                observations=sample(observations, length + 1),
                actions=sample(actions, length),
                rewards=list(np.arange(length, dtype=float)),
                terminations=[False] * length,
                truncations=[False] * length,
                infos={
                    "height": np.ones((length + 1, 1)),
                    "success": np.arange(length + 1)[:, None] == length + length % 2,
                },
            )
            for length in lengths
        ]
        written = minari.create_dataset_from_buffers(
            "lab/arm-v0", buffers, observation_space=observations, action_space=actions, **options
        )
        return tmp_path / "lab/arm-v0", list(written.iterate_episodes())

    return write


@pytest.mark.parametrize("part", ["..", ".", "data", "data/main_data.hdf5"])
def test_each_action_pairs_with_the_observation_before_it(write, part):
    folder, episodes = write(box(4), lengths=LENGTHS)
    source = open_source((folder / part).resolve())
    assert (source.format, source.episode_lengths, source.problems) == ("minari", LENGTHS, [])
    for number, episode in enumerate(episodes):
        np.testing.assert_array_equal(whole(source, "state", number), episode.observations[:-1])
        np.testing.assert_array_equal(whole(source, "actions", number), episode.actions)


def test_nested_observations_go_by_their_paths_and_nothing_else_is_observed(write):
    arm = spaces.Tuple([box(3), spaces.Dict(grip=spaces.Discrete(3))])
    folder, (_, episode) = write(spaces.Dict(arm=arm, rewards=box(2), task=spaces.Text(9)))
    data, seen = dataset(folder), episode.observations
    assert set(data.obs_keys) == {"arm/0", "arm/1/grip", "task"}
    assert set(data.source.not_observed) >= {"rewards", "terminations", "truncations", "infos/height"}
    expected = {"arm/0": seen["arm"][0], "arm/1/grip": seen["arm"][1]["grip"], "task": seen["task"]}
    for key, values in (expected | {"observations/rewards": seen["rewards"]}).items():
        np.testing.assert_array_equal(whole(data.source, key, 1), values[:-1])
    np.testing.assert_array_equal(whole(data.source, "rewards", 1), episode.rewards)


def test_the_parts_of_an_action_join_as_gymnasium_flattens_them(write):
    space = spaces.Dict([("wrist", box(2)), ("fingers", spaces.Tuple([box(1), box(3)])), ("base", box(2))])
    folder, (episode, _) = write(box(4), space)
    data, actions = dataset(folder), episode.actions
    first = {"wrist": actions["wrist"][0], "fingers": [f[0] for f in actions["fingers"]], "base": actions["base"][0]}
    joined = np.hstack([whole(data.source, key, 0) for key in data.action_keys])
    np.testing.assert_array_equal(joined[0], spaces.flatten(space, first))


@pytest.mark.parametrize("jpeg_encoding", [True, False])
@pytest.mark.parametrize(("space", "key"), [(CAMERA, "image"), (spaces.Dict(top=CAMERA), "top")])
def test_images_decode_as_minari_decodes_them(write, jpeg_encoding, space, key):
    folder, (episode, _) = write(space, jpeg_encoding=jpeg_encoding)
    frames = episode.observations if key == "image" else episode.observations[key]
    np.testing.assert_array_equal(whole(open_source(folder), key, 0), frames[:-1])


@pytest.mark.parametrize("storage", ["arrow", "parquet"])
def test_other_storage_is_refused_with_the_cause(write, storage):
    folder, _ = write(box(4), data_format=storage)
    with pytest.raises(UserError, match="only HDF5 storage is read"):
        open_source(folder)


def test_a_dataset_from_before_the_metadata_file_opens(write):
    folder, _ = write(box(4))
    (folder / "data/metadata.json").unlink()
    assert open_source(folder).format == "minari"


def test_a_damaged_episode_is_left_out_and_a_damaged_file_refused(write):
    folder, _ = write(box(4))
    with h5py.File(folder / "data/main_data.hdf5", "a") as file:
        del file["episode_0/actions"]
    source = open_source(folder)
    assert source.episode_lengths == [3]
    assert problem_with(source, "episode_0", "no 'actions'")
    (folder / "data/main_data.hdf5").write_bytes(b"cut short")
    with pytest.raises(UserError, match="copy it again"):
        open_source(folder)


def test_the_kitchen_task_takes_the_positions_from_its_dataset(write):
    goals = spaces.Dict({"light switch": box(2)})
    folder, (episode, _) = write(spaces.Dict(observation=box(59), achieved_goal=goals, desired_goal=goals), box(9))
    assert main(["train", "task=kitchen", f"data.path={folder}", "run_dir=run", *TINY]) == 0
    policy = diffpolicy.load("run", "cpu")
    assert (policy.spec.obs_shapes, policy.fps) == ({"state": (30,)}, 12.5)
    aliases = read_config(Path("run"))["data"]["aliases"]
    positions = np.delete(episode.observations["observation"], np.r_[9:18, 39:59], axis=1)
    np.testing.assert_array_equal(whole(dataset(folder, aliases=aliases).source, "state", 0), positions[:-1])


def test_a_success_in_the_last_row_of_the_infos_counts(write):
    folder, _ = write(box(4), lengths=(4, 5, 6))
    assert whole(open_source(folder), "infos/success", 0).ravel().tolist() == [False, False, False, True]
    assert diffpolicy.inspect(folder)["trials"]["successes"] == 2
