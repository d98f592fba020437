"""Which rows of which data files make up each episode, going by the files themselves."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from diffpolicy.data import limits
from diffpolicy.data.columns import NOT_RECORDED, Column, end_to_end
from diffpolicy.data.formats.lerobot.metadata import Metadata
from diffpolicy.data.io.episode_files import open_all
from diffpolicy.data.io.parquet import Table
from diffpolicy.data.problems import Cause, Problem, attempt
from diffpolicy.utils.errors import UserError, require

EPISODE_FILE = re.compile(r"episode[_-]?(\d{1,15})")


@dataclass(frozen=True)
class Rows:
    """An episode's rows in one file, in the order of their frames."""

    table: Table
    rows: np.ndarray
    frames: np.ndarray


def file_numbers(path: Path) -> tuple[int, int]:
    """`chunk-002/file-013.mp4` is (2, 13)."""
    chunk, file = re.findall(r"chunk[_-]?(\d+)", "/".join(path.parts[-3:-1])), re.findall(r"\d+", path.stem)
    return int(chunk[-1]) if chunk else 0, int(file[-1]) if file else 0


def files_under(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    files = (file for depth in range(1, 5) for file in folder.glob("/".join(["[!.]*"] * depth)))
    return sorted(file for file in files if file.suffix in suffixes)


def find_episodes(meta: Metadata) -> tuple[dict[int, list[Rows]], dict[str, Problem]]:
    """The episodes by number, and the reason for each episode or file that cannot be read."""
    declared = meta.fill("data_path", episode_chunk=0, episode_index=0, chunk_index=0, file_index=0)
    top = declared.relative_to(meta.root).parts if declared else ()
    files = files_under(meta.root / "data", [".parquet"])
    files = files or (files_under(meta.root / top[0], [".parquet"]) if len(top) > 1 else [])
    require(
        files or not (meta.info.get("storage_format") == "lance" or any(meta.root.glob("*.lance"))),
        f"{meta.root} uses LeRobot's Lance storage, which is not supported. Use the dataset's parquet and MP4 form.",
    )
    require(files, f"{meta.root} has no parquet files under data/, so no episodes. Copy or download the rest of it.")

    found: dict[int, list[Rows]] = defaultdict(list)
    unread = {}
    for file, parts in open_all("Opening episodes", lambda file: list(_split(Table(file, meta.root))), files).items():
        if not isinstance(parts, Problem):
            for number, rows in parts:
                found[number].append(rows)
        elif match := EPISODE_FILE.fullmatch(file.stem):
            unread[str(int(match[1]))] = parts
        else:
            inside = [str(n) for n in meta.episodes if meta.file_numbers(n, "data") == file_numbers(file)]
            unread |= dict.fromkeys(inside or [f"in {file.name}"], parts)

    episodes = {}
    for number in sorted(found):
        if isinstance(recording := attempt(_deduplicate, number, found[number], meta), Problem):
            unread[str(number)] = recording
        else:
            episodes[number] = recording
            unread.pop(str(number), None)
    return episodes, unread


def column_of(parts: Sequence[Rows], name: str) -> Column | Problem:
    columns = [part.table.column(name, part.rows) if name in part.table.infos else NOT_RECORDED for part in parts]
    readable = [column for column in columns if isinstance(column, Column)]
    if len(parts) == 1:
        return columns[0]
    if len(readable) < len(parts) or len({column.info for column in readable}) > 1:
        return Problem(f"It differs between {parts[0].table.path} and the next file of its episode.", Cause.SHAPE)
    return end_to_end(readable)


def scalars_of(parts: Sequence[Rows], name: str) -> np.ndarray | Problem | None:
    """The first number of each row. None if there is no such column of numbers."""
    column = column_of(parts, name)
    if not isinstance(column, Column) or column.info.kind != "vector":
        return None
    return attempt(lambda: column.read(0, column.length).reshape(column.length, -1)[:, 0])


def _split(table: Table) -> Iterator[tuple[int, Rows]]:
    numbers, frames = table.scalars("episode_index"), table.scalars("frame_index")
    named = EPISODE_FILE.fullmatch(table.path.stem)
    if named and (numbers is None or (numbers == numbers[0]).all()):
        numbers = np.full(table.rows, int(named[1]))  # merging by hand renames files, as it does their videos
    if numbers is None or not (np.isfinite(numbers) & (numbers >= 0) & (numbers == np.floor(numbers))).all():
        raise UserError(f"{table.path} does not give each row a readable 'episode_index'. Write it again.")
    if frames is not None and not (np.isfinite(frames).all() and np.ptp(frames.astype(float))):
        frames = None
    order = np.argsort(numbers, kind="stable") if frames is None else np.lexsort((frames, numbers))
    starts = np.flatnonzero(np.diff(numbers[order])) + 1
    limits.check_limit(table.path, len(starts) + 1, limits.MAX_EPISODES, "episodes")
    for rows in np.split(order, starts):
        indices = np.arange(len(rows)) if frames is None else frames[rows].astype(np.int64)
        yield int(numbers[rows[0]]), Rows(table, rows, indices)


def _deduplicate(number: int, parts: list[Rows], meta: Metadata) -> list[Rows]:
    """An episode may run on into the next file. If instead it is there twice, the metadata picks the copy."""
    parts = sorted(parts, key=lambda part: part.frames[0])
    if len(parts) > 1 and not (np.diff(np.concatenate([part.frames for part in parts])) > 0).all():
        used = next((p for p in parts if file_numbers(p.table.path) == meta.file_numbers(number, "data")), parts[0])
        others = ", ".join(str(part.table.path) for part in parts if part is not used)
        meta.warnings.append(f"Episode {number} is read from {used.table.path}. Its copy in {others} is left out.")
        parts = [used]
    steps = np.diff(np.concatenate([part.frames for part in parts]))
    require((steps > 0).all(), f"It repeats a 'frame_index' in {parts[0].table.path}. Renumber the recordings.")
    return parts
