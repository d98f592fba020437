"""Gymnasium-Robotics' FrankaKitchen-v1, in which any four of the seven subtasks are a success.

It has no scripted expert: its demonstrations are people's.
"""

import io
from collections.abc import Iterable, Mapping
from contextlib import redirect_stderr
from typing import Any

import numpy as np
from pydantic import NonNegativeFloat, PositiveInt

from diffpolicy.envs import opengl
from diffpolicy.envs.camera import draw_cheaply
from diffpolicy.envs.environment import Outcome
from diffpolicy.envs.gym.mujoco_models import compiled_once
from diffpolicy.registry import ENVS
from diffpolicy.utils.errors import import_extra

ARM_JOINTS = 7
SUBTASKS_FOR_SUCCESS = 4
POSITIONS = np.r_[0:9, 18:39]  # of the robot and of the objects; the observation's other columns are velocities
VIDEO_SIZE = 256


@ENVS.register("kitchen")
class Kitchen:
    """Actions are joint velocities in [-1, 1]. Each arm joint starts up to `displacement` radians from its place."""

    action_dim, fps = 9, 12

    def __init__(self, max_steps: PositiveInt = 280, displacement: NonNegativeFloat = 0.0) -> None:
        self.max_steps, self.displacement = max_steps, displacement
        self.obs_shapes: Mapping[str, tuple[int, ...]] = {"state": POSITIONS.shape}
        self._env = _new_simulator()
        self._robot = self._env.robot_env
        self._usual_start = self._robot.init_qpos[:ARM_JOINTS].copy()

    def reset(self, seed: int) -> None:
        offsets = np.random.default_rng(seed).uniform(-self.displacement, self.displacement, ARM_JOINTS)
        self._robot.init_qpos[:ARM_JOINTS] = self._usual_start + offsets
        self._observation, _ = self._env.reset(seed=seed)
        self._steps = 0

    def step(self, action: np.ndarray) -> Outcome:
        self._observation, *_, info = self._env.step(action)
        self._steps += 1
        score = min(len(info["episode_task_completions"]) / SUBTASKS_FOR_SUCCESS, 1.0)
        return Outcome(score, success=score == 1, done=score == 1 or self._steps >= self.max_steps)

    def observe(self, keys: Iterable[str]) -> dict[str, np.ndarray]:
        return {key: self._observation["observation"][POSITIONS].astype(np.float32) for key in keys}

    def render(self) -> np.ndarray:
        opengl.prepare(self._robot)
        opengl.take_context(self._robot)
        return self._robot.render()

    def close(self) -> None:
        opengl.take_context(self._robot)
        self._env.close()


def _new_simulator() -> Any:
    with redirect_stderr(io.StringIO()):  # news of the package's other environments
        kitchen = import_extra("gymnasium_robotics.envs.franka_kitchen", "kitchen")
    with compiled_once(share=True):
        env = kitchen.KitchenEnv(render_mode="rgb_array", width=VIDEO_SIZE, height=VIDEO_SIZE)
    draw_cheaply(env.model)
    return env
