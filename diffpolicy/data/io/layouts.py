"""Finds the episodes among a file's arrays, where their names or a key that marks them leave no doubt."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import mode

import numpy as np

from diffpolicy.data import limits
from diffpolicy.data.columns import MAX_SLACK, Column
from diffpolicy.data.outcomes import SUCCESS
from diffpolicy.data.problems import Cause, Problem, ReaderError
from diffpolicy.data.selection import actions_by_name
from diffpolicy.utils.text import listed

Columns = dict[str, Column | Problem]

EPISODE = r"(?:episode|ep|demo|traj|trajectory|rollout|trial|run|seq)"
NAMED_EPISODE = re.compile(rf"{EPISODE}[_-]?\d[\d_-]*", re.IGNORECASE)
LABEL = re.compile(rf"(?<![^/_])({EPISODE}[_-]?\d+|\d+)(?![^/_])", re.IGNORECASE)
ONE_EPISODE = re.compile(rf"(?!run|seq){NAMED_EPISODE.pattern}", re.IGNORECASE)
ENDS = re.compile(rf"{EPISODE}_ends?")
LENGTHS = re.compile(rf"{EPISODE}_?len(gth)?s?")
NUMBERS = re.compile(rf"{EPISODE}(_?(index|idx|ids?|num|number|no))?")
FIRST = re.compile(rf"is_first|new_{EPISODE}|{EPISODE}_starts?")
LAST = re.compile(r"terminals?|timeouts?|dones?|terminated|truncated|terminations|truncations|is_last|is_terminal")
CLOCK = re.compile(r"timestamps?|time|t|steps?|timesteps?|frame_index")
MAX_ACTION_ROWS = 4  # of one step's action, as for two arms or a pose matrix
LEAP, USUAL_STEP = 10, 0.9  # times that quantile of a column's steps


def refusal(path: Path, columns: Mapping[str, object], doubt: str) -> ReaderError:
    found = [
        f"{key} {(each.length, *each.info.shape)}" if isinstance(each, Column) else key for key, each in columns.items()
    ]
    library, opener = ("h5py", "h5py.File") if path.suffix not in (".npz", ".npy", "") else ("numpy", "numpy.load")
    return ReaderError(
        f"Cannot tell the episodes in {path}: {doubt}. It holds {listed(found)}.\n"
        "Hand them over from Python, as a dict of arrays for each episode, with time first:\n"
        f"    import diffpolicy, {library}\n"
        f"    file = {opener}({str(path)!r})\n"
        "    episodes = [{'state': file[STATE][a:b], 'action': file[ACTION][a:b]} for a, b in EPISODE_BOUNDS]\n"
        "    diffpolicy.train(episodes)"
    )


def split_episodes(path: Path, columns: Columns, is_alone: bool) -> dict[str, Columns]:
    """By label; just "" if it is one episode. That takes more evidence of a file that `is_alone` in its dataset."""
    arrays = {key: each for key, each in columns.items() if isinstance(each, Column) and each.info.kind != "text"}
    if named := _by_name(path, columns, arrays, is_alone):
        return named
    actions = [arrays[key] for key in actions_by_name(arrays)]
    if any(len(each.info.shape) > 1 and each.info.shape[0] > MAX_ACTION_ROWS for each in actions):
        raise refusal(path, columns, "its action has an axis too many, which may be episodes or a chunk of steps")
    if any(marks_episodes(key) is LAST and math.prod(each.info.shape) > 1 for key, each in arrays.items()) and any(
        len(each.info.shape) > 1 for each in actions
    ):
        raise refusal(path, columns, "it seems to hold several environments side by side")
    total = steps_in(arrays)
    starts = sorted({0, *(int(row) for row in _starts(path, arrays, total, is_alone) if 0 < row < total)})
    limits.check_limit(path, len(starts), limits.MAX_EPISODES, "episodes")
    if len(starts) > 1:
        return {
            str(n): _rows(columns, n, range(*rows), len(starts), total)
            for n, rows in enumerate(pairwise([*starts, total]))
        }
    for key, each in arrays.items() if is_alone else ():
        may_be_index = not actions or (each.info.dtype.kind in "iu" and math.prod(each.info.shape) <= 2)
        if may_be_index and each.length > 1 and abs(each.length - total) > MAX_SLACK and not SUCCESS.fullmatch(key):
            raise refusal(path, columns, f"'{key}' has {each.length} rows for {total} steps, and may mark episodes")
    if is_alone and not ONE_EPISODE.fullmatch(path.stem) and len(resets := _resets(arrays, total)) > 1:
        raise refusal(path, columns, f"nothing marks them, and most values leap at the rows {listed(resets)}")
    return {"": columns}


def marks_episodes(key: str) -> re.Pattern[str] | None:
    """The pattern of its name, if it is that of a key which tells where episodes begin or end."""
    name = key.rpartition("/")[2].lower()
    return next((each for each in (ENDS, LENGTHS, NUMBERS, FIRST, LAST, CLOCK) if each.fullmatch(name)), None)


def steps_in(columns: Mapping[str, object]) -> int:
    lengths = {key: each.length for key, each in columns.items() if isinstance(each, Column)}
    return mode([lengths[key] for key in actions_by_name(lengths) or lengths] or [0])


def are_episodes(labels: Iterable[str], lengths: Iterable[int]) -> bool:
    """And not two arms or robots, recorded side by side."""
    names = [label.rpartition("/")[2] for label in labels]
    are_numbered = len(names) > 2 and all(re.search(r"\d", name) for name in names)
    return all(map(NAMED_EPISODE.fullmatch, names)) or are_numbered or np.ptp(list(lengths)) > 1


def _by_name(path: Path, columns: Columns, arrays: Mapping[str, Column], is_alone: bool) -> dict[str, Columns]:
    """As in `actions/demo_3` or `ep3_actions`. Empty if the numbers in the names are of joints or cameras."""
    for side in (0, -1):
        found: dict[str, Columns] = defaultdict(dict)
        for key, column in columns.items():
            if matches := list(LABEL.finditer(key)):
                start, end = matches[side].span()
                found[matches[side][0]][key[: start - 1] + key[end:] if start else key[end + 1 :]] = column
        if len(found) > 1 and all(actions_by_name(each) for each in found.values()):
            break
    else:
        return {}
    lengths = [steps_in(each) for each in found.values()]
    is_beside = any(not LABEL.search(key) and each.length in lengths for key, each in arrays.items())
    is_by_joint = len(set(lengths)) == 1 and not any(each.info.shape for each in arrays.values())
    if not is_beside and not is_by_joint and are_episodes(found, lengths):
        return found
    if is_alone or any(map(NAMED_EPISODE.fullmatch, found)):
        raise refusal(path, columns, f"{listed(list(found))} may be episodes, or parts of one")
    return {}


def _starts(path: Path, arrays: Mapping[str, Column], total: int, is_alone: bool) -> Iterator[int]:
    """The rows at which any key says that an episode begins."""
    for key, column in arrays.items():
        pattern = marks_episodes(key)
        if not pattern or not column.info.is_numeric or math.prod(column.info.shape) != 1 or not column.length:
            continue
        limits.check_limit(f"'{key}' in {path}", column.length, limits.MAX_FRAMES, "rows")
        values = column.read(0, column.length).ravel().astype(float)
        if column.length == total:
            # Within one episode, a flag may flicker and a clock be set back.
            is_weak = (pattern is CLOCK and not is_alone) or (pattern is LAST and ONE_EPISODE.fullmatch(path.stem))
            yield from () if is_weak else _marked_rows(pattern, values)
        elif pattern in (ENDS, LENGTHS, FIRST):
            bounds = {ENDS: values, LENGTHS: values.cumsum(), FIRST: np.append(values[1:], total)}[pattern]
            if len(bounds) > 1 and (bounds[-1] != total or not (np.diff(bounds, prepend=0) > 0).all()):
                raise refusal(path, arrays, f"'{key}' does not add up to its {total} steps")
            yield from bounds[:-1]


def _marked_rows(pattern: re.Pattern[str], values: np.ndarray) -> np.ndarray:
    changes = np.diff(values)
    if pattern is NUMBERS:
        is_counter = 2 * np.count_nonzero(changes) > len(changes)  # as a message's `seq` is
        return np.empty(0) if is_counter else np.flatnonzero(changes) + 1
    if pattern is CLOCK:
        return np.flatnonzero((changes < 0) & (values[1:] <= values[0])) + 1
    edges = np.flatnonzero(np.diff(values > 0, prepend=False, append=False)).reshape(-1, 2)
    # A flag that stays set for a while tells of success, which can come and go within an episode.
    is_pulse = len(edges) and np.median(np.diff(edges)) == 1
    return edges[:, int(pattern is not FIRST)] if is_pulse and pattern is not LENGTHS else np.empty(0)


def _resets(arrays: Mapping[str, Column], total: int) -> list[int]:
    """The rows at which most observed numbers leap, as from one episode's end to the next one's start."""
    leaps, moving = np.zeros(max(total - 1, 0), int), 0
    for key in arrays.keys() - actions_by_name(arrays) if total > 2 else ():
        column = arrays[key]
        is_readable = total * limits.frame_bytes(column.info) <= limits.BLOCK_BYTES and column.length >= total
        if is_readable and column.info.kind == "vector" and not marks_episodes(key):
            with np.errstate(invalid="ignore"):
                steps = np.abs(np.diff(column.read(0, total).reshape(total, -1).astype(float), axis=0))
                usual = np.quantile(steps, USUAL_STEP, axis=0)
            leaps, moving = leaps + ((steps > LEAP * usual) & (usual > 0)).sum(1), moving + (usual > 0).sum()
    return (np.flatnonzero(2 * leaps > moving) + 1).tolist()


def _rows(columns: Columns, number: int, rows: range, episodes: int, total: int) -> Columns:
    own: Columns = {}
    for key, column in columns.items():
        if isinstance(column, Problem):
            own[key] = column
        elif column.length in (total, total + 1):
            own[key] = replace(column.take(np.array(rows)), location=(column.location, rows.start))
        elif SUCCESS.fullmatch(key) and column.length == episodes:
            own[key] = column.take(np.array([number]))
        elif column.length > total / 2:
            own[key] = Problem(f"It has {column.length} rows for {total} actions in all.", Cause.MISALIGNED)
    return own
