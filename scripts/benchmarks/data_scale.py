"""Training from video as the dataset grows tenfold: start-up, peak memory, step time and the share of loading."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.subjects import new_trainer
from benchmarks.timing import Bench, summarise
from diffpolicy.training.feed import prefetch
from diffpolicy.training.trainer import Trainer

SIZES = (20_000, 200_000)
FRAME = (96, 96, 3)
EPISODE_FRAMES, FILE_FRAMES, FPS = 200, 4_000, 30
CAMERA = "observation.images.top"
STEPS = 20
TRAIN = Path(__file__).parents[2] / "train.py"


def run(bench: Bench) -> None:
    """Needs 7 GB in the temporary folder."""
    with TemporaryDirectory() as name:
        folder = Path(name)
        _write_video(folder / "clip.mp4")
        first_runs, trainers = {}, {}
        for frames in SIZES:
            _write_dataset(folder / str(frames), frames, folder / "clip.mp4")
        settings = {
            frames: [f"data.path={folder / str(frames)}", f"data.cache_dir={folder / 'cache'}"] for frames in SIZES
        }
        for frames in SIZES:  # before this process grows: Linux counts a parent's memory in its child's peak
            options = [f"device={bench.device}", f"train.steps={STEPS}", f"run_dir={folder / f'run_{frames}'}"]
            first_runs[frames] = _seconds_and_peak_bytes([*settings[frames], *options])
        cached_starts = {}
        for frames in SIZES:
            started = time.perf_counter()
            trainers[frames] = new_trainer(bench, *settings[frames])
            cached_starts[frames] = time.perf_counter() - started
        loading: dict[int, list[float]] = {frames: [] for frames in SIZES}
        contenders = {str(frames): _stepper(trainers[frames], loading[frames]) for frames in SIZES}
        steps = bench.race(contenders, bench.seconds)

    print(f"\n### Training from {FRAME[0]} x {FRAME[1]} video, batch {trainers[SIZES[0]].config.train.batch_size}\n")
    print(
        f"| Frames | First run of {STEPS} steps, s | Its peak memory, GB | Set-up once cached, s | Step, ms | Loading |"
    )
    print("| --- | --- | --- | --- | --- | --- |")
    for frames in SIZES:
        (seconds, peak), step = first_runs[frames], steps[str(frames)]
        share = statistics.median(loading[frames]) / statistics.median(step)
        step_ms = summarise([1e3 * s for s in step], ",.1f")
        print(
            f"| {frames:,} | {seconds:.0f} | {peak / 1e9:.2f} | {cached_starts[frames]:.1f} | {step_ms} | {share:.1%} |"
        )


def _stepper(trainer: Trainer, loading: list[float]) -> Callable[[], object]:
    load = partial(next, prefetch(trainer.load_batch, 0, workers=0))

    def step() -> None:
        started = time.perf_counter()
        batch = load()
        loading.append(time.perf_counter() - started)
        trainer.train_step(batch)

    return step


def _seconds_and_peak_bytes(arguments: list[str]) -> tuple[float, int]:
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, TRAIN, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return time.perf_counter() - started, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _write_video(path: Path) -> None:
    """A drifting texture, in H.264 with a key frame every other frame, which is LeRobot's spacing."""
    texture = np.random.default_rng(0).integers(256, size=(FRAME[0] // 8, FRAME[1] // 8, 3), dtype=np.uint8)
    picture = texture.repeat(8, 0).repeat(8, 1)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("h264", FPS, {"g": "2", "crf": "30", "preset": "veryfast"})
        stream.height, stream.width = FRAME[:2]
        for number in range(FILE_FRAMES):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(picture, number, 1), format="rgb24")))
        container.mux(stream.encode())


def _write_dataset(root: Path, frames: int, clip: Path) -> None:
    """LeRobot v3.0, with copies of one video."""
    random, episodes = np.random.default_rng(0), []
    for part in ("data", f"videos/{CAMERA}", "meta/episodes"):
        (root / part / "chunk-000").mkdir(parents=True)
    for file in range(frames // FILE_FRAMES):
        shutil.copy(clip, root / f"videos/{CAMERA}/chunk-000/file-{file:03d}.mp4")
    for number, first in enumerate(range(0, frames, EPISODE_FRAMES)):
        file, start = divmod(first, FILE_FRAMES)
        place = {"file_index": file, "from_timestamp": start / FPS, "to_timestamp": (start + EPISODE_FRAMES) / FPS}
        episodes.append({"episode_index": number} | {f"videos/{CAMERA}/{name}": v for name, v in place.items()})
    pq.write_table(pa.Table.from_pylist(episodes), root / "meta/episodes/chunk-000/file-000.parquet")
    numbers, steps = np.divmod(np.arange(frames), EPISODE_FRAMES)
    columns = {"episode_index": numbers, "frame_index": steps, "timestamp": steps / FPS}
    for key in ("observation.state", "action"):
        columns[key] = pa.FixedSizeListArray.from_arrays(random.random(frames * 7, np.float32), 7)
    pq.write_table(pa.table(columns), root / "data/chunk-000/file-000.parquet", row_group_size=EPISODE_FRAMES)
    info = {"codebase_version": "v3.0", "fps": FPS, "features": {CAMERA: {"dtype": "video", "shape": FRAME}}}
    (root / "meta/info.json").write_text(json.dumps(info))
