"""Files and folders that appear whole or not at all."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from diffpolicy.utils.errors import UserError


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


def remove_folder(folder: Path) -> None:
    """Rename first, so that an interruption leaves no half-deleted folder under the real name."""
    scratch = Path(mkdtemp(prefix=".partial-", dir=folder.parent))
    folder.rename(scratch / folder.name)
    shutil.rmtree(scratch)


def write_text(path: Path, text: str) -> None:
    with staged(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def read_versioned_json(path: Path, newest_version: int) -> dict[str, Any]:
    """Read one of our own files, less its `format_version`, refusing one from a later release."""
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}. Restore it from a copy.") from error
    version = content.pop("format_version", None) if isinstance(content, dict) else None
    check_version(path, version, newest_version)
    return content


def check_version(path: Path, version: object, newest_version: int) -> None:
    if not isinstance(version, int):
        raise UserError(f"{path} has no format_version, so diffpolicy did not write it. Check the path.")
    if version > newest_version:
        raise UserError(
            f"{path} has format version {version}; this release reads up to {newest_version}. Upgrade diffpolicy."
        )


def _sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
