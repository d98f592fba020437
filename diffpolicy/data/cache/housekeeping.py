"""Keeps the frame cache within its size, and out of the dataset. Files that are in use are never removed."""

import os
import re
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from secrets import token_hex

from filelock import BaseFileLock, FileLock, Timeout

from diffpolicy.utils.errors import require

LIMIT_VARIABLE, DEFAULT_LIMIT_GB = "DIFFPOLICY_CACHE_GB", 100
CACHE_FILE = re.compile(r"frames-[0-9a-f]{24}/[0-9a-f]{24}")
SPARE_DISK_BYTES = 2 << 30
HOLDS, ABOUT = "frames-*/.held-*.txt", ".about"


def limit_bytes() -> int:
    text = os.environ.get(LIMIT_VARIABLE) or str(DEFAULT_LIMIT_GB)
    require(re.fullmatch(r"\d+\.?\d*|\.\d+", text), f"{LIMIT_VARIABLE}={text} is no number of gigabytes.")
    return int(float(text) * 1e9)


def user_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "diffpolicy" / "frames"


def outside(cache_dir: Path | None, datasets: Iterable[Path]) -> Path | None:
    """The default is relative, so it lies in the dataset when training starts from there."""
    is_inside = cache_dir and any(cache_dir.resolve().is_relative_to(path.resolve()) for path in datasets)
    return user_cache_dir() if is_inside else cache_dir


def hold(folder: Path, files: Sequence[Path]) -> BaseFileLock:
    """Mark a folder's files as in use, for as long as the result lives."""
    folder.mkdir(parents=True, exist_ok=True)
    _drop_stale_holds(folder.parent)
    lock = FileLock(folder / f".held-{token_hex(8)}.lock", thread_local=False)
    lock.acquire()
    Path(lock.lock_file).with_suffix(".txt").write_text("\n".join(file.name for file in files))
    for file in files:
        with suppress(OSError):
            os.utime(file)
    return lock


def cached_files(cache_dir: Path) -> dict[Path, os.stat_result]:
    """The least recently used first."""
    found = {}
    for file in cache_dir.glob("frames-*/*"):
        with suppress(FileNotFoundError):  # another process is making room too
            if CACHE_FILE.fullmatch(f"{file.parent.name}/{file.name}"):
                found[file] = file.stat()
    return dict(sorted(found.items(), key=lambda item: item[1].st_mtime_ns))


def unused_files(cache_dir: Path) -> dict[Path, int]:
    """With their sizes, the least recently used first."""
    _drop_stale_holds(cache_dir)
    held = {hold.with_name(name) for hold in cache_dir.glob(HOLDS) for name in hold.read_text().split()}
    return {file: stat.st_size for file, stat in cached_files(cache_dir).items() if file not in held}


def make_room(cache_dir: Path, needed: int) -> None:
    cache_dir.mkdir(parents=True, exist_ok=True)
    past_limit = sum(stat.st_size for stat in cached_files(cache_dir).values()) + needed - limit_bytes()
    past_disk = needed + SPARE_DISK_BYTES - shutil.disk_usage(cache_dir).free
    if not evict(cache_dir, max(past_limit, past_disk)):
        where = f" within {LIMIT_VARIABLE}={limit_bytes() / 1e9:g}" * (past_limit > past_disk)
        raise OSError(f"no room for {needed / 1e9:.1f} GB{where}")


def evict(cache_dir: Path, size: int) -> bool:
    """Free that many bytes, or else remove nothing."""
    unused = unused_files(cache_dir)
    if sum(unused.values()) < size:
        return False
    for file, freed in unused.items():
        if size > 0:
            file.unlink(missing_ok=True)
            size -= freed
    return True


def _drop_stale_holds(cache_dir: Path) -> None:
    """A hold whose lock is free belongs to a process that has ended."""
    for hold in cache_dir.glob(HOLDS):
        with suppress(Timeout, PermissionError):
            with FileLock(hold.with_suffix(".lock"), timeout=0):
                hold.unlink(missing_ok=True)
            hold.with_suffix(".lock").unlink(missing_ok=True)
