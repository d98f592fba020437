"""Any robosuite task, with observations as robomimic stores them."""

import io
import re
from collections.abc import Iterable, Mapping
from contextlib import redirect_stdout, suppress
from typing import Annotated, Any, Literal
from xml.etree import ElementTree

import numpy as np
from pydantic import BeforeValidator, PositiveInt

from diffpolicy.envs.environment import Outcome
from diffpolicy.envs.robomimic import versions
from diffpolicy.envs.robomimic.simulator import alternatives, installed_version, new_task
from diffpolicy.registry import ENVS
from diffpolicy.utils.errors import require

Version = Annotated[Literal["1.4", "1.5"], BeforeValidator(str)]  # a command line gives a number

PREFIX = "obs/"
IMAGE_SIZE, VIDEO_SIZE = (84, 84), (256, 256)
STEP_LIMITS = {"Lift": 400, "PickPlaceCan": 400, "NutAssemblySquare": 400, "TwoArmTransport": 700, "ToolHang": 700}
OTHER_STEP_LIMIT = 1000  # robosuite's own; those above are robomimic's
PARKED = 5.0  # robosuite puts the objects that a task does not use at x = 10 m
ROBOT_PART = re.compile(r"(robot|gripper|\w*mount|mobilebase)\d")


@ENVS.register("robomimic")
class Robomimic:
    """Training fills in `task`, `version` (of robosuite) and `kwargs` from the file's `env_args`, and the rest too.

    `image_size` is (height, width). `full_quality` draws antialiasing and reflections, which a file's own frames have.
    `from_cameras` only chooses the keys that are observed by default.
    """

    _env: Any = None

    def __init__(
        self,
        task: str | None = None,
        version: Version | None = None,
        kwargs: dict[str, Any] | None = None,
        max_steps: PositiveInt | None = None,
        from_cameras: bool = False,
        image_size: tuple[PositiveInt, PositiveInt] | None = None,
        full_quality: bool | None = None,
    ) -> None:
        require(task and kwargs, "env.task and env.kwargs come from a robomimic file. Train with data.path=FILE.")
        self.id, self._version = str(task), version or installed_version()
        self._is_translated = versions.is_translated(self._version)
        self._kwargs = versions.translate_settings(kwargs or {}) if self._is_translated else kwargs or {}
        self.max_steps = max_steps or STEP_LIMITS.get(self.id, OTHER_STEP_LIMIT)
        self._image_size, self._full_quality = tuple(image_size or IMAGE_SIZE), bool(full_quality)
        self.reset(0)
        env = self._env
        self._complete_xml = env.model.get_xml()
        self.action_dim, self.fps = env.action_dim, round(env.control_freq)
        self.state_dim = 1 + env.sim.model.nq + env.sim.model.nv
        self.takes_increments = any(arm.is_relative for arm in self._arms)
        varying = tuple(each.name for each in alternatives(env))
        shapes = {key: each.shape for key, each in self._values.items() if each.size and not key.startswith(varying)}
        for camera in env.sim.model.camera_names:
            shapes |= {f"{camera}_image": (*self._image_size, 3), f"{camera}_depth": (*self._image_size, 1)}
        self.obs_shapes: Mapping[str, tuple[int, ...]] = shapes | {PREFIX + key: shapes[key] for key in shapes}

    def reset(self, seed: int, choice: int | None = None) -> None:
        if self._env:
            vars(self._env).clear()  # it refers to itself, so its memory would wait for a rare full collection
        env = self._env = new_task(self.id, self._kwargs, seed, choice)
        # Taken out of robosuite's hands, since it would visit each at every physics step.
        self._sensors = {name: each for name, each in env._observables.items() if each.is_enabled()}
        env._observables = {}
        model, is_parked = env.sim.model, env.sim.data.body_xpos[:, 0] > PARKED
        # Their contacts with the floor would be much of the solver's work.
        model.geom_contype[is_parked[model.geom_bodyid]] = model.geom_conaffinity[is_parked[model.geom_bodyid]] = 0
        self._start()

    def reset_to(self, state: np.ndarray, model_file: str = "") -> None:
        """Start a recorded episode, from a row of its `states`.

        Of its `model_file`, only the objects' places and sizes are read: compiling it would open the files it names.
        """
        places = [self._env.sim.model.get_joint_qpos_addr(each.joints[0])[0] for each in alternatives(self._env)]
        self.reset(0, int(state[1:][places].argmin()) if places else None)  # the one that is not parked
        model = self._env.sim.model._model
        for element in ElementTree.fromstring(model_file).iter() if model_file else ():
            name = element.get("name", "")
            if element.tag in ("body", "geom", "site") and not ROBOT_PART.match(name) and "mesh" not in element.attrib:
                with suppress(KeyError):  # it has no name, or another one in this version
                    part = getattr(model, element.tag)(name)
                    for field in {"pos", "quat", "size"}.intersection(element.attrib):
                        numbers = np.array(element.attrib[field].split(), float)
                        getattr(part, field)[: len(numbers)] = numbers
        self._env.sim.set_state_from_flattened(state)
        self._start()

    def set_state(self, state: np.ndarray) -> None:
        """Show the next row of a recording's `states`."""
        self._env.sim.set_state_from_flattened(state)
        self._env.sim.forward()
        self._sense()

    def step(self, action: np.ndarray) -> Outcome:
        from diffpolicy.envs.robomimic import control

        env, action = self._env, np.asarray(action, np.float64)
        with redirect_stdout(io.StringIO()):  # news of joint limits
            if self._arms:
                control.step(env, self._arms, action)
                env._post_action(action)  # some tasks keep track of their progress there
            else:
                env.step(action)
                env.sim.forward()
        self._sense()
        self._steps += 1
        success = bool(env._check_success())
        return Outcome(float(success), success, done=success or self._steps >= self.max_steps)

    def observe(self, keys: Iterable[str]) -> dict[str, np.ndarray]:
        return {key: self._observe(key.removeprefix(PREFIX)) for key in keys}

    def render(self) -> np.ndarray:
        return self._camera("agentview", VIDEO_SIZE).image()

    def _start(self) -> None:
        from diffpolicy.envs.robomimic import control

        self._env.sim.forward()
        self._arms = control.fast_arms(self._env, self._version)
        if self._is_translated:
            versions.require_translatable(self._arms)
        self._steps = 0
        self._readings: dict[str, np.ndarray] = {}
        self._sense()
        self._sense()  # so that there is a last reading

    def _sense(self) -> None:
        """Once a step, observed or not: 1.5 takes an object's pose in the hand from its pose at the last reading."""
        parts = [name for name, sensor in self._sensors.items() if sensor.modality == "object" and sensor.is_active()]
        order = [*self._sensors]
        if self._is_translated:
            parts = versions.object_order(parts)
            order = [name for name in order if name not in parts] + parts
        for name in order:
            self._readings[name] = self._sensors[name]._sensor(self._readings)
        values = {name: np.array(self._readings[name], ndmin=1) for name in order if "world_pose" not in name}
        if self._is_translated:
            versions.translate_observations(self._env, values)
        self._values = values | {"object": np.concatenate([values[name] for name in parts])}

    def _observe(self, key: str) -> np.ndarray:
        if key in self._values:
            return self._values[key].astype(np.float32)
        name, _, kind = key.rpartition("_")
        camera = self._camera(name, self._image_size)
        return camera.image() if kind == "image" else camera.depth()[..., None].astype(np.float32)

    def _camera(self, name: str, size: tuple[int, ...]) -> Any:
        from diffpolicy.envs.robomimic.drawing import shared_stage

        return shared_stage(self._complete_xml, self._full_quality).camera(self._env.sim, name, *size)
