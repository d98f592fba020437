"""robomimic's HDF5 layout, which Isaac Lab, MimicGen, RoboCasa and LIBERO write too: `data/demo_<n>/...`.

A LIBERO suite is a folder with such a file for each task, which has its own instruction.
"""

import json
import re
from pathlib import Path
from typing import Any

from diffpolicy.data import limits
from diffpolicy.data.columns import Columns, ColumnSource, Found, episodes_and_unread, text_of
from diffpolicy.data.io import hdf5
from diffpolicy.data.io.episode_files import open_all
from diffpolicy.data.outcomes import failed_episodes
from diffpolicy.data.problems import Problem, attempt
from diffpolicy.data.source import EpisodeSource, frame_rate
from diffpolicy.utils.text import listed

SUCCESSFUL, TASK_FILES = "successful", "[!.]*.hdf5"
ROBOSUITE = 1  # the `type` in its `env_args`
LIBERO_NAME = re.compile(r"([A-Z_]+SCENE\d+_)?(?P<instruction>\w+)_demo")


def recognises(path: Path) -> bool:
    """Also a file that does not open, so that `open_source` says why. A folder must be a suite of several tasks."""
    if not path.is_dir():
        return hdf5.is_hdf5(path) and attempt(hdf5.holds_demos, path) is not False
    files = sorted(path.glob(TASK_FILES))
    verdicts = (attempt(_is_libero, file) for file in files)
    return len(files) > 1 and next((each for each in verdicts if not isinstance(each, Problem)), False)


def open_source(path: Path) -> EpisodeSource:
    if path.is_dir():
        return _open_suite(path)
    found, environment = _read_demos(path)
    source = ColumnSource(
        path, "libero" if _is_libero(path) else "robomimic", *episodes_and_unread(found), _skip_reason
    )
    source.fps = _control_rate(environment)
    # LIBERO's tasks are built on robosuite, which does not have them.
    source.simulator = "robomimic" if _is_robosuite(environment) and source.format == "robomimic" else ""
    for mask, members in _masks(path).items():
        source.add_mask(mask, members)
        if unknown := [member for member in members if member not in found]:
            source.report(f"mask/{mask} names {listed(unknown)}, which the file lacks. The rest of it is used.")
    if failed := failed_episodes(source):
        source.add_mask(SUCCESSFUL, found.keys() - set(map(source.label, failed)))
    if not any(key.startswith("obs") for key in source.keys):
        fix = (
            "With task=robomimic or task=robomimic_image, observations are drawn from its states."
            if source.simulator
            else "Add the observations with the simulator, or learn from its state with data.obs_keys=[states]."
        )
        source.report(f"{path} has no 'obs' group, as a raw simulator recording has none. {fix}")
    return source


def env_args(path: Path) -> dict[str, Any]:
    with hdf5.opened(path) as file:
        return _json(file["data"], "env_args")


def model_file(path: Path, demo: str) -> str:
    """The MuJoCo XML of an episode's scene, if it was kept."""
    with hdf5.opened(path) as file:
        return text_of(hdf5.attributes(file["data"][demo], "model_file").get("model_file"))


def _open_suite(path: Path) -> EpisodeSource:
    found: Found = {}
    rates = set()
    for file, task in open_all("Opening tasks", _read_demos, sorted(path.glob(TASK_FILES))).items():
        if isinstance(task, Problem):
            found[file.stem] = task
            continue
        demos, environment = task
        found |= {f"{file.stem}/{label}": columns for label, columns in demos.items()}
        rates.add(_control_rate(environment))
    source = ColumnSource(path, "libero", *episodes_and_unread(found), _skip_reason)
    source.fps = rates.pop() if len(rates) == 1 else None
    return source


def _read_demos(path: Path) -> tuple[Found, dict[str, Any]]:
    """With the file's `env_args`."""

    def columns_in(demo: Any) -> Columns:
        return hdf5.columns_of(demo, text_of(_json(demo, "ep_meta").get("lang") or sentence))

    with hdf5.opened(path) as file:
        environment = _json(file["data"], "env_args")
        sentence = _libero_instruction(path, _json(file["data"], "problem_info")) or environment.get("lang")
        return hdf5.open_groups(file["data"], columns_in), environment


def _is_libero(path: Path) -> bool:
    """Files that others regenerated have lost LIBERO's attributes, and keep its names."""
    if not hdf5.holds_demos(path):
        return False
    with hdf5.opened(path) as file:
        data = file["data"]
        has_its_names = bool(LIBERO_NAME.fullmatch(path.stem)) and "demo_0/obs/agentview_rgb" in data
        return has_its_names or "bddl_file_name" in data.attrs


def _libero_instruction(path: Path, problem_info: dict[str, Any]) -> str:
    """It is stored in quotes, and sometimes in pieces. Without it, the file is named after it."""
    stated = problem_info.get("language_instruction")
    if sentence := "".join(map(text_of, stated if isinstance(stated, list) else [stated])).strip('"'):
        return sentence
    named = LIBERO_NAME.fullmatch(path.stem)
    return named["instruction"].replace("_", " ") if named and _is_libero(path) else ""


def _is_robosuite(environment: dict[str, Any]) -> bool:
    match environment:
        case {"env_name": str(), "env_kwargs": {"robots": _}}:
            return environment.get("type", environment.get("env_type")) == ROBOSUITE
    return False


def _skip_reason(key: str) -> str:
    if key.startswith("obs/datagen_info/"):
        return "an annotation for generating data"
    return "" if key.split("/")[0] in ("obs", "observation", "observations", "task") else "not under obs/"


def _masks(path: Path) -> dict[str, list[str]]:
    with hdf5.opened(path) as file:
        group, masks = file.get("mask"), {}
        for name in group if isinstance(group, hdf5.h5py().Group) else ():
            if isinstance(members := group.get(name), hdf5.h5py().Dataset) and members.shape:
                limits.check_limit(f"mask/{name} in {path}", members.nbytes, limits.METADATA_BYTES, "bytes")
                masks[text_of(name)] = [text_of(member) or f"demo_{member}" for member in hdf5.values_of(members).flat]
    return masks


def _json(group: Any, attribute: str) -> dict[str, Any]:
    stored = hdf5.attributes(group, attribute).get(attribute)
    try:
        content = json.loads(text_of(stored))
    except ValueError:
        return {}
    return content if isinstance(content, dict) else {}


def _control_rate(environment: dict[str, Any]) -> float | None:
    match environment:
        case {"env_kwargs": {"control_freq": rate}}:
            return frame_rate(rate)
        case {"sim_args": {"dt": float(step), "decimation": int(steps)}} if step * steps > 0:  # Isaac Lab
            return frame_rate(round(1 / (step * steps), 3))
    return None
