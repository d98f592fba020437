"""Creates, locks and reopens run folders."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import datetime
from itertools import count
from pathlib import Path
from shlex import quote
from typing import Any

import yaml
from filelock import FileLock, Timeout

from diffpolicy.training.requeue import MARKER
from diffpolicy.utils.console import warn
from diffpolicy.utils.errors import UserError, require
from diffpolicy.utils.files import check_version, write_text

FORMAT_VERSION = 2
OUTPUTS = Path("outputs")
LEFT_BY_A_FAILED_START = (".lock", MARKER, ".conf", "wandb", "tensorboard")


def check_unused(run_dir: Path) -> None:
    if (run_dir / "config.yaml").exists():
        raise UserError(
            f"{run_dir} already holds a run. Continue it with resume={quote(str(run_dir))}, or choose another run_dir."
        )
    require(
        not run_dir.exists() or (run_dir.is_dir() and all(_is_leftover(path.name) for path in run_dir.iterdir())),
        f"{run_dir} already exists and is not an empty folder. Choose another run_dir.",
    )


def new_folder(parent: Path, name: str) -> Path:
    """Make `parent / name`, numbered if that is taken, even by a process starting at the same moment."""
    parent.mkdir(parents=True, exist_ok=True)
    for number in count(1):
        folder = parent / (name if number == 1 else f"{name}_{number}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder


def dated(name: str) -> str:
    return f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{name}"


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


def write_config(run_dir: Path, config: Mapping[str, Any]) -> None:
    content = {"format_version": FORMAT_VERSION, **config}
    write_text(run_dir / "config.yaml", yaml.safe_dump(content, sort_keys=False, allow_unicode=True))


def read_config(run_dir: Path) -> dict[str, Any]:
    path = run_dir / "config.yaml"
    require(
        path.is_file(),
        f"{run_dir} is not a run folder: it has no config.yaml. Give the folder above checkpoints/.",
    )
    try:
        config = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error
    check_version(path, config.pop("format_version", None) if isinstance(config, dict) else None, FORMAT_VERSION)
    return config


def _is_leftover(name: str) -> bool:
    return name in LEFT_BY_A_FAILED_START or name.startswith(".partial-")
