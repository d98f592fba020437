"""Builds robosuite tasks from the settings in a file: safely, quietly, and without what only drawing needs."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from typing import Any
from unittest.mock import patch
from xml.etree import ElementTree

import numpy as np

from diffpolicy.utils.errors import UserError, gist, import_extra, require, suggest

RELEASES = {"1.4": "1.4.1", "1.5": "1.5.1"}  # the one to install for each version of files
FIXED = {
    "has_renderer": False,
    "has_offscreen_renderer": False,
    "renderer": "mujoco",
    "use_camera_obs": False,
    "use_object_obs": True,
    "ignore_done": True,
    "hard_reset": False,
}
NOT_OF_THE_TASK = re.compile(r"(render|camera)\w*|horizon|seed|lite_physics|env_lang|" + "|".join(FIXED))
# The others solve inverse kinematics, with further packages or with files that their settings name.
CONTROLLERS = re.compile(r"BASIC|HYBRID_MOBILE_BASE|GRIP|OSC_(POSE|POSITION)|JOINT_(POSITION|VELOCITY|TORQUE)")
NAME = re.compile(r"[\w-]*")
ARENA = "64M"  # MuJoCo's working memory, of which robosuite asks for 1.3 GB


@cache
def robosuite() -> Any:
    logging.getLogger("robosuite_logs").disabled = True
    numba, mujoco = import_extra("numba", "robomimic"), import_extra("mujoco", "robomimic")
    require(
        tuple(map(int, mujoco.__version__.split(".")[:2])) < (3, 10),
        f"robosuite does not run with MuJoCo {mujoco.__version__}. Run: pip install 'mujoco<3.10'",
    )
    # Importing it sets MUJOCO_GL. Compiling its helpers takes ten seconds, and `control` calls few of them.
    with patch.dict(os.environ), patch.object(numba.config, "DISABLE_JIT", True):
        return import_extra("robosuite", "robomimic")


def installed_version() -> str:
    release = robosuite().__version__
    version = ".".join(release.split(".")[:2])
    require(version in RELEASES, f"robosuite {release} is not supported. {install('1.5')}")
    return version


def install(version: str) -> str:
    return f"Run: pip install robosuite=={RELEASES[version]}"


def task_settings(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Those of robosuite's arguments that decide the task. They hold numbers and plain names, so never a path."""
    kept = {name: value for name, value in kwargs.items() if not NOT_OF_THE_TASK.fullmatch(name)}
    for path, text in _strings(kept, "env.kwargs"):
        require(NAME.fullmatch(text), f"{path} has {text!r}, but robosuite's settings may hold only plain names.")
        if path.startswith("env.kwargs.controller_configs") and path.endswith(".type"):
            require(
                CONTROLLERS.fullmatch(text),
                f"The controller {text} is not supported: only OSC and joint controllers are. "
                "To train without rollouts, leave out task.",
            )
    return deepcopy(kept)


def _strings(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, Mapping):
        for name, member in value.items():
            yield path, name
            yield from _strings(member, f"{path}.{name}")
    elif isinstance(value, list):
        for member in value:
            yield from _strings(member, path)


def new_task(name: str, kwargs: Mapping[str, Any], seed: int, choice: int | None = None) -> Any:
    """A robosuite environment after its reset. Each episode needs a new one, since objects' sizes are drawn too.

    `choice` says which of its `alternatives` is used.
    """
    known = robosuite().ALL_ENVIRONMENTS
    require(
        name in known, f"robosuite has no task '{name}'. {suggest(name, known)} Or leave out task, without rollouts."
    )
    with _seeded(seed), _without_visual_assets():
        try:
            env = robosuite().make(name, **task_settings(kwargs), **FIXED)
            if objects := alternatives(env):  # robosuite picks from a set, whose order differs between processes
                env.nut_id = env.object_id = np.random.randint(len(objects)) if choice is None else choice
                with patch.object(env, "single_object_mode", 2):
                    env.reset()
            else:
                env.reset()
        except UserError:
            raise
        except Exception as error:  # it checks its arguments with assertions, or not at all
            raise UserError(
                f"robosuite {robosuite().__version__} cannot build {name} from env.kwargs, which come from the "
                f"file's env_args ({type(error).__name__}: {gist(error)}). To train without rollouts, leave out task."
            ) from error
    return env


def alternatives(env: Any) -> list[Any]:
    """The objects of a task that uses one of them in each episode, as PickPlaceSingle does."""
    return (getattr(env, "nuts", None) or env.objects) if getattr(env, "single_object_mode", 0) == 1 else []


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """robosuite draws from NumPy's global generator, and from 1.5.2 on from new ones, which not every task can seed."""
    state, generator = np.random.get_state(), np.random.default_rng(seed)
    np.random.seed(seed % 2**32)
    try:
        with patch.object(np.random, "default_rng", lambda seed=None: generator):
            yield
    finally:
        np.random.set_state(state)


@contextmanager
def _without_visual_assets() -> Iterator[None]:
    """Meshes and textures that take no part in the physics are nearly all of a model's size and compile time."""
    from mujoco import MjModel

    compile_xml = MjModel.from_xml_string

    def compile_physics(xml: str) -> Any:
        root = ElementTree.fromstring(xml)
        for geom in root.iterfind(".//geom[@mesh][@group='1'][@contype='0'][@conaffinity='0']"):
            del geom.attrib["mesh"]
            geom.attrib |= {"type": "sphere", "size": "0.001"}  # it stays, so that geoms keep their numbers
        used = {geom.get("mesh") for geom in root.iter("geom")}
        for assets in root.iter("asset"):
            assets[:] = [a for a in assets if a.tag != "texture" and (a.tag != "mesh" or a.get("name") in used)]
        for material in root.iter("material"):
            material.attrib.pop("texture", None)
        for size in root.iter("size"):
            size.attrib = {"memory": ARENA}
        return compile_xml(ElementTree.tostring(root, "unicode"))

    with patch.object(MjModel, "from_xml_string", compile_physics):
        yield
