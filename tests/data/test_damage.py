"""Damaged and oversized data: a clear error or a correct read, quickly."""

import json
import os
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pyarrow as pa
import pytest

from diffpolicy import UserError
from diffpolicy.data.formats import open_source
from diffpolicy.data.selection import choose_action_keys, choose_obs_keys
from tests.data import writers
from tests.data.reading import whole
from tests.data.writers import FORMATS, edit_json, make_episodes
from tests.helpers import ROOT, write_zarr

EPISODES = make_episodes([3, 4, 2], size=(16, 16))
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "18"))


def read_all(path):
    """(label, key) -> values, for all that the source claims to have, and its problems."""
    source = open_source(path)
    choose_obs_keys(source, None, choose_action_keys(source, None))
    values = {}
    for episode, length in enumerate(source.episode_lengths):
        for key, info in source.keys.items():
            if episode not in source.gaps.get(key, {}) and info.kind != "other":
                values[source.label(episode), key] = whole(source, key, episode)
                assert values[source.label(episode), key].shape == (length, *info.shape)
    return values, source.problems


def overwritten(content, random):
    damaged = bytearray(content)
    for start in random.integers(len(content), size=random.integers(1, 5)):
        size = min(random.choice([1, 1, 4, 64]), len(content) - start)
        damaged[start : start + size] = [random.bytes(size), b"\xff" * size, b"9" * size, bytes(size)][start % 4]
    return bytes(damaged)


@pytest.mark.parametrize("name", FORMATS)
def test_damage_gives_a_clear_error_or_a_read(tmp_path, name):
    """Overwritten numbers cannot be told without checksums. A cut file must be noticed, and never misread."""
    path, random = FORMATS[name][0](tmp_path, EPISODES), np.random.default_rng(0)
    expected, _ = read_all(path)
    files = sorted(file for file in [path, *path.rglob("*")] if file.is_file())
    refusals = 0
    for round in range(ROUNDS):
        file = files[random.integers(len(files))]
        content, is_cut = file.read_bytes(), round % 3 == 0
        file.unlink()  # a new file, as a library may remember an open one
        file.write_bytes(content[: random.integers(len(content))] if is_cut else overwritten(content, random))
        try:
            values, problems = read_all(path)
            refusals += bool(problems)
            if is_cut:
                assert problems or values.keys() == expected.keys(), file
                for place in values.keys() & expected.keys():
                    np.testing.assert_array_equal(values[place], expected[place], str(file))
        except UserError as error:
            refusals += 1
            assert tmp_path.name in str(error)
        file.unlink()
        file.write_bytes(content)
    assert refusals


@pytest.mark.parametrize("kept", [0, 10, 30, -1])
def test_a_cut_blosc_chunk_is_refused(tmp_path, kept):
    path = writers.write_buffer(tmp_path / "d.zarr", EPISODES)
    chunk = path / "data/state/0.0"
    chunk.write_bytes(chunk.read_bytes()[:kept])
    with pytest.raises(UserError, match=r"'state' of episode 0.*a chunk is cut short"):
        whole(open_source(path), "state", 0)


def test_an_array_that_lost_its_description_is_named(tmp_path):
    path = writers.write_buffer(tmp_path / "d.zarr", EPISODES)
    (path / "data/camera/.zarray").unlink()
    (path / "data/.DS_Store").touch()
    (problem,) = open_source(path).problems
    assert "Cannot use camera under" in str(problem)


def huge_zarr(path, array, **metadata):
    write_zarr(path, {"action": np.ones((4, 2)), "state": np.zeros((4, 2))}, [4])
    edit_json(path / array / ".zarray", **metadata)
    return path


def endless_zarr(path):
    write_zarr(path, {"action": np.ones((4, 2))}, [10**12])
    edit_json(path / "data/action/.zarray", shape=[10**12, 2])
    return path


def huge_hdf5(path, shape, chunks=True):
    with h5py.File(path, "w") as file:
        file.create_dataset("data/demo_0/actions", shape, "f4", chunks=chunks)
    return path


def looping_hdf5(path):
    with h5py.File(huge_hdf5(path, (4, 2)), "a") as file:
        for link in range(30):
            file[f"data/demo_0/{link}"] = file["data/demo_0"]
    return path


def zeroed_heap(path):
    content = bytearray(writers.write_robomimic(path, EPISODES).read_bytes())
    start = content.index(b"GCOL") + 16
    content[start : start + 500] = bytes(500)
    path.write_bytes(content)
    return path


def zip_bomb(path):
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open(".zgroup", "w") as m,
    ):
        for _ in range(129):
            m.write(bytes(1 << 20))
    return path


def huge_image(root):
    jpeg = bytearray(writers.encoded(EPISODES[0]["camera"][0], "JPEG"))
    size = jpeg.index(b"\xff\xc0") + 5
    jpeg[size : size + 4] = b"\x30\x00\x30\x00"
    table = pa.table({"action": [1.0], "observation.image": [bytes(jpeg)]})
    writers.write_table(root / "data/chunk-000/episode_000000.parquet", table)
    return root


def endless_table(root):
    writers.write_table(root / "data/chunk-000/episode_000000.parquet", pa.table({"action": pa.nulls(20_000_001)}))
    return root


UNDER_A_CAP = """
import json, resource, sys
import h5py, pyarrow.parquet
from diffpolicy.data.formats import open_source
from diffpolicy.utils.errors import UserError
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
def outcome(path):
    try:
        source = open_source(path)
        for key in source.keys:
            source.read(key, 0, 0, source.episode_lengths[0])
        return " ".join(map(str, source.problems))
    except UserError as error:
        return str(error)
print(json.dumps([outcome(path) for path in sys.argv[1:]]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limits on a process")
def test_data_past_a_limit_is_refused_in_a_gigabyte_and_seconds(tmp_path):
    cases = {
        endless_zarr(tmp_path / "a.zarr"): "frames",
        huge_zarr(tmp_path / "b.zarr", "data/state", shape=[4, 10**11]): "bytes in one frame",
        huge_zarr(tmp_path / "c.zarr", "data/state", chunks=[10**11, 2]): "bytes in one chunk",
        huge_zarr(tmp_path / "d.zarr", "meta/episode_ends", shape=[10**11]): "entries",
        zip_bomb(tmp_path / "e.zarr.zip"): "bytes once expanded",
        huge_hdf5(tmp_path / "f.hdf5", (10**11, 2)): "frames in one episode",
        huge_hdf5(tmp_path / "g.hdf5", (4, 10**11)): "bytes in one frame",
        huge_hdf5(tmp_path / "h.hdf5", (4_000_000, 1000)): "bytes in one episode",
        huge_hdf5(tmp_path / "i.hdf5", (4_000_000, 200), chunks=(4_000_000, 200)): "bytes in one chunk",
        looping_hdf5(tmp_path / "j.hdf5"): "arrays and groups",
        huge_image(tmp_path / "k"): "bytes in one frame",
        endless_table(tmp_path / "l"): "rows",
    }
    command = [sys.executable, "-c", UNDER_A_CAP, zeroed_heap(tmp_path / "m.hdf5"), *cases]
    endless, *messages = json.loads(subprocess.check_output(command, cwd=ROOT, text=True, timeout=120))
    assert "heap at byte" in endless
    for message, unit in zip(messages, cases.values(), strict=True):
        assert f"{unit}, past the limit of" in message
