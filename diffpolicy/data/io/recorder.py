"""Keeps rollouts as a dataset, which `formats/rollouts.py` reads."""

import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any
from zipfile import ZipFile

import numpy as np
from filelock import FileLock
from numpy.lib import format as npy

from diffpolicy.utils.console import log
from diffpolicy.utils.errors import require
from diffpolicy.utils.files import read_json, remove_folder, staged, write_json
from diffpolicy_client.protocol import INTERVENTION, MARKS

FORMAT_VERSION = 1
DESCRIPTION, EPISODES = "rollouts.json", "episodes"
PARTS = ".parts"
"""The suffix of the folder that holds an episode until it has ended."""
NUMBERED = re.compile(r"episode_(\d{6})\.")
PART_SECONDS, ASSUMED_FPS = 2, 10

Step = dict[str, Any]
"""The observations of one time step, the action that was sent, and any marks."""


class Recorder:
    """Writes in a thread of its own, so that a slow or full disk never stops the robot.

    It adds to rollouts of the same robot.
    """

    def __init__(self, folder: Path, fps: float | None, columns: Mapping[str, list[str] | None]) -> None:
        """`columns` has each key that will be recorded, with its columns' names if it has any."""
        self._folder = folder.absolute()  # the program may change its working folder while the thread writes
        self._writer = ThreadPoolExecutor(1, "diffpolicy-record")
        self.part_steps = PART_SECONDS * (fps or ASSUMED_FPS)
        self.failure = ""
        """Once anything has been lost, what went wrong."""
        description = {"format_version": FORMAT_VERSION, "fps": fps, "columns": dict(columns)}
        if (folder / DESCRIPTION).exists():
            is_alike = read_json(folder / DESCRIPTION) == description
            require(is_alike, f"{folder} holds rollouts with other keys or at another rate. Record to another folder.")
        else:
            is_free = not folder.is_file() and not any(folder.glob("[!.]*"))
            require(is_free, f"{folder} is in use, and holds no rollouts. Record to a new or empty folder.")
            write_json(folder / DESCRIPTION, description)

    def add(self, steps: Sequence[Step], parts: list[Path] | None = None, ends: bool = True) -> None:
        """An episode, or the next steps of one. Its `parts` start empty, and only the recorder may change them."""
        self._writer.submit(self._write_or_report, steps, [] if parts is None else parts, ends)

    def close(self) -> None:
        """Wait until all is written, and raise if anything could not be."""
        self._writer.shutdown()
        require(not self.failure, self.failure)

    def _write_or_report(self, steps: Sequence[Step], parts: list[Path], ends: bool) -> None:
        try:
            folder = parts[0].parent if parts else self._new_episode()
            with staged(part := folder / f"{len(parts):06d}.npz") as draft:
                _write(draft, steps)
            parts.append(part)
            if ends:
                _finish(parts)
        except Exception as error:
            parts.clear()  # what follows the lost steps is an episode of its own
            if not self.failure:
                self.failure = f"Not all was recorded in {self._folder}: {error}. Check the free disk space."
                log.warning(self.failure)

    def _new_episode(self) -> Path:
        with FileLock(self._folder / ".lock"):
            taken = [
                int(found[1]) for path in self._folder.glob(f"{EPISODES}/*") if (found := NUMBERED.match(path.name))
            ]
            (folder := self._folder / EPISODES / f"episode_{max(taken, default=-1) + 1:06d}{PARTS}").mkdir(parents=True)
        return folder


class Recording:
    """One robot's steps. They go to the disk every few seconds, so that little is lost if the process is killed."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._written_at = recorder, monotonic()
        self._steps: list[Step] = []
        self._parts: list[Path] = []

    def extend(self, steps: Sequence[Step]) -> None:
        if not self._steps:
            self._written_at = monotonic()
        self._steps += steps
        is_due = len(self._steps) > self._recorder.part_steps or monotonic() - self._written_at > PART_SECONDS
        if is_due and len(self._steps) > 1:  # the last step may yet be marked
            self._recorder.add(self._steps[:-1], self._parts, ends=False)
            self._steps, self._written_at = self._steps[-1:], monotonic()

    def mark(self, marks: Step) -> None:
        if self._steps:
            self._steps[-1] |= marks

    def end(self) -> None:
        if self._steps:
            self._recorder.add(self._steps, self._parts)
        self._steps, self._parts = [], []


def _write(path: Path, steps: Sequence[Step]) -> None:
    """An episode whose outcome nobody marked has no `success`."""
    keys = dict.fromkeys([*(key for step in steps for key in step), INTERVENTION])
    with ZipFile(path, "w") as archive:
        for key in keys:
            values = np.array([step.get(key, False) if key in MARKS else step[key] for step in steps])
            with archive.open(f"{key}.npy", "w", force_zip64=True) as file:
                npy.write_array(file, values, allow_pickle=False)


def _finish(parts: Sequence[Path]) -> None:
    """Joins the parts into one file, a part at a time. If there is no room for it, they are read as they are."""
    folder = parts[0].parent
    if len(parts) == 1:
        parts[0].rename(folder.with_suffix(".npz"))
    else:
        with staged(folder.with_suffix(".npz")) as draft:
            _join(parts, draft)
    with suppress(OSError):
        remove_folder(folder)


def _join(parts: Sequence[Path], target: Path) -> None:
    lengths, examples = [], dict[str, np.ndarray]()
    for part in parts:
        with np.load(part) as arrays:
            lengths.append(len(arrays[INTERVENTION]))
            for key, values in arrays.items():  # a later sentence may be longer
                examples[key] = np.concatenate([examples.get(key, values)[:0], values[:0]])
    with ZipFile(target, "w") as archive:
        for key, example in examples.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as file:
                shape = sum(lengths), *example.shape[1:]
                npy.write_array_header_1_0(file, npy.header_data_from_array_1_0(example) | {"shape": shape})
                for part, length in zip(parts, lengths, strict=True):
                    with np.load(part) as arrays:
                        values = arrays[key] if key in arrays else np.zeros(length)  # a mark that was not set
                        file.write(values.astype(example.dtype).tobytes())
