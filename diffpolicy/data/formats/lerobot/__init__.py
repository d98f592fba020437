"""LeRobot v2.0, v2.1 and v3.0: parquet rows, with cameras as videos or as images in the rows."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from diffpolicy.data.columns import NOT_RECORDED, Column, Columns, ColumnSource, Episode, sentence_column
from diffpolicy.data.formats.lerobot.cameras import metres_per_unit, video_columns
from diffpolicy.data.formats.lerobot.metadata import Metadata, as_int
from diffpolicy.data.formats.lerobot.rows import Rows, column_of, find_episodes, scalars_of
from diffpolicy.data.io.parquet import pyarrow
from diffpolicy.data.keys import TEXT, KeyInfo
from diffpolicy.data.problems import Cause, Problem
from diffpolicy.data.source import EpisodeSource, fitting_names
from diffpolicy.utils.text import episodes_named

OBSERVED = re.compile(r"observations?[._/].*|task|states?([._/].*)?|(.*[._/])?(images?|depth)([._/].*)?")
UNKNOWN_TASK = Problem("Its 'task_index' is not in the list of tasks under meta/. Add it there.", Cause.METADATA)


def recognises(path: Path) -> bool:
    return (path / "meta/info.json").exists() or any(path.glob("data/chunk-*/*.parquet"))


def open_source(path: Path) -> EpisodeSource:
    pyarrow()
    meta = Metadata(path)
    rows, unread = find_episodes(meta)
    tables = {part.table for parts in rows.values() for part in parts}
    stored = [(key, info) for table in tables for key, info in table.infos.items() if isinstance(info, KeyInfo)]
    videos = video_columns(meta, rows, embedded={key for key, info in stored if info.kind in ("image", "depth")})
    episodes = [
        Episode(str(number), _columns(meta, number, parts) | {key: videos[key][number] for key in videos})
        for number, parts in rows.items()
    ]
    uses_prefix = any(key.startswith("observation") for key, _ in stored)
    declared = [column for key in videos if key in meta.features for column in videos[key].values()]
    has_declared_video = any(isinstance(column, Column) for column in declared)

    def skip_reason(key: str) -> str:
        if key in videos:
            return "not declared in meta/info.json" if has_declared_video and key not in meta.features else ""
        if key.startswith("annotation") or (uses_prefix and not OBSERVED.fullmatch(key)):
            return "not an observation, by its name"
        return ""

    source = ColumnSource(path, f"lerobot {meta.version}".strip(), episodes, unread, skip_reason)
    source.fps = meta.fps
    for name, span in meta.splits().items():
        source.add_mask(name, (str(number) for number in rows if number in span))
    vectors = [key for key, info in source.keys.items() if info.kind == "vector"]
    source.columns = fitting_names({key: meta.names(key) for key in vectors}, source.keys)
    for key, info in source.keys.items():
        if info.kind == "depth":
            source.keys[key] = replace(info, metres=metres_per_unit(meta.video_settings(key)))
    for message in (*meta.warnings, *_disagreements(meta, source, rows)):
        source.report(message, Cause.METADATA)
    return source


def _columns(meta: Metadata, number: int, parts: Sequence[Rows]) -> Columns:
    columns: Columns = dict.fromkeys(meta.features, NOT_RECORDED)
    for key in parts[0].table.infos:
        column = column_of(parts, key)
        columns[key] = _reshaped(column, meta.shape(key)) if isinstance(column, Column) else column
    if not isinstance(columns.get("task"), Column) and (task := _task(meta, number, parts, columns)):
        columns["task"] = task
    # A declared name for the action that holds nothing must not hide the one that does.
    return {key: column for key, column in columns.items() if column != NOT_RECORDED or not key.startswith("action")}


def _reshaped(column: Column, declared: tuple[int, ...]) -> Column:
    """Parquet keeps one number as a scalar, and some writers flatten matrices."""
    stored = column.info.shape
    is_flattened = len(stored) < len(declared) and math.prod(stored) == math.prod(declared)
    if not is_flattened or column.info.dtype.kind not in "biuf":
        return column
    info = KeyInfo(declared, column.info.dtype)
    return column.map(lambda values: values.reshape(-1, *declared) if values.shape[1:] == stored else values, info)


def _task(meta: Metadata, number: int, parts: Sequence[Rows], beside: Mapping[str, object]) -> Column | Problem | None:
    """Each row's sentence by its `task_index`, or else the first that the episode lists."""
    indices = scalars_of(parts, "task_index") if meta.tasks else None
    if isinstance(indices, Problem):
        return indices
    if indices is not None:
        distinct, choice = np.unique(indices, return_inverse=True)
        if all(as_int(index) in meta.tasks for index in distinct.tolist()):
            sentences = np.array([meta.tasks[as_int(index)] for index in distinct.tolist()])
            return Column(TEXT, len(choice), lambda start, stop: sentences[choice[start:stop]])
    match meta.episodes.get(number, {}).get("tasks"):
        case [str(sentence), *_] | str(sentence):
            return sentence_column(sentence, beside)
    return UNKNOWN_TASK if meta.tasks else None


def _disagreements(meta: Metadata, source: ColumnSource, rows: Mapping[int, Sequence[Rows]]) -> Iterator[str]:
    missing = [number for number in sorted(meta.episodes) if number not in rows and str(number) not in source.unread]
    totals = [as_int(meta.info.get(name)) for name in ("total_episodes", "total_frames")]
    counted = [len(source.episode_lengths), sum(source.episode_lengths)]
    if missing:
        yield (
            f"{len(missing)} of the {len(meta.episodes)} episodes that meta/ lists are missing from data/ "
            f"({episodes_named(missing)}), as after a partial download. Download them, or go on with the "
            f"{counted[0]} here."
        )
    elif not source.unread and None not in totals and totals != counted:
        yield (
            f"meta/info.json says {totals[0]} episodes and {totals[1]} frames, but the files hold {counted[0]} and "
            f"{counted[1]}, which are used. If you expected more, download the rest."
        )
    frames = {number: np.concatenate([part.frames for part in parts]) for number, parts in rows.items()}
    if uneven := [n for n in rows if as_int(meta.episodes.get(n, {}).get("length")) not in (None, len(frames[n]))]:
        yield f"The length that meta/ lists is wrong for {episodes_named(uneven)}. The rows are used as found."
    if skipping := [number for number in rows if (np.diff(frames[number]) > 1).any()]:
        yield (
            f"'frame_index' skips frames in {episodes_named(skipping)}, so the motion may jump there. "
            "data.exclude can leave them out."
        )
