"""Compiles each MuJoCo model once: that is nearly all of the time and memory that building a simulator takes."""

from contextlib import AbstractContextManager
from copy import copy
from functools import lru_cache
from typing import Any
from unittest.mock import patch


def compiled_once(share: bool) -> AbstractContextManager[Any]:
    """Within it, a simulator gets a copy of the compiled model; with `share`, the one model that all use."""
    from mujoco import MjModel

    compile_file = MjModel.from_xml_path

    def load(path: str) -> Any:
        model = _compiled(compile_file, path)
        return model if share else copy(model)

    return patch.object(MjModel, "from_xml_path", load)  # Gymnasium's simulators take a path, never a model


@lru_cache(maxsize=4)
def _compiled(compile_file: Any, path: str) -> Any:
    return compile_file(path)
