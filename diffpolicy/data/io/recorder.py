"""Keeps rollouts as a dataset, which `formats/rollouts.py` reads."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
from filelock import FileLock
from numpy.lib import format as npy

from diffpolicy.utils.console import log
from diffpolicy.utils.errors import require
from diffpolicy.utils.files import read_json, staged, write_json
from diffpolicy_client.protocol import INTERVENTION, MARKS

FORMAT_VERSION = 1
DESCRIPTION, EPISODES = "rollouts.json", "episodes"

Step = dict[str, Any]
"""The observations of one time step, the action that was sent, and any marks."""


class Recorder:
    """Writes each episode whole or not at all, in a thread of its own. It adds to rollouts of the same robot."""

    def __init__(self, folder: Path, fps: float | None, columns: Mapping[str, list[str] | None]) -> None:
        """`columns` has each key that will be recorded, with its columns' names if it has any."""
        self._folder, self._writer = folder, ThreadPoolExecutor(1, "diffpolicy-record")
        description = {"format_version": FORMAT_VERSION, "fps": fps, "columns": dict(columns)}
        if (folder / DESCRIPTION).exists():
            is_alike = read_json(folder / DESCRIPTION) == description
            require(is_alike, f"{folder} holds rollouts with other keys or at another rate. Record to another folder.")
        else:
            is_free = not folder.is_file() and not any(folder.glob("[!.]*"))
            require(is_free, f"{folder} is in use, and holds no rollouts. Record to a new or empty folder.")
            write_json(folder / DESCRIPTION, description)

    def add(self, steps: Sequence[Step]) -> None:
        self._writer.submit(self._write_or_warn, steps)

    def close(self) -> None:
        """Wait until all is written."""
        self._writer.shutdown()

    def _write_or_warn(self, steps: Sequence[Step]) -> None:
        """A full disk must not stop the robot."""
        try:
            with FileLock(self._folder / ".lock"):
                taken = [int(path.stem[8:]) for path in (self._folder / EPISODES).glob(f"episode_{'[0-9]' * 6}.npz")]
                with staged(self._folder / EPISODES / f"episode_{max(taken, default=-1) + 1:06d}.npz") as draft:
                    _write(draft, steps)
        except Exception as error:
            log.warning(f"An episode was not recorded in {self._folder}: {error}")


def _write(path: Path, steps: Sequence[Step]) -> None:
    """An episode whose outcome nobody marked has no `success`."""
    keys = dict.fromkeys([*(key for step in steps for key in step), INTERVENTION])
    with ZipFile(path, "w") as archive:
        for key in keys:
            values = np.array([step.get(key, False) if key in MARKS else step[key] for step in steps])
            with archive.open(f"{key}.npy", "w", force_zip64=True) as file:
                npy.write_array(file, values, allow_pickle=False)
