"""From a recording's videos to the first training step, beside decoding them with FFmpeg. Nothing is cached."""

import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.releases import ROOT, race
from benchmarks.timing import Bench
from diffpolicy.data.io.video import SUFFIXES
from diffpolicy.training.metrics import read_metrics


def run(bench: Bench) -> None:
    assert bench.recording
    videos = [path for path in bench.recording.rglob("*") if path.suffix in SUFFIXES]
    turns = {"FFmpeg": partial(_decoding_seconds, videos), "diffpolicy": partial(_starting_seconds, bench)}
    race(bench, f"From {len(videos)} videos to the first step", turns)


def _decoding_seconds(videos: list[Path]) -> float:
    started = time.perf_counter()
    for video in videos:
        subprocess.run(["ffmpeg", "-nostdin", "-v", "error", "-i", video.absolute(), "-f", "null", "-"], check=True)
    return time.perf_counter() - started


def _starting_seconds(bench: Bench) -> float:
    with TemporaryDirectory() as folder:
        run_dir, started = Path(folder, "run"), time.perf_counter()
        settings = f"data.path={bench.recording}", f"data.cache_dir={folder}/cache", f"device={bench.device}"
        command = [sys.executable, str(ROOT / "train.py"), *settings, f"run_dir={run_dir}", "train.log_every=1"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while not read_metrics(run_dir):
                if process.poll() is not None:
                    raise subprocess.CalledProcessError(process.returncode, command)
                time.sleep(0.05)
            process.kill()
            return time.perf_counter() - started
