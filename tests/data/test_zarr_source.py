import json
import shutil
from functools import cache

import numpy as np
import pytest
import torch

from diffpolicy import UserError
from diffpolicy.data.io.zarr_source import ZarrSource
from tests.helpers import make_trainer, reference_file, robot_data, write_zarr


@cache
def samples(path):
    return vars(make_trainer(path).windows.batch(torch.arange(12)))


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("packing", ["folder", "zip", "zipped folder"])
def test_every_layout_gives_the_same_samples(robot, tmp_path, zarr_format, packing):
    path = write_zarr(tmp_path / "copy.zarr", robot_data(), [8, 14, 20], zarr_format)
    if packing != "folder":
        folders = (path, ".") if packing == "zip" else (tmp_path, path.name)
        path = shutil.make_archive(str(path), "zip", *folders)
    torch.testing.assert_close(samples(path), samples(robot), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("ends", "actions", "named"),
    [
        ([50, 50, 150], 150, r"episode_ends\[1\] is 50"),
        ([100, 50, 150], 150, r"episode_ends\[1\] is 50"),
        ([0, 50, 150], 150, r"episode_ends\[0\] is 0"),
        ([50, 100, 160], 150, r"episode_ends\[2\] says there are 160"),
        ([50, 100, 140], 150, r"episode_ends\[2\] says there are 140"),
        ([50, 100, 150], 149, "but data/action has 149"),
        ([50.5, 150], 150, "whole numbers"),
        ([[50, 150]], 150, "one end per episode"),
    ],
)
def test_corrupt_episode_ends_are_named(tmp_path, ends, actions, named):
    path = write_zarr(tmp_path / "bad.zarr", {"state": np.ones((150, 2)), "action": np.ones((actions, 2))}, ends)
    with pytest.raises(UserError, match=named):
        ZarrSource(path)


def test_a_damaged_chunk_names_its_key(tmp_path):
    path = write_zarr(tmp_path / "bad.zarr", robot_data(), [20])
    (path / "data/joints/0.0").write_bytes(b"rubbish" * 9)
    with pytest.raises(UserError, match="'joints' of episode 0"):
        ZarrSource(path).read("joints", 0, 0, 5)


def test_a_missing_chunk_is_warned_about(tmp_path, capsys):
    path = write_zarr(tmp_path / "bad.zarr", robot_data(), [20])
    (path / "data/action/0.0").unlink()
    make_trainer(path)
    warnings = [line for line in capsys.readouterr().out.splitlines() if "Warning" in line]
    assert len(warnings) == 1
    assert "chunks of 'action'" in warnings[0]


def test_pickled_arrays_are_never_decoded(tmp_path):
    path = write_zarr(tmp_path / "bad.zarr", robot_data(), [20])
    metadata = path / "data/joints/.zarray"
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"filters": [{"id": "pickle"}]}))
    with pytest.raises(UserError, match="pickled"):
        ZarrSource(path).read("joints", 0, 0, 5)


@pytest.mark.parametrize(
    ("content", "named"), [(b"version https://git-lfs.github.com/spec/v1", "git lfs pull"), (b"PK", "whole zip")]
)
def test_a_file_that_is_no_dataset_is_explained(tmp_path, content, named):
    (tmp_path / "data.zarr.zip").write_bytes(content)
    with pytest.raises(UserError, match=named):
        ZarrSource(tmp_path / "data.zarr.zip")


def test_the_folder_above_a_dataset_points_to_it(robot):
    with pytest.raises(UserError, match=r"Did you mean .*robot\.zarr"):
        ZarrSource(robot.parent)


def test_the_official_demonstrations_open():
    source = ZarrSource(reference_file("datasets/pusht/pusht_cchi_v7_replay.zarr"))
    assert (len(source.episode_lengths), sum(source.episode_lengths)) == (206, 25_650)
    assert [key for key, info in source.keys.items() if info.kind == "image"] == ["img"]
