import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from diffpolicy import UserError
from diffpolicy.data.formats import open_source
from diffpolicy.data.io import video
from tests.data.reading import dataset, everything, problem_with, whole
from tests.data.writers import (
    CAMERA,
    edit_json,
    edit_table,
    encoded,
    joined,
    make_episodes,
    numbered_frames,
    numbers_shown,
    write_lerobot,
    write_table,
    write_video,
)

EPISODES = make_episodes()
V2_ROWS, V2_VIDEO = "data/chunk-000/episode_000001.parquet", f"videos/chunk-000/{CAMERA}/episode_000001.mp4"
V3_ROWS, V3_VIDEO = "data/chunk-000/file-000.parquet", f"videos/{CAMERA}/chunk-000/file-000.mp4"
V3_EPISODES = "meta/episodes/chunk-000/file-000.parquet"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1"


@pytest.fixture
def v2(tmp_path):
    return write_lerobot(tmp_path / "v2", EPISODES)


@pytest.fixture
def v3(tmp_path):
    return write_lerobot(tmp_path / "v3", EPISODES, "v3.0", per_file=3)


def assert_reads_right(root):
    source = open_source(root)
    for key, ours in (("action", "action"), ("observation.state", "state"), (CAMERA, "camera")):
        np.testing.assert_array_equal(everything(source, key), joined(EPISODES, ours))
    return source


@pytest.fixture(scope="module")
def long_video(tmp_path_factory):
    """50 episodes of 37 frames in one video with B-frames, their start times off by up to a millisecond."""
    episodes = make_episodes([37] * 50, size=(1, 1))
    for number, episode in enumerate(episodes):
        episode["camera"] = numbered_frames(range(37 * number, 37 * number + 37))
    root = write_lerobot(tmp_path_factory.mktemp("long") / "d", episodes, "v3.0", per_file=50, lossless=False, g="60")
    errors, times = np.random.default_rng(0), [f"videos/{CAMERA}/{end}_timestamp" for end in ("from", "to")]
    edit_table(
        root / V3_EPISODES, lambda rows: [r | {t: r[t] + errors.uniform(-1e-3, 1e-3) for t in times} for r in rows]
    )
    return root


def test_every_read_gives_the_right_frame_from_any_thread(long_video):
    source, random = open_source(long_video), np.random.default_rng(0)
    assert numbers_shown(everything(source, CAMERA)) == list(range(50 * 37))
    places = [(49, 36), (0, 0), *zip(random.integers(50, size=100), random.integers(37, size=100), strict=True)]
    with ThreadPoolExecutor(4) as pool:
        frames = list(pool.map(lambda place: source.read(CAMERA, *place, place[1] + 1), places))
    assert numbers_shown(np.concatenate(frames)) == [37 * episode + frame for episode, frame in places]


def test_reading_on_neither_seeks_nor_reopens_and_vectors_decode_nothing(long_video, monkeypatch):
    source, steps, step = open_source(long_video), [], video._Decoder._step
    monkeypatch.setattr(video._Decoder, "_step", lambda decoder: steps.append(step(decoder)))
    everything(source, "action")
    assert not steps
    for episode in range(3):
        for start in range(0, 37, 5):
            source.read(CAMERA, episode, start, min(start + 5, 37))
    assert len(steps) == 3 * 37


@pytest.mark.parametrize("damage", ["fewer frames", "file cut off"])
def test_a_short_video_is_refused_naming_the_file_and_episode(long_video, tmp_path, refused, damage):
    root = shutil.copytree(long_video, tmp_path / "d")
    if damage == "fewer frames":
        write_video(root / V3_VIDEO, numbered_frames(range(50 * 37 - 10)), lossless=False, preset="ultrafast")
    else:
        (root / V3_VIDEO).write_bytes((root / V3_VIDEO).read_bytes()[:-300])
    message = refused("train", "task=custom", f"data.path={root}")
    assert all(words in message for words in ("file-000.mp4", "episode 49", "data.train_mask=intact"))
    found = dataset(root, train_mask="intact", val_fraction=0)
    assert found.training == list(range(49))
    assert numbers_shown(whole(found.source, CAMERA, 48)) == list(range(48 * 37, 49 * 37))
    with pytest.raises(UserError, match=r"episode 49.*file-000\.mp4"):
        found.source.read(CAMERA, 49, 0, 1)


@pytest.mark.parametrize(
    ("frames", "fps", "times", "shown", "remark"),
    [
        (range(12), 30, 1 / 30 + np.arange(12) / 30, range(12), False),
        (range(12), 25, np.arange(12) / 30, range(12), False),
        (range(24), 60, np.arange(12) / 30, range(0, 24, 2), False),
        (range(40), 30, 0.5 + np.arange(12) / 30, range(15, 27), False),
        (range(14), 30, 1.7e9 + np.arange(12) / 30, range(12), False),
        (range(14), 30, np.zeros(12), range(12), False),
        (range(11), 30, np.arange(12) / 30, [*range(11), 10], True),
        ([0, 1, 2, *range(6, 18)], 30, 0.2 + np.arange(12) / 30, range(6, 18), False),
    ],
    ids=["late clock", "wrong rate", "faster", "trimmed rows", "wall clock", "no clock", "one short", "uneven video"],
)
def test_rows_find_their_frames(v2, frames, fps, times, shown, remark):
    for number in (0, 2):
        next(v2.rglob(f"episode_00000{number}.mp4")).unlink()
    write_video(v2 / V2_VIDEO, numbered_frames(frames), fps, lossless=False, ticks=frames)
    edit_table(v2 / V2_ROWS, lambda rows: [row | {"timestamp": t} for row, t in zip(rows, times, strict=True)])
    source = open_source(v2)
    assert numbers_shown(whole(source, CAMERA, 1)) == list(shown)
    assert any("is repeated" in str(problem) for problem in source.problems) == remark


@pytest.mark.parametrize(
    "info",
    [
        {"total_episodes": 90, "splits": {"train": "0:900"}, "chunks_size": 1000, "fps": 5},
        {"video_path": None, "data_path": None, "features": None, "fps": "fast", "splits": [1], "chunks_size": 0},
        {"video_path": "videos/{video_key.__class__}/{episode_index:999999999999d}.mp4", "data_path": "/{x}"},
        {"features": {CAMERA: {"dtype": "image", "shape": [3, 480, 640]}, "action": {"shape": [2], "names": 7}}},
    ],
)
def test_the_files_win_over_info_json(v2, v3, info):
    for root in (v2, v3):
        edit_json(root / "meta/info.json", **info)
        assert_reads_right(root)


@pytest.mark.parametrize("loss", ["meta", "meta/episodes", "meta/episodes.jsonl", "meta/tasks.parquet"])
def test_the_files_are_enough_without_parts_of_the_metadata(v2, v3, loss):
    for root in (v2, v3):
        shutil.rmtree(root / loss) if (root / loss).is_dir() else (root / loss).unlink(missing_ok=True)
        assert_reads_right(root)


def test_shared_videos_are_not_guessed_at_without_their_start_times(tmp_path):
    root = write_lerobot(tmp_path / "d", EPISODES, "v3.0", per_file=2)
    shutil.rmtree(root / "meta/episodes")
    source = open_source(root)
    assert CAMERA not in source.keys
    assert problem_with(source, CAMERA, "Restore meta/episodes")


def test_metadata_with_a_byte_order_mark_and_windows_line_ends(v2):
    for file in (v2 / "meta").iterdir():
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    source = assert_reads_right(v2)
    assert (source.problems, source.fps, source.columns) == ([], 30, {"observation.state": list("abcd")})


def test_rows_may_be_shuffled_or_run_on_into_the_next_file(v3):
    table = pq.read_table(v3 / V3_ROWS)
    write_table(v3 / V3_ROWS, table.take(np.random.default_rng(0).permutation(10)), row_group_size=3)
    write_table(v3 / "data/chunk-001/file-000.parquet", table[10:])
    assert not assert_reads_right(v3).problems


def test_a_stale_copy_of_an_episode_is_left_out_and_named(v3):
    write_table(v3 / "data/chunk-000/file-001.parquet", pq.read_table(v3 / V3_ROWS)[:4])
    assert problem_with(assert_reads_right(v3), "Episode 0", "file-001.parquet is left out")


def test_a_renamed_episode_goes_by_its_file_name(v2):
    edit_table(v2 / V2_ROWS, lambda rows: [row | {"episode_index": 0} for row in rows])
    assert_reads_right(v2)


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda file: file.unlink(), "1 of the 3 episodes"),
        (lambda file: file.write_text(LFS_POINTER), "git lfs pull"),
        (lambda file: file.write_bytes(file.read_bytes()[:900]), "episode_000001.parquet"),
        (lambda file: edit_table(file, lambda rows: [*rows[:5], rows[5] | {"action": [1.0]}]), "several widths"),
        (lambda file: edit_table(file, lambda rows: [*rows[:5], rows[5] | {"action": None}]), "empty rows"),
        (lambda file: edit_table(file, lambda rows: rows + rows), "repeats a 'frame_index'"),
    ],
)
def test_an_episode_without_readable_actions_is_named_and_the_rest_keep_their_numbers(v2, damage, named):
    damage(v2 / V2_ROWS)
    found = dataset(v2, episodes=[2], val_fraction=0)
    assert list(found.source.episode_lengths) == [7, 5]
    assert problem_with(found.source, named, "episode 1")
    np.testing.assert_array_equal(whole(found.source, CAMERA, *found.training), EPISODES[2]["camera"])
    with pytest.raises(UserError, match="episode 1; the dataset has 0, 2"):
        dataset(v2, episodes=[1])


def test_a_camera_is_kept_while_most_episodes_have_it(v2, capsys):
    (v2 / V2_VIDEO).write_text(LFS_POINTER)
    found = dataset(v2, val_fraction=0)
    assert (len(found.source.episode_lengths), found.training, CAMERA in found.obs_keys) == (3, [0, 2], True)
    assert "Leaving out episode 1" in capsys.readouterr().out

    next(v2.rglob("episode_000002.mp4")).unlink()
    found = dataset(v2, val_fraction=0)
    assert (found.training, found.obs_keys) == ([0, 1, 2], ["observation.state"])
    assert "only 1 of the 3 episodes" in capsys.readouterr().out
    assert dataset(v2, obs_keys=[CAMERA]).training == [0]
    assert CAMERA in dataset(v2, episodes=[0]).obs_keys

    shutil.rmtree(v2 / "videos")
    assert problem_with(dataset(v2).source, CAMERA, "any episode", "is missing")
    with pytest.raises(UserError, match=r"episode_000000\.mp4 is missing"):
        dataset(v2, obs_keys=[CAMERA])


def test_a_playlist_named_like_a_video_is_not_followed(v2):
    (v2 / V2_VIDEO).write_text("ffconcat version 1.0\nfile episode_000000.mp4\n")
    assert problem_with(open_source(v2), "Cannot read", "episode_000001.mp4")


def test_the_task_is_observed_only_when_it_varies(tmp_path, v3):
    assert "task" not in dataset(v3).obs_keys
    found = dataset(write_lerobot(tmp_path / "d", [*EPISODES[:2], EPISODES[2] | {"task": 1}], "v3.0"))
    assert "task" in found.obs_keys
    assert everything(found.source, "task")[[18, 19]].tolist() == ["lift the cube", "open the drawer"]


def test_every_kind_of_column(tmp_path):
    depth, cloud = np.arange(2 * 1600, dtype=np.uint16).reshape(2, 40, 40), np.ones((2, 512, 3), np.float32)
    image = EPISODES[0]["camera"][0]
    columns = {
        "action.arm": [[1.0, 2.0], [3.0, 4.0]],
        "action.gripper": [0.0, 1.0],
        "observation.width": [0.5, None],
        "observation.nested_depth": depth.tolist(),
        "observation.flat_depth": depth.reshape(2, -1).tolist(),
        "observation.png_depth": [encoded(frame) for frame in depth],
        "observation.cloud": cloud.tolist(),
        "observation.linked": [{"bytes": None, "path": "images/0.png"}] * 2,
        "observation.unknown": [{"a": 1}] * 2,
        "observation.map": pa.array([[("a", 1)]] * 2, pa.map_(pa.string(), pa.int32())),
        "annotation.validity": [1, 0],
    }
    write_table(tmp_path / V2_ROWS, pa.table(columns))
    for folder in ("images", "meta"):
        (tmp_path / folder).mkdir()
    (tmp_path / "images/0.png").write_bytes(encoded(image))
    features = {"observation.flat_depth": {"shape": [40, 40]}, "observation.width": {"shape": [1]}}
    (tmp_path / "meta/info.json").write_text(json.dumps({"features": features}))
    found = dataset(tmp_path)
    kinds = {key.removeprefix("observation."): found.source.keys[key].kind for key in found.obs_keys}
    assert found.action_keys == ["action.arm", "action.gripper"]
    assert found.source.keys["observation.map"].kind == "other"
    assert kinds == {"width": "vector", "cloud": "point_cloud", "linked": "image"} | {
        f"{how}_depth": "depth" for how in ("nested", "flat", "png")
    }
    for how in ("nested", "flat", "png"):
        np.testing.assert_array_equal(whole(found.source, f"observation.{how}_depth", 0).squeeze(), depth)
    np.testing.assert_array_equal(whole(found.source, "observation.width", 0), [[0.5], [np.nan]])
    np.testing.assert_array_equal(whole(found.source, "observation.linked", 0)[1], image)


def test_a_folder_inside_a_dataset_points_to_it(v2):
    with pytest.raises(UserError, match=r"Did you mean .*v2\?"):
        open_source(v2 / "data")


SCALE = {"is_depth_map": True, "video.depth_min": 0.01, "video.depth_max": 10.0, "video.shift": 3.5}


@pytest.mark.parametrize(
    ("pixels", "settings", "depths"),
    [
        ("gray12le", {}, [0, 1365, 4095]),
        ("yuv420p12le", {"video.is_depth_map": True}, [0, 1365, 4095]),
        ("gray12le", SCALE | {"video.use_log": True}, [0, 1999.44, 10000]),  # 3.51 * (13.5 / 3.51) ** (1 / 3) - 3.5 m
        ("gray12le", SCALE | {"video.use_log": False, "depth_unit": "m"}, [0, 3.34, 10]),
        ("gray12le", SCALE, None),
    ],
)
def test_a_depth_video_gives_the_depths_that_the_robot_measured(tmp_path, pixels, settings, depths):
    root = write_lerobot(tmp_path / "d", make_episodes([3]))
    with av.open(str(next(root.rglob("*.mp4"))), "w", format="matroska") as container:
        stream = container.add_stream("ffv1", 30, width=42, height=40, pix_fmt=pixels)
        for code in (0, 1365, 4095):
            frame = av.VideoFrame(42, 40, pixels)
            for plane in frame.planes:
                plane.update(np.full(plane.buffer_size // 2, code, "<u2"))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    edit_json(root / "meta/info.json", features={CAMERA: {"dtype": "video", "info": settings}})
    source = open_source(root)
    if depths is None:
        assert problem_with(source, CAMERA, "give no scale")
    else:
        assert source.keys[CAMERA].kind == "depth"
        np.testing.assert_allclose(whole(source, CAMERA, 0).T, np.broadcast_to(depths, (1, 42, 40, 3)), rtol=1e-4)


def test_states_are_observed_beside_embedded_images(tmp_path):
    root = write_lerobot(tmp_path / "d", EPISODES[:1], embedded=True)
    edit_table(next(root.rglob("*.parquet")), lambda rows: [row | {"states.arm.position": [1.0, 2.0]} for row in rows])
    assert "states.arm.position" in dataset(root).obs_keys
