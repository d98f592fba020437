"""Atomic writes of files and folders, and reads of small files."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path, PureWindowsPath
from tempfile import mkdtemp
from typing import Any

from diffpolicy.utils.errors import UserError, require

OUTPUTS = Path("outputs")
LFS_POINTER = b"version https://git-lfs"
MAX_JSON_BYTES = 16 << 20


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a path beside `target` to write a file or folder to; sync and rename it if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(mkdtemp(prefix=".partial-", dir=target.parent))
    draft = scratch / target.name
    try:
        yield draft
        for path in [*draft.rglob("*"), draft]:
            _sync(path)
        draft.replace(target)
        _sync(target.parent)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def new_folder(parent: Path, name: str) -> Path:
    """Make `parent / name`, numbered if that is taken, even by a process starting at the same time."""
    parent.mkdir(parents=True, exist_ok=True)
    for number in count(1):
        with suppress(FileExistsError):
            (folder := parent / (name if number == 1 else f"{name}_{number}")).mkdir()
            break
    return folder


def new_output_folder(name: str) -> Path:
    return new_folder(OUTPUTS, f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{name}")


def remove_folder(folder: Path) -> None:
    """Rename first, so that an interruption leaves no half-deleted folder under the real name."""
    scratch = Path(mkdtemp(prefix=".partial-", dir=folder.parent))
    folder.rename(scratch / folder.name)
    shutil.rmtree(scratch)


def absolute(location: str | None) -> str | None:
    """Of a path. An address such as hf://owner/name stays as it is."""
    return location if not location or "://" in location else str(Path(location).expanduser().absolute())


def without_folders(name: str) -> str:
    """Of an absolute path, the last part, since the rest would tell the public who trained a policy and where."""
    is_absolute = re.match(r"~?/|\\\\|[A-Za-z]:[\\/]", name)
    return PureWindowsPath(name).name if is_absolute else name  # it splits at either kind of slash


def write_text(path: Path, text: str) -> None:
    with staged(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        require(path.stat().st_size <= MAX_JSON_BYTES, f"it is over {MAX_JSON_BYTES >> 20} MiB")
        content = json.loads(path.read_text(encoding="utf-8-sig"))
        require(isinstance(content, dict), "it holds no settings")
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {error}. Restore it from a copy.") from error
    return content


def starts_with(path: Path, signature: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(signature)) == signature


def check_version(path: Path, version: object, newest: int) -> None:
    if not isinstance(version, int):
        raise UserError(f"{path} has no format_version, so diffpolicy did not write it. Check the path.")
    if version > newest:
        raise UserError(f"{path} has format version {version}; this release reads up to {newest}. Upgrade diffpolicy.")


def _sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
