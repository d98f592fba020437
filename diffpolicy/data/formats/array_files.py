"""HDF5 and NumPy files in no other layout, ALOHA's among them. An episode is a file, a folder or part of a file."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from diffpolicy.data import limits
from diffpolicy.data.clocks import set_rate
from diffpolicy.data.columns import CAMERA_KINDS, Column, ColumnSource, Episode
from diffpolicy.data.formats import maniskill, minari, robomimic
from diffpolicy.data.io import hdf5, npz
from diffpolicy.data.io.episode_files import NUMBERED, episode_labels, holds_other_format, natural_order, open_all
from diffpolicy.data.io.layouts import (
    NAMED_EPISODE,
    Columns,
    are_episodes,
    marks_episodes,
    refusal,
    split_episodes,
    steps_in,
)
from diffpolicy.data.problems import Conflict, Problem, attempt
from diffpolicy.data.selection import ACTION_NAMES, actions_by_name
from diffpolicy.data.source import RATE_NAMES, EpisodeSource, frame_rate

IS_LAST_RESORT = True
BASE_ACTION = "base_action"
MAX_NESTING = 3  # of the groups above an episode's
MAX_STEP_WIDTH = 32  # of an action, if each file turns out to hold one step
SIMULATORS_OWN = re.compile(r"(infos?|env_states?|meta|metadata)/.*")
OBSERVED = re.compile(r"obs(ervations?)?(?![a-z])")
FOOTAGE = ("**/*.mp4", "**/*.avi", "**/*1.jpg", "**/*1.png")  # numbered, unlike a plot

Found = dict[str, Columns | Problem]
"""By label."""


def recognises(path: Path) -> bool:
    files = [file for own in _units(path).values() for file in own]
    if not files or not hdf5.is_hdf5(files[0]):
        return bool(files)
    for file in files:
        if attempt(hdf5.holds_demos, file) in (True, False):  # it opens
            return not any(other.recognises(file) for other in (maniskill, minari, robomimic))
    return any(NUMBERED.search(file.name) for file in files)  # opening them says what is wrong


def open_source(path: Path) -> EpisodeSource:
    units = _units(path)
    limits.check_limit(path, len(units), limits.MAX_EPISODES, "episodes")
    if is_hdf5 := hdf5.is_hdf5(next(iter(units.values()))[0]):
        hdf5.h5py()
    labels = episode_labels(path if path.is_dir() and path not in units else path.parent, list(units))
    opened = open_all("Opening episodes", partial(_open_unit, units), sorted(units, key=natural_order))
    found: Found = {}
    rates = {}
    for unit, result in opened.items():
        own, rate = ({"": result}, None) if isinstance(result, Problem) else result
        for label, columns in own.items():
            name = "/".join(filter(None, [labels[unit] if len(units) > 1 or not label else "", label]))
            found[name], rates[name] = columns, rate
    episodes = [Episode(label, columns) for label, columns in found.items() if not isinstance(columns, Problem)]
    _refuse_single_steps(next(iter(units)), episodes)
    _refuse_time_last(next(iter(units)), episodes)

    kinds = {key: each.info.kind for e in episodes for key, each in e.columns.items() if isinstance(each, Column)}
    is_aloha = is_hdf5 and all(list(own[0]) == [""] for own in opened.values() if not isinstance(own, Problem))
    is_aloha = is_aloha and {"action", "observations/qpos"} <= kinds.keys()
    unread = {label: problem for label, problem in found.items() if isinstance(problem, Problem)}
    format = "aloha" if is_aloha else "hdf5" if is_hdf5 else "npz"
    source = ColumnSource(path, format, episodes, unread, partial(_skip_reason, kinds if is_hdf5 else {}))
    set_rate(source, {e: rate for e in range(len(source.episode_lengths)) if (rate := rates[source.label(e)])})
    folders = {files[0].parent for files in units.values()}
    if len(folders) > 1 and set(CAMERA_KINDS).isdisjoint(kinds.values()) and all(map(_holds_footage, folders)):
        message = f"The videos or images in the folders of {path} are not read, so the policy would have no camera."
        source.problems.append(Conflict(f"{message} Store the frames as arrays, or pass them to diffpolicy.train."))
    if is_hdf5 and source.default_actions and BASE_ACTION in source.keys and BASE_ACTION not in source.gaps:
        source.default_actions.append(BASE_ACTION)
    return source


def _units(path: Path) -> dict[Path, list[Path]]:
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


def _open_unit(units: Mapping[Path, Sequence[Path]], unit: Path) -> tuple[Found, float | None]:
    """Its episodes, and the frame rate that it states."""
    parts, rate, is_alone = {}, None, len(units) == 1
    for file in units[unit]:
        if not hdf5.is_hdf5(file):
            parts[file.stem] = npz.columns_in(file)
            continue
        with hdf5.opened(file) as root:
            rate = rate or frame_rate(next(iter(hdf5.attributes(root, *RATE_NAMES).values()), None))
            if file == unit and (found := _grouped_episodes(file, root, is_alone)):
                return found, rate
            parts[file.stem] = hdf5.columns_of(root, opencv_order=True)
            parts[file.stem].pop("compress_len", None)  # a JPEG marks its own end
            is_alone &= "observations/qpos" not in root  # ALOHA's, which is known to be one episode
    columns = _merged(parts)
    for key in RATE_NAMES:
        if isinstance(stated := columns.get(key), Column) and stated.length == 1:
            rate = rate or frame_rate(stated.read(0, 1).flat[0])
            del columns[key]
    episodes = split_episodes(unit, columns, is_alone)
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
    episodes, unread = hdf5.open_episodes(root, lambda label, group: hdf5.columns_of(group), names)
    if episodes and not are_episodes(names, (steps_in(each.columns) for each in episodes)):
        if not is_alone:
            return {}
        arrays = {f"{each.label}/{key}": column for each in episodes for key, column in each.columns.items()}
        raise refusal(path, arrays, "its groups are of one length, so they may be episodes, or parts of one")
    return {each.label: each.columns for each in episodes} | unread  # type: ignore[return-value]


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
    arrays = {key: each for key, each in episodes[0].columns.items() if isinstance(each, Column) and each.length > 1}
    fits = [each.length - length in (0, 1) for each in arrays.values()]
    is_flat = [not each.info.shape for each in arrays.values()]
    if (
        (actions := actions_by_name(arrays))
        and not any(arrays[key].info.shape for key in actions)
        and (all(is_flat) or not all(fits))
    ):
        raise refusal(path, arrays, "each of its parts looks like a single step")


def _refuse_time_last(path: Path, episodes: Sequence[Episode]) -> None:
    """As MATLAB stores arrays, or as episodes of one-number actions are stacked."""
    actions = [each.columns[key] for each in episodes for key in actions_by_name(each.columns)]
    if actions and all(isinstance(a, Column) and a.info.shape[:1] > (max(a.length, MAX_STEP_WIDTH),) for a in actions):
        raise refusal(
            path, episodes[0].columns, "its action has more columns than rows, so time may be its second axis"
        )


def _skip_reason(kinds: Mapping[str, str], key: str) -> str:
    """Where some of the keys in `kinds` are called observations, the rest are not, except for the only cameras."""
    if SIMULATORS_OWN.fullmatch(key) or marks_episodes(key):
        return "not an observation, by its name"
    observed = {kind for name, kind in kinds.items() if OBSERVED.match(name)}
    is_only_camera = kinds.get(key) in CAMERA_KINDS and observed.isdisjoint(CAMERA_KINDS)
    is_observed = not observed or OBSERVED.match(key) or key in ("task", BASE_ACTION) or is_only_camera
    return "" if is_observed else "not under observations/"
