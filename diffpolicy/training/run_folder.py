"""Finds, claims and locks run folders."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from shlex import quote
from typing import Any

from filelock import FileLock, Timeout

from diffpolicy.config.compose import Overrides
from diffpolicy.training import requeue
from diffpolicy.utils.console import warn
from diffpolicy.utils.errors import UserError, require
from diffpolicy.utils.files import OUTPUTS, new_output_folder

LEFT_BY_A_FAILED_START = (".lock", requeue.MARKER, ".conf", "wandb", "tensorboard")


def find(overrides: Overrides) -> tuple[str | None, bool]:
    """The run folder, if the settings or an earlier attempt at this job settle it; and whether to resume."""
    resume, run_dir = (name and Path(name).expanduser() for name in map(overrides.values.get, ("resume", "run_dir")))
    if resume and resume != run_dir:
        return str(resume), True
    if folder := resume or requeue.earlier_folder([run_dir] if run_dir else OUTPUTS.glob("*"), overrides):
        return str(folder), (folder / "config.yaml").exists()
    return str(run_dir) if run_dir else None, False


@contextmanager
def claimed(run_dir: Path | None, task: str, overrides: Overrides) -> Iterator[Path]:
    """A new run's folder, locked. Without `run_dir`, a fresh one under outputs/."""
    run_dir = run_dir or new_output_folder(Path(task).name)
    check_unused(run_dir)  # reading the data may have taken minutes
    with locked(run_dir):
        check_unused(run_dir)
        requeue.mark(run_dir, overrides)
        yield run_dir


def check_unused(run_dir: Path) -> None:
    if (run_dir / "config.yaml").exists():
        raise UserError(
            f"{run_dir} already holds a run. Continue it with resume={quote(str(run_dir))}, or choose another run_dir."
        )
    require(
        not run_dir.exists() or (run_dir.is_dir() and all(_is_leftover(path.name) for path in run_dir.iterdir())),
        f"{run_dir} already exists and is not an empty folder. Choose another run_dir.",
    )


@contextmanager
def locked(run_dir: Path) -> Iterator[None]:
    """Keep other trainers out, and clear what a killed one left half written."""
    run_dir.mkdir(parents=True, exist_ok=True)
    try:
        lock: Any = FileLock(run_dir / ".lock").acquire(timeout=0)
    except NotImplementedError:  # as on Lustre mounted without flock
        warn(f"The file system of {run_dir} has no locks, so nothing keeps a second trainer out.")
        lock = nullcontext()
    except Timeout:
        raise UserError(f"Another trainer is using {run_dir}. Wait for it, or stop it first.") from None
    with lock:
        for leftover in list(run_dir.rglob(".partial-*")):
            shutil.rmtree(leftover, ignore_errors=True)
        yield


def _is_leftover(name: str) -> bool:
    return name in LEFT_BY_A_FAILED_START or name.startswith(".partial-")
