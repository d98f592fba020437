"""LeRobot's depth videos hold 12-bit codes, evenly spaced in depth or in its logarithm. A robot sends the depth."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from hashlib import sha256
from typing import Any

import numpy as np

from diffpolicy.data.columns import Column
from diffpolicy.data.keys import KeyInfo
from diffpolicy.data.problems import Cause, Problem

CODES = 4096
NO_SCALE = "Its depth_min, depth_max, shift and use_log in meta/info.json give no scale. Restore them."


def metres_per_unit(settings: Mapping[str, Any]) -> float | None:
    unit = settings.get("depth_unit", "mm" if "depth_min" in settings else None)
    return {"m": 1.0, "mm": 0.001}.get(str(unit))


def in_depth_units(camera: dict[int, Column | Problem], settings: Mapping[str, Any]) -> dict[int, Column | Problem]:
    """In millimetres, or in metres if `depth_unit` says so. A camera without a scale stays as it is stored."""
    if "depth_min" not in settings:
        return camera
    depths = _depths(settings)

    def convert(column: Column | Problem) -> Column | Problem:
        if isinstance(column, Problem) or column.info.dtype != np.uint16:
            return column
        if depths is None:
            return Problem(NO_SCALE, Cause.METADATA)
        converted = column.map(partial(depths.take, mode="clip"), KeyInfo(column.info.shape, depths.dtype))
        return replace(converted, location=(column.location, sha256(depths.tobytes()).hexdigest()))

    return {number: convert(column) for number, column in camera.items()}


def _depths(settings: Mapping[str, Any]) -> np.ndarray | None:
    """The depth for each code."""
    match [settings.get(name) for name in ("use_log", "depth_min", "depth_max", "shift")]:
        case [True, float() | int() as near, float() | int() as far, float() | int() as shift] if -shift < near < far:
            metres = np.geomspace(near + shift, far + shift, CODES) - shift
        case [False, float() | int() as near, float() | int() as far, _] if near < far:
            metres = np.linspace(near, far, CODES)
        case _:
            return None
    metres[0] = 0  # a sensor's holes are clipped to the first code
    return (metres if settings.get("depth_unit") == "m" else 1000 * metres).astype(np.float32)
