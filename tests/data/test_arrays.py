"""Episodes as arrays: in memory, and in a folder of .npz files."""

import gc
import time
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch

from diffpolicy import UserError
from diffpolicy.data.formats import open_source
from diffpolicy.data.joining import JoinedSource
from diffpolicy.data.views import AliasedSource, StridedSource
from tests.data.reading import everything, problem_with, whole
from tests.data.writers import make_episodes, write_buffer, write_npz

EPISODES = make_episodes()
GOOD = {"action": np.ones((4, 2)), "state": np.zeros((4, 3))}


def test_arrays_and_npz_files_read_like_a_zarr(tmp_path):
    episodes = [e | {"action2": e["state"] > 0, "note": np.full((len(e["state"]), 1), b"lift")} for e in EPISODES]
    expected = open_source(write_buffer(tmp_path / "d.zarr", episodes))
    for source in (open_source(episodes), open_source(write_npz(tmp_path / "d", episodes))):
        assert list(source.keys.items()) == list(expected.keys.items())
        assert (source.episode_lengths, source.problems) == (expected.episode_lengths, [])
        for key in expected.keys:
            np.testing.assert_array_equal(everything(source, key), everything(expected, key), strict=True)


def test_tensors_lists_sentences_and_nested_dicts():
    obs = {"arm": {"joints": torch.ones(2, 3, requires_grad=True)}, "half": torch.ones(2, dtype=torch.bfloat16)}
    source = open_source([{"task": "lift", "obs": obs, "action": [[1, 2], [3, 4]]}])
    assert (source.format, list(source.keys)) == ("arrays", ["action", "obs/arm/joints", "obs/half", "task"])
    assert [whole(source, key, 0).tolist()[1] for key in source.keys] == [[3, 4], [1, 1, 1], 1, "lift"]


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_arrays_are_neither_copied_nor_written_to(convert):
    frames = np.zeros((4, 8, 8, 3), np.uint8)
    source = open_source([GOOD | {"camera": convert(frames)}])
    frames[:] = 1
    whole(source, "camera", 0)[:] = 2
    assert (whole(source, "camera", 0) == 1).all()


@pytest.mark.parametrize(
    ("episodes", "named"),
    [
        ([], "is empty"),
        (GOOD, "type dict. Give a path or"),
        (None, "type NoneType"),
        ([GOOD, np.ones(3)], "Episode 1 is of type ndarray"),
        ([{}], "no frames"),
        ([GOOD | {"state": [[1], [1, 2]]}], "'state' of episode 0 is not one array"),
        ([GOOD | {"state": np.array([{}] * 4)}], "'state' of episode 0 has the dtype object"),
        ([GOOD | {"state": None}], "dtype object"),
        ([GOOD | {"seed": 3}], "'seed' of episode 0 is a single value"),
        ([GOOD, GOOD | {"state": np.ones((9, 3)), "task": "lift"}], "'state' in episode 1. It has 9 rows for 4"),
        ([GOOD, GOOD | {"state": np.ones((4, 5))}], r"'state' in episode 1.*shape \(5,\)"),
        ([GOOD, {"state": GOOD["state"]}], "episode 1. It has no 'action'"),
        ([GOOD, {key: values[:0] for key, values in GOOD.items()}], "episode 1. It has no frames"),
    ],
)
def test_mistakes_in_the_list_are_named(episodes, named):
    with pytest.raises(UserError, match=named):
        open_source(episodes)


def test_views_and_joins_know_that_they_are_in_memory(tmp_path):
    held, stored = open_source([GOOD]), open_source(write_npz(tmp_path / "d", [GOOD]))
    assert StridedSource(AliasedSource(held, {"x": "state"}), 2).in_memory
    assert JoinedSource([stored, held]).in_memory
    assert not JoinedSource([stored, StridedSource(stored, 2)]).in_memory


def test_npz_episodes_come_in_natural_order(tmp_path):
    source = open_source(write_npz(tmp_path / "d", make_episodes(range(1, 13))))
    assert (source.episode_lengths, source.label(10)) == (list(range(1, 13)), "10")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_arrays_of_any_layout_are_read_in_parts(tmp_path, save):
    values = np.arange(12.0).reshape(4, 3)
    arrays = {"fortran": np.asfortranarray(values), "big_endian": values.astype(">f4"), "obs/plain": values}
    source = open_source(write_npz(tmp_path / "d", [GOOD | arrays | {"task": "lift", "seed": 3}], save))
    for key in arrays:
        assert torch.from_numpy(source.read(key, 0, 1, 3)).tolist() == values[1:3].tolist()
    assert whole(source, "task", 0).tolist() == ["lift"] * 4
    assert problem_with(source, "'seed'", "single value")


def test_no_npz_file_is_taken_for_damaged_when_threads_interrupt_each_other(tmp_path, monkeypatch):
    def let_other_threads_run(phase, info):
        time.sleep(1e-5)

    monkeypatch.setattr("diffpolicy.utils.parallel.THREADS", 4)
    folder, thresholds = write_npz(tmp_path / "d", [GOOD] * 60), gc.get_threshold()
    open_source(folder)  # imports every format
    gc.callbacks.append(let_other_threads_run)
    gc.set_threshold(10, 10**6)
    try:
        source = open_source(folder)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(let_other_threads_run)
    assert [whole(source, key, episode).shape[0] for episode in range(60) for key in GOOD] == [4] * 120


def test_an_npz_camera_is_not_loaded_whole(tmp_path):
    folder = write_npz(tmp_path / "d", [{"action": np.ones(400), "camera": np.ones((400, 200, 200, 3), np.uint8)}])
    open_source(folder)  # imports every format
    tracemalloc.start()
    open_source(folder).read("camera", 0, 5, 7)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6


def test_pickled_and_oversized_npz_arrays_are_not_read(tmp_path):
    folder = write_npz(tmp_path / "d", [GOOD | {"info": np.array([{}] * 4)}])
    with zipfile.ZipFile(folder / "episode_0.npz", "a") as archive, archive.open("huge.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (4, 10**11)})
    source = open_source(folder)
    assert list(source.keys) == ["action", "state"]
    assert problem_with(source, "'info'", "pickled")
    assert problem_with(source, "'huge'", "past the limit")


def test_an_npz_file_beside_another_dataset_does_not_hide_it(tmp_path):
    write_buffer(tmp_path / "d.zarr", EPISODES)
    np.savez(tmp_path / "statistics.npz", **GOOD)
    assert open_source(tmp_path).format == "zarr"
