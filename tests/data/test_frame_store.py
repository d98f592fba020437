import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from diffpolicy import UserError
from diffpolicy.data.cache import frame_store, housekeeping
from diffpolicy.data.cache.frame_store import open_frame_store
from diffpolicy.data.formats import open_source
from diffpolicy.data.keys import KeyInfo
from diffpolicy.data.source import View
from diffpolicy.data.views import AliasedSource, StridedSource
from tests.data.reading import camera_table
from tests.data.writers import CAMERA, joined, make_episodes, write_buffer, write_lerobot, write_video

EPISODES = make_episodes()
FRAMES = joined(EPISODES, "camera")


@pytest.fixture(autouse=True)
def _small_sizes(monkeypatch):
    monkeypatch.setattr(frame_store, "IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(housekeeping, "SPARE_DISK_BYTES", 0)
    monkeypatch.setattr(frame_store, "SHARD_BYTES", 5 * FRAMES[0].nbytes)
    monkeypatch.setattr(frame_store, "READ_BYTES", 2 * FRAMES[0].nbytes)


@pytest.fixture
def root(tmp_path):
    return write_lerobot(tmp_path / "d", EPISODES)


class Counting:
    """A camera's reader that notes the episode of each frame that it decodes."""

    def __init__(self, source, key=CAMERA, size=None, fails_at=None):
        self.reader, self.reads, self.fails_at = camera_table(source, key, resize=size).reader, [], fails_at

    def __getattr__(self, name):
        return getattr(self.reader, name)

    def read(self, episode, start, stop):
        if self.fails_at and episode == self.fails_at[0]:
            raise self.fails_at[1]
        self.reads += [episode] * (stop - start)
        return self.reader.read(episode, start, stop)


def all_frames(reader, cache_dir, episodes=(0, 1, 2)):
    rows = sum(reader.source.episode_lengths[episode] for episode in episodes)
    return open_frame_store(reader, episodes, cache_dir)(torch.arange(rows)).numpy()


def test_frames_are_decoded_once_whatever_the_split_and_wherever_the_cache_is(root):
    reader = Counting(open_source(root))
    all_frames(reader, root / "data/cache", [0, 2])
    (root / "outputs/run").mkdir(parents=True)
    (root / "outputs/run/metrics.jsonl").write_text("{}")
    np.testing.assert_array_equal(all_frames(reader, root / "data/cache"), FRAMES)
    again = Counting(open_source(root))
    np.testing.assert_array_equal(all_frames(again, root / "data/cache", [1]), EPISODES[1]["camera"])
    assert (Counter(reader.reads), again.reads) == ({0: 7, 1: 12, 2: 5}, [])


@pytest.mark.parametrize("cached", [True, False])
def test_rows_come_in_the_order_asked_for(root, tmp_path, cached):
    store = open_frame_store(Counting(open_source(root)), [0, 1, 2], tmp_path / "cache" if cached else None)
    rows = np.array([*np.random.default_rng(0).integers(24, size=60), *range(24), 3, 3])
    np.testing.assert_array_equal(store(torch.from_numpy(rows)), FRAMES[rows])


def test_only_a_changed_video_is_decoded_again(root, tmp_path):
    all_frames(Counting(open_source(root)), tmp_path / "cache")
    write_video(next(root.rglob("episode_000002.mp4")), EPISODES[2]["camera"][::-1])
    reader = Counting(open_source(root))
    np.testing.assert_array_equal(all_frames(reader, tmp_path / "cache")[19:], FRAMES[:18:-1])
    assert reader.reads == [2] * 5


def test_size_stride_and_alias_each_get_their_own_frames(tmp_path):
    episodes = [episode | {"other": 255 - episode["camera"]} for episode in EPISODES]
    source = open_source(write_buffer(tmp_path / "d.zarr", episodes))
    readers = [Counting(AliasedSource(source, {"c": key}), "c") for key in ("camera", "other")]
    readers += [Counting(StridedSource(source, stride), "camera") for stride in (1, 2)]
    for reader in [*readers, Counting(source, "camera", (8, 8))]:
        np.testing.assert_array_equal(all_frames(reader, tmp_path / "cache"), all_frames(reader, None))


def test_an_interrupted_build_carries_on(root, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        all_frames(Counting(open_source(root), fails_at=(2, KeyboardInterrupt)), tmp_path / "cache")
    (folder,) = (tmp_path / "cache").iterdir()
    (folder / ".partial-killed").mkdir()
    reader = Counting(open_source(root))
    np.testing.assert_array_equal(all_frames(reader, tmp_path / "cache"), FRAMES)
    assert reader.reads == [2] * 5
    assert not list(folder.glob(".partial*"))


def test_a_cut_cache_file_is_reported_and_then_rebuilt(root, tmp_path):
    store = open_frame_store(Counting(open_source(root)), [0, 1, 2], tmp_path / "cache")
    next((tmp_path / "cache").glob("*/[!.]*")).write_bytes(b"cut")
    with pytest.raises(UserError, match="Resume the run"):
        store(torch.arange(24))
    np.testing.assert_array_equal(all_frames(Counting(open_source(root)), tmp_path / "cache"), FRAMES)


def test_builders_that_start_together_decode_once(root, tmp_path):
    readers = [Counting(open_source(root)) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        for frames in pool.map(lambda reader: all_frames(reader, tmp_path / "cache"), readers):
            np.testing.assert_array_equal(frames, FRAMES)
    assert sum(len(reader.reads) for reader in readers) == 24


@pytest.mark.parametrize("trouble", ["no room", "fills up", "not a folder"])
def test_without_a_usable_disk_frames_are_decoded_directly(root, tmp_path, monkeypatch, capsys, trouble):
    def fill_up(*_):
        raise OSError("No space left on device")

    if trouble == "no room":
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=FRAMES.nbytes - 1))
    elif trouble == "fills up":
        monkeypatch.setattr("os.fsync", fill_up)
    else:
        (tmp_path / "cache").write_text("a file")
    np.testing.assert_array_equal(all_frames(Counting(open_source(root)), tmp_path / "cache"), FRAMES)
    assert "Set data.cache_dir" in capsys.readouterr().out
    assert not list(tmp_path.glob("cache/*/[!.]*"))


def test_any_reader_of_a_minimal_source_is_cached_with_runs_beside_its_files(tmp_path):
    values, reads = np.arange(24.0).reshape(4, 3, 2), []

    def read(episode, start, stop):
        reads.append(start)
        return values[start:stop]

    info = KeyInfo((3, 2), values.dtype)
    source = View(SimpleNamespace(path=tmp_path, keys={"k": info}, episode_lengths=[4], read=None))
    reader = SimpleNamespace(
        source=source, key="k", stored=info, shape=(3, 2), dtype=info.dtype, settings=(), read=read
    )
    for change, decodes in [("data.bin", 1), ("run/metrics.jsonl", 1), ("data.bin", 2)]:
        (tmp_path / change).parent.mkdir(exist_ok=True)
        (tmp_path / change).write_text("x" * decodes)
        if "run" in change:
            (tmp_path / "run/config.yaml").touch()
        np.testing.assert_array_equal(all_frames(reader, tmp_path / "cache", [0]), values)
        assert len(reads) == decodes
