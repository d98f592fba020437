"""Values that are far from zero, as map coordinates are, would lose their motion in float32.

A policy for such data works relative to the metadata's `origins`. Values are converted where they enter and leave.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np


def relative(key: str, values: Any, about: Mapping[str, Any]) -> Any:
    """Of an observation, or of `action`, with any leading axes."""
    return _moved(key, values, about, -1)


def absolute(key: str, values: Any, about: Mapping[str, Any]) -> Any:
    """The inverse. The result is float64 if the key has an origin."""
    return _moved(key, values, about, 1)


def _moved(key: str, values: Any, about: Mapping[str, Any], sign: int) -> Any:
    if key not in about.get("origins", {}):
        return values
    values, origin = np.asarray(values), np.array(about["origins"][key])
    shape = () if origin.size == 1 else tuple(about["observations"].get(key, {}).get("shape", origin.shape))
    fits = values.dtype.kind in "biuf" and values.shape[values.ndim - len(shape) :] == shape
    return values + sign * origin.reshape(shape) if fits else values  # what does not fit is refused later
