"""MuJoCo's images on machines with and without a display."""

import os
import subprocess
import sys
from contextlib import suppress
from functools import cache
from typing import Any

from diffpolicy.utils.errors import require

PROBE_SECONDS = 120
PROBE = """
import mujoco
context = mujoco.GLContext(8, 8)
context.make_current()
mujoco.MjrContext(mujoco.MjModel.from_xml_string("<mujoco/>"), mujoco.mjtFontScale.mjFONTSCALE_50).free()
context.free()
"""


def choose_backend() -> str:
    """Set MUJOCO_GL to a backend that works, or say that there is none."""
    chosen = os.environ.get("MUJOCO_GL")
    backends = [chosen] if chosen else ["glfw", "egl", "osmesa"] if sys.platform == "linux" else ["glfw"]
    backend = next(filter(_works, backends), None)
    require(
        backend,
        f"MuJoCo cannot render here: OpenGL does not start through {', '.join(backends)}. "
        + ("Unset MUJOCO_GL, or install" if chosen else "Install")
        + " a driver (Debian, Ubuntu: apt-get install libegl1 libgl1 libgl1-mesa-dri).",
    )
    os.environ["MUJOCO_GL"] = str(backend)
    return str(backend)


def prepare(env: Any) -> None:
    """Before a Gymnasium environment renders, which may or may not be MuJoCo's."""
    if hasattr(env.unwrapped, "mujoco_renderer"):
        choose_backend()


def take_context(env: Any) -> None:
    """Gymnasium renders in whichever context was made last, which with several environments is another's."""
    if viewer := getattr(getattr(env.unwrapped, "mujoco_renderer", None), "viewer", None):
        viewer.make_context_current()


@cache
def _works(backend: str) -> bool:
    """Tried in another process, because a broken driver aborts instead of raising."""
    if backend == "glfw" and sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        return False
    with suppress(subprocess.TimeoutExpired):
        command, variables = [sys.executable, "-P", "-c", PROBE], os.environ | {"MUJOCO_GL": backend}
        return subprocess.run(command, env=variables, capture_output=True, timeout=PROBE_SECONDS).returncode == 0
    return False
