"""Brings what earlier releases stored to today's form. Defaults are today's best; what an older file meant is here."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from diffpolicy.robot.detection import GRIPPER_NAME, VELOCITY_NAME
from diffpolicy.robot.spec import ActionColumn, Kind
from diffpolicy.utils.errors import UserError, require

Stored = dict[str, Any]

BEFORE_4 = {
    "policy": {"waypoint_stride": 1, "far_weight": 1.0},
    "data": {"trim_idle": False, "hide_object_state": False, "screen": False, "by_task": False},
    "image": {"shift": 0, "colour_jitter": 0.0, "backgrounds": 0.0},
    "train": {"mixup": False, "frozen_share": 0.0, "ignore_distractors": False},
}
"""What a file of versions 1 to 3 meant by leaving a setting out."""
SHAPE_SECTIONS = {"vectors": "vector", "cameras": "image", "clouds": "point_cloud"}
MAX_JOIN_SECONDS, ASSUMED_FPS = 0.3, 10
ABRUPT_STEP = 0.1  # of a column's range, at 30 Hz: a joint is slower, and a gripper or a velocity faster
GAIN_ERROR = 0.15


def migrate_run_config(config: Stored, version: int) -> Stored:
    with _as_user_errors():
        return _design_to_4(config, config.get("data", {}).get("fps")) if version < 4 and "policy" in config else config


def migrate_policy(config: Stored, version: int) -> Stored:
    if version >= 4:
        return config
    with _as_user_errors():
        config = _gather_observations(config)
        config["robot"] = _robot_of(config)
        if critic := config.pop("critic", None):
            config["sampler"] = {"name": "critic", **critic}
        return _design_to_4(config, config.get("fps"))


def migrate_progress(progress: Stored, trims: bool) -> Stored:
    """Before version 4 of a run's config, the digest also covered which waits were trimmed, so it cannot be matched."""
    parts = progress.get("data_parts")
    return progress | {"data_digest": ""} if trims and parts and "all" not in parts else progress


@contextmanager
def _as_user_errors() -> Iterator[None]:
    """A file is only checked against its schema once it has been migrated."""
    try:
        yield
    except UserError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(f"A stored setting is missing or damaged ({error!r:.200}). Restore the file.") from error


def _design_to_4(config: Stored, fps: float | None) -> Stored:
    """Chunks no longer coast on earlier commands, and slow ones are not sped up."""
    config = {"objectives": {}, **config}
    for section, defaults in BEFORE_4.items():
        if section in config:
            config[section] = defaults | config[section]
    if config["process"]["name"] == "diffusion":
        config["process"] = {"keep_modes": False} | config["process"]
    config["policy"].pop("min_speed", None)
    old = config.get("continuity", {})
    steps = min(old["steps"], round(MAX_JOIN_SECONDS * (fps or ASSUMED_FPS))) if old.get("columns") else 0
    return config | {"continuity": {"steps": steps, "smoothing": old["smoothing"] if steps else 0.0}}


def _gather_observations(config: Stored) -> Stored:
    """Each built-in kind of observation had a section of its own."""
    sections = {name: config.pop(name, {}) for name in (*SHAPE_SECTIONS, "depth_ranges", "texts", "observations")}
    for name, section in sections.items():
        require(isinstance(section, dict), f"{name} must be a mapping.")
    found = {
        key: {"name": kind, "shape": shape}
        for name, kind in SHAPE_SECTIONS.items()
        for key, shape in sections[name].items()
    }
    for key, near_far in sections["depth_ranges"].items():
        found[key] = found.get(key, {}) | {"name": "depth", "near_far": near_far}
    for key, text in sections["texts"].items():
        found[key] = text | {"name": "text"}
    return config | {"observations": found | sections["observations"]}


def _robot_of(config: Stored) -> Stored | None:
    """From version 3's ranges and joined columns. Those took in grippers and velocities, which must not be joined."""
    if not (ranges := config.get("action_columns")):
        return None
    joined, columns = {each["action"]: each for each in config.get("continuity", {}).get("columns", [])}, []
    for number, (low, high, step) in enumerate(zip(ranges["low"], ranges["high"], ranges["max_step"], strict=True)):
        name = ranges["names"][number] if ranges["names"] else f"action[{number}]"
        column = ActionColumn(name=name)
        if old := joined.get(number):
            is_abrupt = step * (config["fps"] or 30) / 30 > ABRUPT_STEP * (high - low) and not old["wrap"]
            is_gripper = is_abrupt or GRIPPER_NAME.search(name)
            kind: Kind = "velocity" if VELOCITY_NAME.search(name) else "gripper" if is_gripper else "position"
            column = ActionColumn(name=name, kind=kind, wrap=old["wrap"], **_joint_of(old, config, low, high))
        columns.append(column.with_limits(low, high, step).model_dump())
    return {"columns": columns}


def _joint_of(old: Stored, config: Stored, low: float, high: float) -> Stored:
    """A gain near 1 was rounded to 1, which made a first command leap. The ranges show the true one."""
    if not old["state"]:
        return {}
    (key, column), gain, offset = old["state"], old["gain"], old["offset"]
    state_low, state_high = (config["columns"][key][end][column] for end in ("low", "high"))
    ratio = (high - low) / ((state_high - state_low) or 1) / abs(gain)
    if abs(ratio - 1) > GAIN_ERROR and not old["wrap"]:
        gain *= ratio
        offset = (low + high - gain * (state_low + state_high)) / 2
    return {"state": old["state"], "lag": old["lag"], "gain": gain, "offset": offset, "tolerance": 0.0}
