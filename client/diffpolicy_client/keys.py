"""Finds a policy's keys in an observation as a robot spells it. `about` is the policy's metadata."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

PREFIX = re.compile(r"((observations?|obs|images?)[./])+")
MAX_NESTING = 3


def gather(observation: Mapping[str, Any], about: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the policy's keys that `observation` gives, in any of these ways, the earlier first.

    By its own name. Less a prefix such as `observation.images.`, or in nested maps. Column by column, by their names.
    As the dataset's keys that it is an alias of.
    """
    wanted = about["observations"]
    if all(key in observation and not isinstance(observation[key], Mapping) for key in wanted):
        return {key: observation[key] for key in wanted}
    flat = flatten(observation)
    found = {key: _find(key, flat, about) for key in wanted}
    return {key: values for key, values in found.items() if values is not None}


def flatten(observation: Mapping[str, Any], prefix: str = "", depth: int = MAX_NESTING) -> dict[str, Any]:
    """Each value of a nested map is added, as `images/wrist`."""
    flat = {}
    for key, value in observation.items():
        flat[f"{prefix}{key}"] = value
        if isinstance(value, Mapping) and depth:
            flat.update(flatten(value, f"{prefix}{key}/", depth - 1))
    return flat


def named(action: np.ndarray, about: Mapping[str, Any]) -> dict[str, float]:
    names = (about.get("action_columns") or {}).get("names")
    if not names or len(set(names)) < len(names):
        raise ValueError("This policy's data did not name each column of the action. Use the action by position.")
    return dict(zip(names, np.asarray(action).tolist()))


def _find(key: str, flat: Mapping[str, Any], about: Mapping[str, Any]) -> Any:
    values = _look_up(key, flat, about)
    if values is not None and not isinstance(values, Mapping):
        return values
    columns = about.get("columns", {})
    names = columns.get(key, {}).get("names") or []
    # Loose names cannot tell positions from velocities that are called alike.
    others = {name for other, each in columns.items() if other != key for name in each["names"] or ()}
    joints = values if values is not None else flat if others.isdisjoint(names) else {}
    if len(set(names)) == len(names) and any(name in joints for name in names):
        if missing := [name for name in names if name not in joints]:
            raise ValueError(f"'{key}' lacks the joints {missing}. This policy takes {names}.")
        stacked = _numbers(key, [joints[name] for name in names])
        return np.moveaxis(stacked, 0, -1).reshape(*stacked.shape[1:], *about["observations"][key]["shape"])
    parts = [(part, _look_up(part["key"], flat, about)) for part in about.get("aliases", {}).get(key, ())]
    if parts and all(stored is not None for _, stored in parts):
        return _joined(parts)
    return values


def _look_up(key: str, flat: Mapping[str, Any], about: Mapping[str, Any]) -> Any:
    if key in flat:
        return flat[key]
    others = {_stem(other) for other in about["observations"] if other != key}
    matches = [name for name in flat if _stem(name) == _stem(key)]
    return flat[matches[0]] if len(matches) == 1 and _stem(key) not in others else None


def _stem(key: str) -> str:
    prefix = PREFIX.match(key)
    return key[prefix.end() if prefix else 0 :].replace("/", ".")


def _joined(parts: list[tuple[Mapping[str, Any], Any]]) -> np.ndarray:
    """As `data.aliases` does. Any leading axes are kept."""
    pieces = []
    for part, stored in parts:
        values, shape = _numbers(part["key"], stored), tuple(part["shape"])
        if len(parts) == 1 and (not shape or (part["start"], part["stop"]) == (0, shape[-1])):
            return values
        leading = values.shape[: max(0, values.ndim - len(shape))]
        if values.shape[len(leading) :] != shape:
            raise ValueError(f"'{part['key']}' has shape {values.shape}; one time step of it is {shape}.")
        piece = values[..., part["start"] : part["stop"]] if shape else values
        pieces.append(piece if len(parts) == 1 else piece.reshape(*leading, -1))
    return np.concatenate(pieces, axis=-1)


def _numbers(key: str, values: Any) -> np.ndarray:
    try:
        return np.asarray(values, None if hasattr(values, "dtype") else float)
    except (TypeError, ValueError):
        raise ValueError(f"'{key}' is not an array of numbers.") from None
