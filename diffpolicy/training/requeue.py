"""Recognises a job that Slurm or torchrun has started again, and finds the folder that it was using."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from diffpolicy.config.compose import Overrides
from diffpolicy.utils.files import write_text

MARKER = ".job"


def mark(folder: Path, command: Overrides) -> None:
    """Note that this job's `command` uses `folder`. One job may run several commands."""
    if identity := _identity(command):
        write_text(folder / MARKER, identity)


def earlier_folder(candidates: Iterable[Path], command: Overrides) -> Path | None:
    """The folder that an earlier attempt marked. A command that is merely repeated within a job has none."""
    restarts = (os.environ.get(name, "0") for name in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"))
    if all(count == "0" for count in restarts):
        return None
    identity, marked = _identity(command), {}
    for marker in (folder / MARKER for folder in candidates):
        with suppress(OSError, UnicodeError):
            if marker.read_text(encoding="utf-8") == identity:
                marked[marker.parent] = marker.stat().st_mtime_ns
    return max(marked, key=marked.__getitem__, default=None)


def _identity(command: Overrides) -> str | None:
    if job := os.environ.get("SLURM_JOB_ID"):
        job = f"slurm {os.environ.get('SLURM_CLUSTER_NAME', '')} {job}"
    elif job := os.environ.get("TORCHELASTIC_RUN_ID"):
        job = f"torchrun {os.getppid() if job == 'none' else job}"  # unnamed, it is known by the launcher's process
    else:
        return None
    return f"{job} {sha256(json.dumps([command.arguments, command.values]).encode()).hexdigest()[:16]}\n"
