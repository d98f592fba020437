"""HDF5 and NumPy files in no other layout, ALOHA's among them. An episode is a file, a folder or part of a file.

A file is split only where the names of its arrays, or a key that marks the episodes, leave no doubt.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from diffpolicy.data import limits
from diffpolicy.data.clocks import set_rate
from diffpolicy.data.columns import (
    CAMERA_KINDS,
    MAX_SLACK,
    Column,
    Columns,
    ColumnSource,
    Episode,
    Found,
    episodes_and_unread,
    only_columns,
    steps_in,
)
from diffpolicy.data.formats import maniskill, minari, robomimic
from diffpolicy.data.io import hdf5, npz
from diffpolicy.data.io.episode_files import NUMBERED, episode_labels, holds_other_format, natural_order, open_all
from diffpolicy.data.outcomes import SUCCESS
from diffpolicy.data.problems import Cause, Conflict, Problem, ReaderError, attempt
from diffpolicy.data.selection import ACTION_NAMES, actions_by_name
from diffpolicy.data.source import RATE_NAMES, EpisodeSource, frame_rate
from diffpolicy.utils.text import listed

IS_LAST_RESORT = True
BASE_ACTION = "base_action"
MAX_NESTING = 3  # of the groups above an episode's
MAX_STEP_WIDTH = 32  # of an action, if each file turns out to hold one step
SIMULATORS_OWN = re.compile(r"(infos?|env_states?|meta|metadata)/.*")
OBSERVED = re.compile(r"obs(ervations?)?(?![a-z])")
FOOTAGE = ("**/*.mp4", "**/*.avi", "**/*1.jpg", "**/*1.png")  # numbered, unlike a plot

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


def recognises(path: Path) -> bool:
    files = [file for own in _recordings(path).values() for file in own]
    if not files or not hdf5.is_hdf5(files[0]):
        return bool(files)
    for file in files:
        if attempt(hdf5.holds_demos, file) in (True, False):  # it opens
            return not any(other.recognises(file) for other in (maniskill, minari, robomimic))
    return any(NUMBERED.search(file.name) for file in files)  # opening them says what is wrong


def open_source(path: Path) -> EpisodeSource:
    recordings = _recordings(path)
    limits.check_limit(path, len(recordings), limits.MAX_EPISODES, "episodes")
    if is_hdf5 := hdf5.is_hdf5(next(iter(recordings.values()))[0]):
        hdf5.h5py()
    labels = episode_labels(path if path.is_dir() and path not in recordings else path.parent, list(recordings))
    opened = open_all("Opening episodes", partial(_open_recording, recordings), sorted(recordings, key=natural_order))
    found: Found = {}
    rates = {}
    for recording, result in opened.items():
        own, rate = ({"": result}, None) if isinstance(result, Problem) else result
        for label, columns in own.items():
            name = "/".join(filter(None, [labels[recording] if len(recordings) > 1 or not label else "", label]))
            found[name], rates[name] = columns, rate
    episodes, unread = episodes_and_unread(found)
    _refuse_single_steps(next(iter(recordings)), episodes)
    _refuse_time_last(next(iter(recordings)), episodes)

    kinds = {key: each.info.kind for e in episodes for key, each in only_columns(e.columns).items()}
    is_aloha = is_hdf5 and all(list(own[0]) == [""] for own in opened.values() if not isinstance(own, Problem))
    is_aloha = is_aloha and {"action", "observations/qpos"} <= kinds.keys()
    format = "aloha" if is_aloha else "hdf5" if is_hdf5 else "npz"
    source = ColumnSource(path, format, episodes, unread, partial(_skip_reason, kinds if is_hdf5 else {}))
    set_rate(source, {e: rate for e in range(len(source.episode_lengths)) if (rate := rates[source.label(e)])})
    folders = {files[0].parent for files in recordings.values()}
    if len(folders) > 1 and set(CAMERA_KINDS).isdisjoint(kinds.values()) and all(map(_holds_footage, folders)):
        message = f"The videos or images in the folders of {path} are not read, so the policy would have no camera."
        source.problems.append(Conflict(f"{message} Store the frames as arrays, or pass them to diffpolicy.train."))
    if is_hdf5 and source.default_actions and BASE_ACTION in source.keys and BASE_ACTION not in source.gaps:
        source.default_actions.append(BASE_ACTION)
    return source


def _recordings(path: Path) -> dict[Path, list[Path]]:
    """Each file, or each folder whose files go together, with those files."""
    if not path.is_dir():
        return {path: [path]} if hdf5.is_hdf5(path) or path.suffix == ".npz" else {}
    if holds_other_format(path):
        return {}
    for suffixes in (hdf5.SUFFIXES, (".npz",), (".npy",)):
        top, *inner = (
            [file for suffix in suffixes for file in sorted(folder.glob(f"[!.]*{suffix}")) if not file.is_dir()]
            for folder in (path, *sorted(path.glob("[!._]*/")))
        )
        inner = [files for files in inner if files]
        if suffixes == (".npy",):  # each is one key
            return {own[0].parent: own for own in [top, *inner] if actions_by_name([file.stem for file in own])}
        # Files that are numbered alike are episodes, and their folders are datasets.
        are_parts = all(len({re.sub(r"\d", "", file.stem) for file in files}) == len(files) for files in inner)
        if are_parts and len(inner) > 1 >= len(top):
            return {files[0] if len(files) == 1 else files[0].parent: files for files in inner}
        if top:
            return {file: [file] for file in top}
    return {}


def _holds_footage(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in FOOTAGE)


def _open_recording(recordings: Mapping[Path, Sequence[Path]], recording: Path) -> tuple[Found, float | None]:
    """Its episodes, and the frame rate that it states."""
    parts, rate, is_alone = {}, None, len(recordings) == 1
    for file in recordings[recording]:
        if not hdf5.is_hdf5(file):
            parts[file.stem] = npz.columns_in(file)
            continue
        with hdf5.opened(file) as root:
            rate = rate or frame_rate(next(iter(hdf5.attributes(root, *RATE_NAMES).values()), None))
            if file == recording and (found := _grouped_episodes(file, root, is_alone)):
                return found, rate
            parts[file.stem] = hdf5.columns_of(root, opencv_order=True)
            parts[file.stem].pop("compress_len", None)  # a JPEG marks its own end
            is_alone &= "observations/qpos" not in root  # ALOHA's, which is known to be one episode
    columns = _merged(parts)
    for key in RATE_NAMES:
        if isinstance(stated := columns.get(key), Column) and stated.length == 1:
            rate = rate or frame_rate(stated.read(0, 1).flat[0])
            del columns[key]
    episodes = _split_episodes(recording, columns, is_alone)
    return {label: episodes[label] for label in sorted(episodes, key=natural_order)}, rate


def _merged(files: Mapping[str, Columns]) -> Columns:
    """The keys of a folder's files. One that says nothing, or that several have, is named after its file."""
    counts, columns = Counter(key for own in files.values() for key in own), {}
    for stem, own in files.items():
        for key, column in own.items():
            is_telling = len(files) == 1 or (counts[key] == 1 and key != "arr_0")
            columns[key if is_telling else stem if len(own) == 1 else f"{stem}/{key}"] = column
    is_replay_buffer = not actions_by_name(columns) and any(f"data/{name}" in columns for name in ACTION_NAMES)
    return {key.removeprefix("data/"): column for key, column in columns.items()} if is_replay_buffer else columns


def _grouped_episodes(path: Path, root: Any, is_alone: bool) -> Found:
    """Empty unless each episode is a group."""
    names = [] if _holds_action(root) else sorted(_episode_groups(root, MAX_NESTING), key=natural_order)
    if len(names) < 2 and not any(NAMED_EPISODE.fullmatch(name.rpartition("/")[2]) for name in names):
        return {}
    episodes, _ = episodes_and_unread(found := hdf5.open_groups(root, hdf5.columns_of, names))
    if episodes and not _are_episodes(names, (steps_in(each.columns) for each in episodes)):
        if not is_alone:
            return {}
        arrays = {f"{each.label}/{key}": column for each in episodes for key, column in each.columns.items()}
        raise _refusal(path, arrays, "its groups are of one length, so they may be episodes, or parts of one")
    return found


def _episode_groups(group: Any, depth: int) -> Iterator[str]:
    limits.check_limit(group.file.filename, len(group), limits.MAX_EPISODES, "episodes")
    for name in group:
        member = group.get(name)
        is_group = isinstance(member, hdf5.h5py().Group)
        if (NAMED_EPISODE.fullmatch(name) and (is_group or member is None)) or (is_group and _holds_action(member)):
            yield name
        elif is_group and depth and member != group:
            yield from (f"{name}/{inner}" for inner in _episode_groups(member, depth - 1))


def _holds_action(group: Any) -> bool:
    return bool(actions_by_name(list(group)))


def _refuse_single_steps(path: Path, episodes: Sequence[Episode]) -> None:
    """With a file or a group for each step, an action's columns would be taken for time."""
    lengths = {steps_in(each.columns) for each in episodes}
    if len(episodes) < 2 or len(lengths) > 1 or (length := max(lengths)) > MAX_STEP_WIDTH:
        return
    arrays = {key: each for key, each in only_columns(episodes[0].columns).items() if each.length > 1}
    fits = [each.length - length in (0, 1) for each in arrays.values()]
    flat, actions = {key for key, each in arrays.items() if not each.info.shape}, actions_by_name(arrays)
    if actions and flat.issuperset(actions) and (flat == arrays.keys() or not all(fits)):
        raise _refusal(path, arrays, "each of its parts looks like a single step")


def _refuse_time_last(path: Path, episodes: Sequence[Episode]) -> None:
    """As MATLAB stores arrays, or as episodes of one-number actions are stacked."""
    actions = [each.columns[key] for each in episodes for key in actions_by_name(each.columns)]
    if actions and all(isinstance(a, Column) and a.info.shape[:1] > (max(a.length, MAX_STEP_WIDTH),) for a in actions):
        doubt = "its action has more columns than rows, so time may be its second axis"
        raise _refusal(path, episodes[0].columns, doubt)


def _skip_reason(kinds: Mapping[str, str], key: str) -> str:
    """Where some of the keys in `kinds` are called observations, the rest are not, except for the only cameras."""
    if SIMULATORS_OWN.fullmatch(key) or _marks_episodes(key):
        return "not an observation, by its name"
    observed = {kind for name, kind in kinds.items() if OBSERVED.match(name)}
    is_only_camera = kinds.get(key) in CAMERA_KINDS and observed.isdisjoint(CAMERA_KINDS)
    is_observed = not observed or OBSERVED.match(key) or key in ("task", BASE_ACTION) or is_only_camera
    return "" if is_observed else "not under observations/"


def _refusal(path: Path, columns: Mapping[str, object], doubt: str) -> ReaderError:
    arrays = only_columns(columns)
    found = [f"{key} {(arrays[key].length, *arrays[key].info.shape)}" if key in arrays else key for key in columns]
    library, opener = ("h5py", "h5py.File") if path.suffix not in (".npz", ".npy", "") else ("numpy", "numpy.load")
    return ReaderError(
        f"Cannot tell the episodes in {path}: {doubt}. It holds {listed(found)}.\n"
        "Hand them over from Python, as a dict of arrays for each episode, with time first:\n"
        f"    import diffpolicy, {library}\n"
        f"    file = {opener}({str(path)!r})\n"
        "    episodes = [{'state': file[STATE][a:b], 'action': file[ACTION][a:b]} for a, b in EPISODE_BOUNDS]\n"
        "    diffpolicy.train(episodes)"
    )


def _split_episodes(path: Path, columns: Columns, is_alone: bool) -> dict[str, Columns]:
    """By label; just "" if it is one episode. That takes more evidence of a file that `is_alone` in its dataset."""
    arrays = {key: each for key, each in only_columns(columns).items() if each.info.kind != "text"}
    if named := _by_name(path, columns, arrays, is_alone):
        return named
    actions = [arrays[key] for key in actions_by_name(arrays)]
    if any(len(each.info.shape) > 1 and each.info.shape[0] > MAX_ACTION_ROWS for each in actions):
        raise _refusal(path, columns, "its action has an axis too many, which may be episodes or a chunk of steps")
    has_wide_flag = any(_marks_episodes(key) is LAST and math.prod(each.info.shape) > 1 for key, each in arrays.items())
    if has_wide_flag and any(len(each.info.shape) > 1 for each in actions):
        raise _refusal(path, columns, "it seems to hold several environments side by side")
    total = steps_in(arrays)
    starts = sorted({0, *(int(row) for row in _starts(path, arrays, total, is_alone) if 0 < row < total)})
    limits.check_limit(path, len(starts), limits.MAX_EPISODES, "episodes")
    if len(starts) > 1:
        spans = pairwise([*starts, total])
        return {str(n): _rows(columns, n, range(*rows), len(starts), total) for n, rows in enumerate(spans)}
    for key, each in arrays.items() if is_alone else ():
        may_be_index = not actions or (each.info.dtype.kind in "iu" and math.prod(each.info.shape) <= 2)
        if may_be_index and each.length > 1 and abs(each.length - total) > MAX_SLACK and not SUCCESS.fullmatch(key):
            raise _refusal(path, columns, f"'{key}' has {each.length} rows for {total} steps, and may mark episodes")
    if is_alone and not ONE_EPISODE.fullmatch(path.stem) and len(resets := _resets(arrays, total)) > 1:
        raise _refusal(path, columns, f"nothing marks them, and most values leap at the rows {listed(resets)}")
    return {"": columns}


def _marks_episodes(key: str) -> re.Pattern[str] | None:
    """The pattern of its name, if it is that of a key which tells where episodes begin or end."""
    name = key.rpartition("/")[2].lower()
    return next((each for each in (ENDS, LENGTHS, NUMBERS, FIRST, LAST, CLOCK) if each.fullmatch(name)), None)


def _are_episodes(labels: Iterable[str], lengths: Iterable[int]) -> bool:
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
    if not is_beside and not is_by_joint and _are_episodes(found, lengths):
        return found
    if is_alone or any(map(NAMED_EPISODE.fullmatch, found)):
        raise _refusal(path, columns, f"{listed(list(found))} may be episodes, or parts of one")
    return {}


def _starts(path: Path, arrays: Mapping[str, Column], total: int, is_alone: bool) -> Iterator[int]:
    """The rows at which any key says that an episode begins."""
    for key, column in arrays.items():
        pattern = _marks_episodes(key)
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
                raise _refusal(path, arrays, f"'{key}' does not add up to its {total} steps")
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
        if is_readable and column.info.kind == "vector" and not _marks_episodes(key):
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
