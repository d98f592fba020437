"""Frames reach the right rows, and no camera is lost to a failure that is not its own."""

import errno
import runpy
import shlex
import shutil

import av
import numpy as np
import pytest

import diffpolicy
from diffpolicy.cli.main import main
from diffpolicy.data.formats import open_source
from tests.data import writers
from tests.data.writers import CAMERA, edit_table, numbered_frames, numbers_shown, write_lerobot, write_video
from tests.faults.arm import SMALL, advice, arm, one_with, train, warnings, write_arm
from tests.helpers import ROOT, TINY, write_zarr

RECORDS = "meta/episodes/chunk-000/file-000.parquet"
LENGTHS = [20, 24, 18, 22, 26, 19]
STARTS = np.cumsum([0, *LENGTHS])


def filmed(lengths):
    """Each frame shows its number, counted over all episodes."""
    episodes, starts = writers.make_episodes(lengths, size=(1, 1)), np.cumsum([0, *lengths])
    return [e | {"camera": numbered_frames(range(starts[n], starts[n + 1]))} for n, e in enumerate(episodes)]


def shown(source, episode, key=CAMERA):
    return numbers_shown(source.read(key, episode, 0, source.episode_lengths[episode]))


def problems(source):
    return " ".join(map(str, source.problems))


def videos(root):
    return sorted(root.rglob("*.mp4"))


def test_a_video_is_read_by_pyav_19_which_lacks_the_option_for_tags(tmp_path, monkeypatch):
    path, open_video = write_video(tmp_path / "a.mp4", numbered_frames(range(5))), av.open
    monkeypatch.setattr(av, "__version__", "19.0.0")
    monkeypatch.setattr(av, "open", lambda file, container_options: open_video(file, options=container_options))
    imported_anew = runpy.run_path(str(ROOT / "diffpolicy/data/io/video.py"))
    assert numbers_shown(imported_anew["Video"](path).read(np.arange(5))) == list(range(5))


@pytest.mark.parametrize(
    "error", [TypeError("unexpected keyword"), AttributeError("gone"), MemoryError(), OSError(errno.EMFILE, "many")]
)
def test_a_failure_of_ours_stops_the_run_and_is_not_called_damage(tmp_path, monkeypatch, refused, error):
    root = write_lerobot(tmp_path / "d", filmed([5, 6]))

    def fail(*arguments, **options):
        raise error

    monkeypatch.setattr(av, "open", fail)
    message = refused("train", "task=custom", f"data.path={root}", *SMALL)
    assert type(error).__name__ in message
    assert "damaged" not in message


@pytest.mark.parametrize(("content", "broken"), [("words", 3), ("version https://git-lfs", 3), ("words", 2)])
def test_a_camera_that_does_not_open_stops_the_run_and_the_advice_trains(tmp_path, refused, capsys, content, broken):
    root = write_lerobot(tmp_path / "d", filmed([5, 6, 7]))
    for video in videos(root)[:broken]:
        video.write_text(content)
    train(root, *advice(refused("train", "task=custom", f"data.path={root}", *SMALL)))
    assert not diffpolicy.load("run").spec.cameras

    capsys.readouterr()
    main(["inspect", str(root)])
    command = next(line for line in capsys.readouterr().out.splitlines() if " data.path=" in line)
    assert main(["train", *(word for word in shlex.split(command) if "=" in word), *TINY, "run_dir=advised"]) == 0


def merged(root, file_of, runs_on):
    """Six episodes in two videos, whose records a merge has spoilt."""
    write_lerobot(root, filmed(LENGTHS), "v3.0", per_file=3)

    def spoil(row):
        number, prefix = row["episode_index"], f"videos/{CAMERA}/"
        times = {f"{prefix}from_timestamp": STARTS[number] / 30, f"{prefix}to_timestamp": STARTS[number + 1] / 30}
        return row | {f"{prefix}file_index": file_of(number)} | (times if runs_on else {})

    edit_table(root / RECORDS, lambda rows: list(map(spoil, rows)))
    return root


MERGES = {
    "the second file, times run on": (lambda episode: 1, True),
    "the first file, times run on": (lambda episode: 0, True),
    "the second file, times start again": (lambda episode: 1, False),
    "the right file, times run on": (lambda episode: episode // 3, True),
}


@pytest.mark.parametrize("merge", MERGES)
def test_records_spoilt_by_a_merge_are_recovered(tmp_path, merge):
    source = open_source(merged(tmp_path / "d", *MERGES[merge]))
    assert [number for episode in range(6) for number in shown(source, episode)] == list(range(STARTS[-1]))
    assert "end to end" in problems(source)


@pytest.mark.parametrize("merge", list(MERGES)[:3])
def test_records_that_cannot_be_recovered_are_distrusted_and_the_unused_file_named(tmp_path, refused, merge):
    root = merged(tmp_path / "d", *MERGES[merge])
    write_video(videos(root)[0], numbered_frames(range(STARTS[3] + 5)))
    message = refused("train", "task=custom", f"data.path={root}", *SMALL)
    assert f"no episode names {videos(root)[1 - MERGES[merge][0](0)]}" in message
    assert "intact" not in message
    refused("train", "task=custom", f"data.path={root}", "data.train_mask=intact", *SMALL)


def test_a_shared_video_that_lost_frames_somewhere_casts_doubt_on_all_its_episodes(tmp_path):
    root = write_lerobot(tmp_path / "d", filmed(LENGTHS), "v3.0", per_file=3)
    write_video(videos(root)[0], numbered_frames(range(20, STARTS[3])))
    assert open_source(root).masks["intact"] == [3, 4, 5]


@pytest.mark.parametrize("rate", [27, 33])
@pytest.mark.parametrize("frames", [199, 200, 201])
def test_one_frame_more_or_less_changes_nothing_else_and_the_clock_is_reported(tmp_path, rate, frames):
    root = write_lerobot(tmp_path / "d", filmed([200]))
    write_video(videos(root)[0], numbered_frames(range(frames)))
    edit_table(next(root.rglob("*.parquet")), lambda rows: [r | {"timestamp": r["frame_index"] / rate} for r in rows])
    source = open_source(root)
    assert shown(source, 0) == [min(row, frames - 1) for row in range(200)]
    assert f"{rate} Hz" in problems(source)


def test_frames_that_a_recorder_dropped_midway_shift_nothing(tmp_path):
    root, kept = write_lerobot(tmp_path / "d", filmed([40])), [*range(10), *range(12, 40)]
    write_video(videos(root)[0], numbered_frames(kept), ticks=kept)
    assert shown(open_source(root), 0) == [*range(10), 9, 12, *range(12, 40)]


def test_videos_that_are_all_two_frames_short_train_and_say_so(tmp_path, capsys):
    episodes = [episode | {"camera": episode["camera"][:-2]} for episode in filmed([20, 24, 18])]
    root = write_lerobot(tmp_path / "d", episodes)
    train(root)
    assert one_with(warnings(capsys), CAMERA, "episodes 0, 1, 2", "lacks 2", "repeated")
    assert list(diffpolicy.load("run").spec.cameras) == [CAMERA]
    assert shown(open_source(root), 0) == [*range(18), 17, 17]


def test_the_advice_for_one_far_too_short_video_trains_on_the_others(tmp_path, refused, capsys):
    episodes = [e | {"camera": e["camera"][:-lost]} for e, lost in zip(filmed([20] * 3), (2, 15, 2), strict=True)]
    root = write_lerobot(tmp_path / "d", episodes)
    train(root, *advice(refused("train", "task=custom", f"data.path={root}", *SMALL)), "data.val_fraction=0")
    assert "2 to train on" in capsys.readouterr().out


def test_each_episode_of_a_real_robot_goes_by_its_own_clock(tmp_path):
    times = 1.7e9 + np.concatenate([np.arange(10) / rate + 100 * n for n, rate in enumerate((10, 10, 15))])
    write_zarr(tmp_path / "replay_buffer.zarr", {"action": np.ones((30, 2)), "timestamp": times}, [10, 20, 30])
    for episode, frames in enumerate((30, 30, 20)):
        write_video(tmp_path / f"videos/{episode}/0.mp4", numbered_frames(range(frames)))
    source = open_source(tmp_path)
    assert shown(source, 2, "camera_0") == list(range(0, 20, 2))
    assert "episode 2 runs at 15 Hz" in problems(source)


def test_lance_storage_is_named(tmp_path, refused):
    root = write_arm(tmp_path / "d", arm(1))
    shutil.rmtree(root / "data")
    writers.edit_json(root / "meta/info.json", storage_format="lance")
    assert "Lance storage, which is not supported" in refused("train", "task=custom", f"data.path={root}")
