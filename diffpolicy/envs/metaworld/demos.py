"""Records Meta-World's scripted experts."""

import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from diffpolicy.envs.demos import DATA, Expert
from diffpolicy.envs.gym.env import GymnasiumEnv
from diffpolicy.envs.metaworld import env as metaworld
from diffpolicy.envs.metaworld import many
from diffpolicy.registry import Component
from diffpolicy.utils.errors import import_extra

IMAGE_SIZE = 96
MIN_STEPS = 200  # what the experts may need, however short the rollouts are


class MetaWorldExpert(Expert):
    simulator, description, default_episodes = "metaworld", "Meta-World's scripted expert", 50
    version = 2
    sensor_keys: ClassVar = {key: key for key in ("image", "depth", "point_cloud", "hand")}
    task_setting = "env.kwargs.task"

    def __init__(self, task: str, env: Component | None = None) -> None:
        super().__init__(task, env)
        self.attributes["metaworld_task"] = task
        kwargs = (env.get("kwargs") or {}) if env else {"size": IMAGE_SIZE}
        self.camera = kwargs.get("camera", metaworld.DEFAULT_CAMERA)
        self.size = kwargs.get("size", metaworld.DEFAULT_SIZE)
        self.max_steps = max(self.env.get("max_steps") or metaworld.MAX_STEPS, MIN_STEPS)
        self.stop_on_success = self.env.get("stop_on_success", True)

    @classmethod
    def tasks(cls) -> Collection[str]:
        return metaworld.task_classes()

    @classmethod
    def task_of(cls, env: Component) -> str | None:
        return (env.get("kwargs") or {}).get("task", metaworld.DEFAULT_TASK) if env.get("id") == metaworld.ID else None

    def make_env(self, sensors: Sequence[str]) -> GymnasiumEnv:
        kwargs = {"task": self.task, "camera": self.camera, "size": self.size}
        observations: dict[str, Any] = {key: "render" if key == "image" else key for key in sensors}
        return GymnasiumEnv(metaworld.ID, kwargs, self.max_steps, observations, stop_on_success=self.stop_on_success)

    def variant(self, sensors: Sequence[str]) -> list[str]:
        words = super().variant(sensors)
        if set(sensors) - {"hand"} and (self.camera, self.size) != (metaworld.DEFAULT_CAMERA, IMAGE_SIZE):
            words += [f"{self.camera}", f"{self.size}px"]
        if not self.stop_on_success:
            words.append(f"{self.max_steps}steps")
        elif self.max_steps != metaworld.MAX_STEPS:
            words.append(f"max{self.max_steps}steps")
        return words

    def act(self, state: np.ndarray) -> np.ndarray:
        return scripted_action(self.task, state)

    def train_settings(self, with_images: bool) -> dict[str, str]:
        return {"task": "metaworld_image" if with_images else "metaworld", "env.kwargs.task": self.task}


class MetaWorldTasksExpert(Expert):
    """Records a dataset for each task, so that a recording that is stopped keeps the tasks that it has finished."""

    simulator, description, default_episodes = "metaworld_tasks", MetaWorldExpert.description, 50
    version, keys = MetaWorldExpert.version, ("state", "hand", "task")

    def record(self, episodes: int, obs_keys: Collection[str], path: Path | None = None) -> Path:
        """`episodes` of each task."""
        tasks, self._size = self.env.get("tasks", "mt50"), self.env.get("size", many.SIZE)
        names, sensors = many.task_names(tasks), ["image"] if "image" in obs_keys else []
        camera = f"_{self._size}px" if sensors else ""
        folder = path or DATA / f"metaworld_{tasks}_scripted_v{self.version}_{episodes}{camera}"
        self.attributes["fps"] = many.MetaWorldTasks.fps
        for number, name in enumerate(names, start=1):
            self._name = name
            self._write_once(folder / f"{name}.zarr", episodes, sensors, f"{name} (task {number} of {len(names)})")
        return folder

    def make_env(self, sensors: Sequence[str]) -> many.MetaWorldTasks:
        return many.MetaWorldTasks(self._name, self._size)

    def act(self, state: np.ndarray) -> np.ndarray:
        return scripted_action(self._name, state)

    def train_settings(self, with_images: bool) -> dict[str, str]:
        return {"task": "metaworld_mt50"} | ({} if with_images else {"data.obs_keys": "[state,task]"})


class MetaWorldTextExpert(Expert):
    """Always shows all three tasks, each with its own sentence."""

    simulator, description, default_episodes = "metaworld_text", MetaWorldExpert.description, 60
    keys, sensor_keys = ("state", "task"), {}

    def make_env(self, sensors: Sequence[str]) -> many.MetaWorldText:
        self._simulator = many.MetaWorldText()
        return self._simulator

    def act(self, state: np.ndarray) -> np.ndarray:
        return scripted_action(self._simulator.task, self._simulator.full_state)  # which has the goal

    def train_settings(self, with_images: bool) -> dict[str, str]:
        return {"task": "metaworld_text"}


def scripted_action(task: str, state: np.ndarray) -> np.ndarray:
    policy = import_extra("metaworld.policies", "metaworld").ENV_POLICY_MAP[task]()
    with warnings.catch_warnings(action="ignore"):  # that its actions exceed the range
        return np.clip(policy.get_action(state), -1, 1)  # what the arm really does
