"""The largest data that is read. Sizes are checked as a file declares them, before anything is allocated."""

import math
from pathlib import Path
from zipfile import ZipInfo

from diffpolicy.data.keys import KeyInfo
from diffpolicy.data.problems import Cause, DataError

MAX_EPISODES = 1_000_000
MAX_FRAMES = 50_000_000
MAX_EPISODE_FRAMES = 5_000_000
MAX_TABLE_ROWS = 20_000_000
MAX_REPEATED_WINDOWS = 20_000_000
MAX_KEYS = 2_000
MAX_COLUMNS = 100_000  # of a message
FRAME_BYTES = 256 << 20
BLOCK_BYTES = 2 << 30
"""Whatever is decompressed in one piece: a chunk, a zip member, one episode of a vector."""
METADATA_BYTES = 256 << 20
VECTOR_BYTES = 16 << 30
LARGE_MEMBER_BYTES = 128 << 20
MAX_EXPANSION = 100
MAX_VALUES_PER_BYTE = 1_000


def check_limit(subject: object, amount: int, limit: int, unit: str, fix: str = "") -> None:
    if amount > limit:
        fix = fix or "Unless the file is damaged, store the data in smaller pieces."
        raise DataError(f"{subject} has {amount:,} {unit}, past the limit of {limit:,}. {fix}", Cause.TOO_LARGE)


def frame_bytes(info: KeyInfo) -> int:
    return math.prod(info.shape) * info.dtype.itemsize


def check_array(subject: object, episode_frames: int, info: KeyInfo) -> None:
    check_limit(subject, episode_frames, MAX_EPISODE_FRAMES, "frames in one episode")
    check_limit(subject, frame_bytes(info), FRAME_BYTES, "bytes in one frame")
    if info.kind in ("vector", "text"):  # these are read an episode at a time
        check_limit(subject, episode_frames * frame_bytes(info), BLOCK_BYTES, "bytes in one episode")


def check_list_column(subject: object, values: int, plausible: int) -> None:
    """Parquet declares no list's width, and stores a billion zeros in a few bytes."""
    check_limit(subject, values, max(FRAME_BYTES // 8, plausible), "numbers in a row group")


def check_member(archive: Path, member: ZipInfo, fix: str) -> None:
    check_expansion(f"{member.filename} in {archive}", member.file_size, member.compress_size, fix)


def check_expansion(subject: object, size: int, stored_bytes: int, fix: str) -> None:
    """A small block may expand any amount; a large one, as much as real data does."""
    limit = min(BLOCK_BYTES, max(LARGE_MEMBER_BYTES, MAX_EXPANSION * stored_bytes))
    check_limit(subject, size, limit, "bytes once expanded", fix)
