"""Records the scripted demonstrator under LeRobot's keys and names."""

from collections.abc import Collection, Sequence
from typing import ClassVar

import numpy as np

from diffpolicy.envs.demos import Expert
from diffpolicy.envs.so101 import arm, scene
from diffpolicy.envs.so101 import env as so101
from diffpolicy.envs.so101.demonstrator import Demonstrator
from diffpolicy.registry import Component

TASKS: dict[str, so101.Task] = {"so101": "tray", "so101_stack": "stack", "so101_colours": "colours"}
MAX_STEPS = 900  # time for a slow demonstration with a retry to reach home


class SO101Expert(Expert):
    """Of a config's `env`, only the task and the size of the frames reach a recording."""

    simulator, description, default_episodes = "so101", "diffpolicy's scripted SO-101 demonstrator", 50
    version, task_setting = 2, "env.task"
    keys, cameras = (so101.JOINTS, so101.OBJECTS, so101.SENTENCE), tuple(so101.CAMERAS)
    sensor_keys: ClassVar = {key: key for key in so101.CAMERAS}

    def __init__(self, task: str, env: Component | None = None) -> None:
        super().__init__(task, env)
        self._task = TASKS[task]
        self._height, self._width = self.env.get("height", so101.HEIGHT), self.env.get("width", so101.WIDTH)
        joints, colours = [f"{joint}.pos" for joint in arm.JOINTS], list(scene.COLOURS)[: so101.CUBES[self._task]]
        objects = [f"{colour}_cube.{column}" for colour in colours for column in so101.CUBE_COLUMNS]
        columns = {"action": joints, so101.JOINTS: joints, so101.OBJECTS: objects}
        self.attributes |= {"so101_task": self._task, "fps": so101.SO101.fps, "columns": columns}

    @classmethod
    def tasks(cls) -> Collection[str]:
        return TASKS

    @classmethod
    def task_of(cls, env: Component) -> str | None:
        names = {task: name for name, task in TASKS.items()}
        return names.get(env.get("task", "tray")) if env.get("name") == cls.simulator else None

    def make_env(self, sensors: Sequence[str]) -> so101.SO101:
        self._simulator = so101.SO101(self._task, MAX_STEPS, False, self._height, self._width)
        return self._simulator

    def start(self, seed: int) -> None:
        self._demonstrator = Demonstrator(self._simulator, seed)

    def act(self, state: np.ndarray) -> np.ndarray | None:
        return next(self._demonstrator, None)

    def variant(self, sensors: Sequence[str]) -> list[str]:
        return [*(so101.CAMERAS[key] for key in sensors), f"{self._height}x{self._width}"] if sensors else []

    def train_settings(self, with_images: bool) -> dict[str, str]:
        if self._task == "colours":
            keys = {} if with_images else {"data.obs_keys": f"[{','.join(self.keys)}]"}
            return {"task": "so101_text", **keys}
        return {"task": "so101" if with_images else "so101_state", "env.task": self._task}
