"""Checks and copies what a control loop hands to an agent. `about` is the policy's metadata."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from diffpolicy_client.frames import shrink
from diffpolicy_client.keys import gather
from diffpolicy_client.origins import relative
from diffpolicy_client.protocol import ACTION

MAX_READING = 1e30  # drivers give float32's largest value for "no reading"
NO_READING = "holds a NaN, an infinity or a number too large to be a reading."


def copied(observation: Mapping[str, Any], about: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that the policy uses. Drivers often write each frame into the same buffer."""
    expected, found, copies = about["observations"], gather(observation, about), {}
    for key, description in expected.items():
        is_text, shape = description["kind"] == "text", tuple(description["shape"])
        given = found.get(key, observation.get("prompt") if is_text else None)
        if given is None:
            raise ValueError(f"The observation '{key}' is missing. This policy takes {list(expected)}.")
        values = np.asarray(given).copy()
        is_one_channel = description["kind"] in ("depth", "image") and shape[2] == 1
        if (is_one_channel and values.shape in (shape[:2], (1, *shape[:2]))) or {values.shape, shape} == {(), (1,)}:
            values = values.reshape(shape)
        if values.shape != shape:
            raise ValueError(f"'{key}' has shape {values.shape}; one time step of it is {shape}.")
        kinds = "U" if is_text else "biuf"
        if values.dtype.kind not in kinds or (description["kind"] == "image" and values.dtype != np.uint8):
            raise ValueError(f"'{key}' is {values.dtype}; give it as {description['dtype']}.")
        if is_text and (fault := blank_instruction(key, values.item(), description["sentences"])):
            raise ValueError(fault)
        copies[key] = values.item() if is_text else relative(key, values, about)
    return copies


def blank_instruction(key: str, given: str, known: Sequence[str]) -> str:
    """The refusal, if there is one to make."""
    if given.strip() or not known:
        return ""
    return f"'{key}' is empty, and this policy needs an instruction, such as {known[0]!r}. In LeRobot, pass --task."


def missing_reading(observation: Mapping[str, Any], about: Mapping[str, Any]) -> str:
    """The refusal, if there is one to make. Other kinds, such as depth, may have holes."""
    for key, description in about["observations"].items():
        if description["kind"] in ("vector", "point_cloud") and not are_readings(observation[key]):
            return f"'{key}' {NO_READING}"
    return ""


def are_readings(values: np.ndarray) -> bool:
    return bool((np.abs(values, dtype=np.float64) < MAX_READING).all())


def checked_action(name: str, action: Any, about: Mapping[str, Any]) -> np.ndarray:
    """An array, or a map from the columns' names. NaN passes, as a command that is not known."""
    if isinstance(action, Mapping):
        names = (about.get("action_columns") or {}).get("names")
        if not names or not action.keys() >= set(names):
            raise ValueError(f"'{name}' must be an array, or give each of the action's named columns: {names}.")
        action = [action[column] for column in names]
    values = np.array(relative(ACTION, action, about), np.float32)
    if values.shape != (about["action_dim"],) or np.isinf(values).any():
        raise ValueError(f"'{name}' must be {about['action_dim']} finite numbers, and has shape {values.shape}.")
    return values


def shrunk(observation: Mapping[str, Any], about: Mapping[str, Any]) -> dict[str, Any]:
    """With each frame at the size that the policy would give it."""
    sizes = about.get("frame_sizes", {})
    return {key: shrink(values, sizes[key]) if key in sizes else values for key, values in observation.items()}


def stacked(history: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Of text, only the newest."""
    return {
        key: newest if isinstance(newest, str) else np.stack([each[key] for each in history])
        for key, newest in history[-1].items()
    }
