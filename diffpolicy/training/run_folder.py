"""Finds, claims and locks run folders. A job that Slurm or torchrun restarts finds the one that it was using."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from hashlib import sha256
from pathlib import Path
from shlex import quote
from typing import Any

from filelock import FileLock, Timeout

from diffpolicy.config.compose import Overrides
from diffpolicy.config.settings import TrainConfig
from diffpolicy.config.stored import write_config
from diffpolicy.data.dataset import Dataset
from diffpolicy.data.fingerprints import FILE, read_split, write_split
from diffpolicy.policy.io.storage import find_policy
from diffpolicy.registry import LOGGERS
from diffpolicy.training.checkpoints import Checkpoints
from diffpolicy.training.metrics import MetricsLog, read_metrics
from diffpolicy.training.run_config import saved_form
from diffpolicy.utils.console import log
from diffpolicy.utils.errors import UserError, require
from diffpolicy.utils.files import OUTPUTS, new_output_folder, write_text
from diffpolicy.utils.text import episodes_named

MARKER = ".job"
LEFT_BY_A_FAILED_START = ("wandb", "tensorboard")
LEFT_BY_THE_SYSTEM = ("lost+found", "Thumbs.db", "desktop.ini", "System Volume Information", "$RECYCLE.BIN", "@eaDir")


def find(overrides: Overrides) -> tuple[str | None, bool]:
    """The run folder, if the settings or an earlier attempt at this job settle it; and whether to resume."""
    resume, run_dir = (name and Path(name).expanduser() for name in map(overrides.values.get, ("resume", "run_dir")))
    if resume and resume != run_dir:
        return str(resume), True
    if folder := resume or earlier_folder([run_dir] if run_dir else OUTPUTS.glob("*"), overrides):
        return str(folder), (folder / "config.yaml").exists()
    return str(run_dir) if run_dir else None, False


@contextmanager
def claimed(run_dir: Path | None, task: str, overrides: Overrides) -> Iterator[Path]:
    """A new run's folder, locked. Without `run_dir`, a fresh one under outputs/."""
    run_dir = run_dir or new_output_folder(Path(task).name)
    check_unused(run_dir)  # reading the data may have taken minutes
    with locked(run_dir):
        check_unused(run_dir)
        mark(run_dir, overrides)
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
        log.warning(f"The file system of {run_dir} has no locks, so nothing keeps a second trainer out.")
        lock = nullcontext()
    except Timeout:
        raise UserError(f"Another trainer is using {run_dir}. Wait for it, or stop it first.") from None
    with lock:
        for leftover in list(run_dir.rglob(".partial-*")):
            shutil.rmtree(leftover, ignore_errors=True)
        yield


def _is_leftover(name: str) -> bool:
    return name.startswith(".") or name in (*LEFT_BY_A_FAILED_START, *LEFT_BY_THE_SYSTEM)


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


def open_log(config: TrainConfig, checkpoints: Checkpoints, step: int) -> MetricsLog:
    """The last refusals, and then the first changes to the run folder."""
    run_dir, settings = checkpoints.run_dir, saved_form(config)
    saved_by = min(config.checkpoint.every or config.train.steps, config.train.steps)
    if not step and any(record["step"] >= saved_by for record in read_metrics(run_dir)):
        raise UserError(f"{run_dir} has been trained, but its checkpoints are gone. Put them back, or start a new run.")
    log.info(f"Run       {run_dir}" + (f", resumed at step {step}" if step else "") + "\n")
    logger = LOGGERS.build(config.logger, run_dir, config.run_id, step, settings)
    write_config(run_dir, settings)  # only now, so that a logger's refusal claims nothing
    checkpoints.rename_damaged_after(step)
    return MetricsLog(run_dir, step, logger)


def record_split(run_dir: Path, dataset: Dataset, init_from: str | None, step: int) -> None:
    if step and (run_dir / FILE).exists():
        return
    earlier = read_split(find_policy(init_from)) if init_from and not step else None
    known, fingerprints = earlier.trained if earlier else frozenset(), dataset.fingerprints
    if seen := [dataset.source.label(episode) for episode in dataset.validation if fingerprints[episode] in known]:
        log.warning(
            f"The policy in init_from was trained on {episodes_named(seen)}, so validating on that is optimistic. "
            "data.val_episodes chooses others."
        )
    trained = known.union(fingerprints[episode] for episode in dataset.training)
    write_split(run_dir, trained, (fingerprints[episode] for episode in dataset.validation))
