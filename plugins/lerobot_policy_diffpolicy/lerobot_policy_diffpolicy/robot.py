"""Matches what LeRobot gives and takes with a policy's keys and joints. `about` is the policy's metadata."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np
import torch

STATE = "observation.state"


class Wiring:
    """By key, for an environment. Once it is fitted to a robot, named columns go by their names."""

    def __init__(self, about: Mapping[str, Any]) -> None:
        self._about = about
        self._joints: dict[str, list[int]] = {}
        """For a policy's key, the columns of the robot's state that make it."""
        self._action_order = list(range(about["action_dim"]))

    def fit(
        self, features: Mapping[str, Any], action_names: Sequence[str], fps: float, renamed: Mapping[str, str]
    ) -> None:
        """Refuse a robot that does not fit. `features` are those of the dataset that it would record."""
        about = self._about
        if about["fps"] and not math.isclose(fps, about["fps"], rel_tol=0.02):
            raise ValueError(f"This policy runs at {about['fps']:g} Hz, not {fps:g}. Pass --fps={about['fps']:g}.")
        for key, description in about["observations"].items():
            source = self._source(key, features)
            if (names := about["columns"].get(key, {}).get("names")) and source in (STATE, None):
                state_names = features.get(STATE, {}).get("names") or []
                self._joints[key] = _positions([renamed.get(name, name) for name in names], state_names, "observes")
            elif description["kind"] != "text":
                _check_shape(key, description["shape"], source and features[source]["shape"], features)
        if names := (about["action_columns"] or {}).get("names"):
            commanded = [renamed.get(name, name) for name in names]
            _positions(commanded, action_names, "commands")
            if rest := [name for name in action_names if name not in commanded]:
                raise ValueError(f"The robot also needs commands for {rest}, and this policy gives only {commanded}.")
            self._action_order = [commanded.index(name) for name in action_names]
        elif len(action_names) != about["action_dim"]:
            raise ValueError(f"This policy gives {about['action_dim']} numbers, and the robot takes {action_names}.")

    def observation(self, batch: Mapping[str, Any], row: int) -> dict[str, Any]:
        """One row of a batch, as an agent takes it."""
        found: dict[str, Any] = {key: batch[key][row].cpu().numpy() for key in self._stored_keys() if key in batch}
        for key, description in self._about["observations"].items():
            if key in self._joints:
                found[key] = batch[STATE][row, self._joints[key]].cpu().numpy().reshape(description["shape"])
            elif description["kind"] == "text":
                found[key] = batch["task"] if isinstance(batch["task"], str) else batch["task"][row]
            elif source := self._source(key, batch):
                found[key] = _as_recorded(batch[source][row], description["kind"])
        return found

    def action(self, action: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(action[self._action_order])

    def _source(self, key: str, offered: Mapping[str, Any]) -> str | None:
        """LeRobot's key for one of the policy's. None if it has none, or if the agent can make it from an alias."""
        kinds = {name: each["kind"] for name, each in self._about["observations"].items()}
        parts, stem = self._about["aliases"].get(key, []), key.replace("/", ".").rpartition(".")[2]
        candidates = [key, f"observation.{key}"]
        if kinds[key] != "vector":
            candidates += [f"observation.images.{stem}", *(part["key"] for part in parts)]
        elif parts and all(part["key"] in offered for part in parts):
            candidates = [key]
        elif list(kinds.values()).count("vector") == 1:
            candidates.append(STATE)
        return next((name for name in candidates if name in offered), None)

    def _stored_keys(self) -> set[str]:
        aliases = self._about["aliases"]
        return {part["key"] for key in aliases if key in self._about["columns"] for part in aliases[key]}


def _positions(wanted: Sequence[str], names: Sequence[str], verb: str) -> list[int]:
    if missing := [name for name in wanted if name not in names]:
        raise ValueError(
            f"This policy {verb} the joints {missing}, which the robot lacks: it has {list(names)}. If only the "
            f'names differ, map them with --policy.rename_joints=\'{{"{missing[0]}": "ROBOTS_NAME"}}\'.'
        )
    return [list(names).index(name) for name in wanted]


def _check_shape(key: str, wanted: Sequence[int], given: Sequence[int] | None, features: Mapping[str, Any]) -> None:
    if not given:
        offered = [name for name in features if name.startswith("observation.")]
        raise ValueError(f"This policy observes '{key}', and the robot gives {offered}. Match them with --rename_map.")
    if tuple(given) != tuple(wanted):
        raise ValueError(f"This policy takes '{key}' as {tuple(wanted)}, and the robot gives {tuple(given)}.")


def _as_recorded(values: torch.Tensor, kind: str) -> np.ndarray:
    """LeRobot puts channels first, and scales pixels to 1. OpenCV undoes that several times faster than NumPy."""
    array = values.cpu().numpy()
    if kind == "image":
        return cv2.merge([cv2.convertScaleAbs(plane, alpha=255) for plane in array])
    return np.moveaxis(array, 0, -1) if kind == "depth" else array
