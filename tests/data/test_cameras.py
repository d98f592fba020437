import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import zarr

from diffpolicy import UserError
from diffpolicy.data.cache import frame_store
from diffpolicy.data.io.zarr_source import ZarrSource
from tests.data.reading import camera_table
from tests.helpers import ROOT, robot_data, write_zarr

FRAMES = robot_data()["wrist.rgb"]


def camera(path, frames, size=None, keep_aspect=False):
    return camera_table(
        ZarrSource(write_zarr(path, {"c": frames}, [8, 14, 20])), "c", resize=size, letterbox=keep_aspect
    ).reader


@pytest.mark.parametrize(
    "stored",
    [FRAMES.astype("f4"), FRAMES / 255, FRAMES.astype("i8"), FRAMES.transpose(0, 3, 1, 2), FRAMES[..., [0, 1, 2, 0]]],
    ids=["floats to 255", "floats to 1", "int64", "channels first", "RGBA"],
)
def test_however_frames_are_stored_they_read_the_same(tmp_path, stored):
    np.testing.assert_array_equal(camera(tmp_path / "c.zarr", stored).read(1, 0, 6), FRAMES[8:14])


def test_frames_in_an_unknown_range_are_refused(tmp_path):
    with pytest.raises(UserError, match="episode 1, frame 2"):
        camera(tmp_path / "c.zarr", FRAMES / 127.5 - 1).read(1, 2, 6)


def test_letterboxing_keeps_the_aspect_ratio(tmp_path):
    frame = camera(tmp_path / "c.zarr", np.full_like(FRAMES, 200), (10, 10), keep_aspect=True).read(0, 0, 1)[0]
    assert frame[:, 5, 0].tolist() == [0, *[200] * 8, 0]


@pytest.mark.parametrize("place", ["memory", "cache", "full disk", "dataset"])
def test_every_store_gives_the_same_frames(tmp_path, monkeypatch, place):
    if place != "memory":
        monkeypatch.setattr(frame_store, "IN_MEMORY_BYTES", 0)
    if place == "full disk":
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    cache_dir = None if place == "dataset" else tmp_path / "cache"
    store = frame_store.open_frame_store(camera(tmp_path / "c.zarr", FRAMES), [0, 2], cache_dir)
    np.testing.assert_array_equal(store(torch.tensor([13, 0, 7, 8])), FRAMES[[19, 0, 7, 14]])
    assert any(tmp_path.glob("cache/*/[!.]*")) == (place == "cache")


def test_the_cache_notices_a_changed_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr(frame_store, "IN_MEMORY_BYTES", 0)
    changed = FRAMES.copy()
    changed[5] = 0
    for frames in (FRAMES, changed):
        store = frame_store.open_frame_store(camera(tmp_path / "c.zarr", frames), [0], tmp_path / "cache")
        np.testing.assert_array_equal(store(torch.tensor([5]))[0], frames[5])


MEASURE_MEMORY = """
import resource, sys, diffusers.schedulers.scheduling_ddpm, torch
from tests.helpers import make_trainer
def peak(): return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
before = peak()
windows = make_trainer(sys.argv[1], "data.cache_dir=null").windows
for _ in range(10):
    assert (windows.batch(torch.randint(len(windows), (8,))).frames["camera"] == 70).all()
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
def test_a_dataset_of_gigabytes_stays_out_of_memory(tmp_path):
    path = write_zarr(tmp_path / "big.zarr", {"action": np.random.rand(20_000, 2)}, range(200, 20_001, 200))
    zarr.open_group(path).create_array(
        "data/camera", shape=(20_000, 240, 320, 3), chunks=(10, 240, 320, 3), dtype="u1", fill_value=70
    )
    output = subprocess.check_output([sys.executable, "-c", MEASURE_MEMORY, path], cwd=ROOT, text=True)
    assert float(output.split()[-1]) < 500


def test_cameras_on_different_scales_are_not_joined(tmp_path, refused):
    for name, white in (("a", 1), ("b", 255)):
        write_zarr(tmp_path / name, {"action": np.eye(4), "top": np.full((4, 8, 8, 3), white, np.float32)}, [4])
    assert "run to 1" in refused("train", "task=custom", "data.path=a", "data.more_paths=[b]", "data.obs_keys=[top]")
