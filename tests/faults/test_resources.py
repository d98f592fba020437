"""Nothing grows for ever, and the limits that the manual states are held."""

import gc
import os
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import h5py
import imagecodecs
import numcodecs
import numpy as np
import pyarrow as pa
import pytest
import zarr

from diffpolicy import UserError
from diffpolicy.cli.main import main
from diffpolicy.data.formats import open_source
from tests.data import writers
from tests.faults.arm import SMALL, arm, train, write_arm
from tests.helpers import ROOT, make_trainer, write_zarr
from tests.limits import little_memory


def test_one_large_zarr_chunk_is_decompressed_once(tmp_path, monkeypatch):
    path = write_zarr(tmp_path / "d.zarr", {"action": np.ones((150_000, 1), "f4")}, np.arange(1, 251) * 600)
    state = np.arange(150_000, dtype="f4")[:, None].repeat(64, 1)
    zarr.open_group(path).create_array("data/state", data=state, chunks=state.shape)
    source, reads, get = open_source(path), [], zarr.storage.LocalStore.get
    monkeypatch.setattr(zarr.storage.LocalStore, "get", lambda *a, **k: reads.append(a[1]) or get(*a, **k))
    for episode in range(0, 250, 25):
        np.testing.assert_array_equal(source.read("state", episode, 5, 600), state[600 * episode :][5:600])
    assert reads.count("data/state/0.0") == 1


def test_reads_across_large_zarr_chunks_are_right(tmp_path, monkeypatch):
    monkeypatch.setattr("diffpolicy.data.io.zarr_source.SMALL_ARRAY_BYTES", 0)
    path, values = write_zarr(tmp_path / "d.zarr", {"action": np.ones(50)}, [50]), np.arange(150.0).reshape(50, 3)
    zarr.open_group(path).create_array("data/state", data=values, chunks=(7, 2))
    source = open_source(path)
    for start, stop in np.sort(np.random.default_rng(0).integers(51, size=(30, 2))).tolist():
        np.testing.assert_array_equal(source.read("state", 0, start, stop), values[start:stop])


def test_a_zarr_with_too_many_keys_is_refused_before_any_is_opened(tmp_path, refused):
    path = write_zarr(tmp_path / "d.zarr", {"action": np.ones((4, 2))}, [4])
    for number in range(2001):
        (path / f"data/{number}").mkdir()
        (path / f"data/{number}/.zarray").write_text("not even an array")
    assert "2,002 keys, past the limit of 2,000" in refused("train", "task=custom", f"data.path={path}")


@pytest.mark.parametrize("codec", ["Blosc", "Zstd", "LZ4", "Zlib", "GZip", "BZ2", "LZMA"])
def test_a_zarr_chunk_that_expands_far_past_its_size_is_refused(tmp_path, monkeypatch, refused, codec):
    monkeypatch.setattr("diffpolicy.data.limits.LARGE_MEMBER_BYTES", 1 << 16)
    path, codec = write_zarr(tmp_path / "d.zarr", {"action": np.ones((4, 2))}, [4]), getattr(numcodecs, codec)()
    zarr.open_group(path).create_array("data/state", data=np.eye(4), compressors=codec)
    np.testing.assert_array_equal(open_source(path).read("state", 0, 0, 4), np.eye(4))
    (path / "data/state/0.0").write_bytes(codec.encode(bytes(1 << 20)))
    assert "bytes once expanded, past the limit" in refused("train", "task=custom", f"data.path={path}", *SMALL)


@pytest.mark.parametrize("shards", [None, (4, 4)])
@pytest.mark.parametrize("codec", [zarr.codecs.ZstdCodec(), zarr.codecs.GzipCodec(), zarr.codecs.BloscCodec()])
def test_nor_does_a_shard_or_a_checksum_hide_such_a_chunk(tmp_path, monkeypatch, shards, codec):
    monkeypatch.setattr("diffpolicy.data.limits.LARGE_MEMBER_BYTES", 1 << 16)
    path, layout = (
        write_zarr(tmp_path / "d.zarr", {"action": np.ones((4, 2))}, [4], 3),
        {"compressors": [codec, zarr.codecs.Crc32cCodec()]},
    )
    group, wide = zarr.open_group(path), 1 << 15
    group.create_array("data/state", data=np.eye(4), chunks=(2, 4), shards=shards, **layout)
    np.testing.assert_array_equal(open_source(path).read("state", 0, 0, 4), np.eye(4))
    zarr.create_array(
        tmp_path / "large", data=np.ones((4, wide)), chunks=(2, wide), shards=shards and (4, wide), **layout
    )
    shutil.copy(tmp_path / "large/c/0/0", path / "data/state/c/0/0")
    with pytest.raises(UserError, match="bytes once expanded, past the limit"):
        open_source(path).read("state", 0, 0, 4)


@pytest.mark.parametrize("codec", ["jpegxl", "jpeg2k"])
def test_an_image_far_larger_than_its_zarr_chunk_is_not_decoded(tmp_path, codec):
    shutil.unpack_archive(writers.write_umi(tmp_path / "d.zarr.zip", writers.make_episodes([2]), codec), "d.zarr")
    large = getattr(imagecodecs, f"{codec}_encode")(np.zeros((1000, 1000, 3), np.uint8))
    Path("d.zarr/data/camera0_rgb/0.0.0.0").write_bytes(large)
    source = open_source("d.zarr")
    tracemalloc.start()
    with pytest.raises(UserError, match="camera0_rgb"):
        source.read("camera0_rgb", 0, 0, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6


def test_a_wide_parquet_row_is_not_hidden_by_the_bytes_of_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr("diffpolicy.data.limits.FRAME_BYTES", 1 << 20)
    values = np.concatenate([np.random.default_rng(0).random(5000, "f4"), np.zeros(1 << 21, "f4")])
    table = pa.table({"action": pa.ListArray.from_arrays(np.array([*range(5001), len(values)], "i4"), values)})
    writers.write_table(tmp_path / "d/data/chunk-000/episode_000000.parquet", table)
    with pytest.raises(UserError, match="numbers in a row group, past the limit"):
        open_source("d")


def test_an_hdf5_chunk_that_is_far_larger_than_it_declares_is_refused(tmp_path, refused):
    with h5py.File(tmp_path / "d.hdf5", "w") as file:
        actions = file.create_dataset("data/demo_0/actions", (4, 2), "f4", chunks=(4, 2), compression="gzip")
        actions.id.write_direct_chunk((0, 0), numcodecs.Zlib().encode(bytes(8 << 20)))
    assert "stored bytes, past the limit" in refused("train", "task=custom", "data.path=d.hdf5")


@pytest.mark.parametrize("row", [0, 9])
def test_a_parquet_list_that_is_far_too_wide_is_refused_in_any_row(tmp_path, monkeypatch, refused, row):
    monkeypatch.setattr("diffpolicy.data.limits.FRAME_BYTES", 1 << 20)
    ends = np.cumsum([0, *(1 << 21 if number == row else 1 for number in range(10))], dtype="i4")
    table = pa.table({"action": pa.ListArray.from_arrays(ends, np.zeros(ends[-1], "f4"))})
    writers.write_table(tmp_path / "d/data/chunk-000/episode_000000.parquet", table)
    assert "numbers in a row group, past the limit" in refused("train", "task=custom", "data.path=d")


@pytest.fixture
def filmed(monkeypatch, tmp_path):
    """Makes a dataset whose frames, of 0.04 MB in all, go to the disk."""
    monkeypatch.setattr("diffpolicy.data.cache.frame_store.IN_MEMORY_BYTES", 0)
    monkeypatch.setattr("diffpolicy.data.cache.housekeeping.SPARE_DISK_BYTES", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    return lambda name, seed=0: writers.write_lerobot(tmp_path / name, writers.make_episodes(seed=seed))


def fill_cache(path):
    make_trainer(path, *SMALL, "data.val_fraction=0")


def cached(folder="data/cache"):
    gc.collect()  # a finished run lets go of its files
    return set(Path(folder).glob("frames-*/[!.]*"))


def test_the_cache_outlasts_chmod_and_mv(filmed, capsys):
    root = filmed("d")
    fill_cache(root)
    before = cached()
    for path in root.rglob("*"):
        path.chmod(0o755)
    capsys.readouterr()
    fill_cache(root.rename("moved"))
    assert "Caching" not in capsys.readouterr().out
    assert cached() == before != set()


def test_files_of_one_size_and_time_do_not_share_frames(filmed, tmp_path):
    for seed in (0, 1):
        for file in writers.write_npz(tmp_path / f"d{seed}", writers.make_episodes(seed=seed)).iterdir():
            os.utime(file, (0, 0))
        fill_cache(f"d{seed}")
    assert len(cached()) == 6


def test_the_cache_keeps_to_its_limit_and_is_listed_and_cleared(filmed, monkeypatch, capsys):
    monkeypatch.setenv("DIFFPOLICY_CACHE_GB", "0.00008")
    files = []
    for seed in range(3):
        fill_cache(filmed(f"d{seed}", seed))
        files.append(cached())
    assert sum(file.stat().st_size for file in files[2]) <= 80_000
    assert files[1] - files[0] < files[2]  # the least recently used went
    assert len(files[2] - files[1]) == 3
    capsys.readouterr()
    assert main(["cache"]) == 0
    assert f"{writers.CAMERA} [16, 32, 3] of {Path('d2').absolute()}" in capsys.readouterr().out
    assert main(["cache", "--clear"]) == 0
    assert not cached()


def test_frames_that_a_run_is_using_are_neither_evicted_nor_cleared(filmed, monkeypatch, capsys):
    monkeypatch.setenv("DIFFPOLICY_CACHE_GB", "0.00004")
    running = make_trainer(filmed("a"), "data.val_fraction=0")
    train(filmed("b", 1))
    assert "within DIFFPOLICY_CACHE_GB" in capsys.readouterr().out
    assert main(["cache", "--clear"]) == 0
    assert len(cached()) == 3
    assert running.load_batch(0).frames


def test_the_cache_never_lands_inside_the_dataset(filmed, monkeypatch, tmp_path):
    monkeypatch.chdir(filmed("d"))
    train(".", name=tmp_path / "run")
    assert not Path("data/cache").exists()
    assert len(cached(tmp_path / "home/diffpolicy/frames")) == 3


def test_a_batch_that_does_not_fit_in_memory_names_the_setting(tmp_path, refused):
    episodes = [episode | {"action": episode["action"].repeat(10, 1)} for episode in arm(1, length=600)]
    command = ["train", "task=custom", f"data.path={write_arm(tmp_path / 'd', episodes)}", *SMALL]
    with little_memory():
        assert "train.batch_size=1000000" in refused(*command, "train.batch_size=1000000")


def test_a_run_dir_with_only_what_the_system_left_there_trains(tmp_path):
    Path("run/lost+found").mkdir(parents=True)
    for name in (".DS_Store", "Thumbs.db", ".gitkeep"):
        Path("run", name).touch()
    train(write_arm(tmp_path / "d", arm(2)))


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a compiler")
def test_a_kernel_that_was_cut_in_half_is_rebuilt(tmp_path):
    """In a process of its own, which such a file would kill."""
    script = "import runpy, sys; assert runpy.run_path(sys.argv[1])['load_kernel']()"
    command = [sys.executable, "-c", script, ROOT / "diffpolicy/core/fused/build.py"]
    compiler = tmp_path / "quick-c++"
    compiler.write_text('#!/bin/sh\nexec c++ "$@" -O0\n')
    compiler.chmod(0o755)
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "CXX": str(compiler), "DIFFPOLICY_KERNEL": "1"}
    subprocess.run(command, env=environment, check=True)
    (library,) = tmp_path.rglob("*.so")
    size = library.stat().st_size
    os.truncate(library, size // 2)
    subprocess.run(command, env=environment, check=True)
    assert [file.stat().st_size for file in tmp_path.rglob("*.so")] == [size]
