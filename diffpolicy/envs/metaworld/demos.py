"""Records Meta-World's scripted experts."""

import json
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from diffpolicy.envs.demos import Expert
from diffpolicy.envs.gym.env import GymnasiumEnv
from diffpolicy.envs.metaworld import env as metaworld
from diffpolicy.registry import Component
from diffpolicy.utils.errors import import_extra, require

IMAGE_SIZE = 96


class MetaWorldExpert(Expert):
    simulator, description, default_episodes = "metaworld", "Meta-World's scripted expert", 50

    def __init__(self, task: str) -> None:
        super().__init__(task)
        self.attributes["metaworld_task"] = task

    @classmethod
    def tasks(cls) -> Collection[str]:
        return metaworld.task_classes()

    @classmethod
    def task_of(cls, env: Component) -> str | None:
        return (env.get("kwargs") or {}).get("task", metaworld.DEFAULT_TASK) if env.get("id") == metaworld.ID else None

    def make_env(self, with_images: bool) -> GymnasiumEnv:
        kwargs: dict[str, Any] = {"task": self.task, "size": IMAGE_SIZE}
        return GymnasiumEnv(metaworld.ID, kwargs, observations={"image": "render"} if with_images else {})

    def act(self, state: np.ndarray) -> np.ndarray:
        policy = import_extra("metaworld.policies", "metaworld").ENV_POLICY_MAP[self.task]()
        with warnings.catch_warnings(action="ignore"):  # that its actions exceed the range
            return np.clip(policy.get_action(state), -1, 1)  # what the arm really does

    def train_settings(self, with_images: bool) -> dict[str, str]:
        return {"task": "metaworld_image" if with_images else "metaworld", "env.kwargs.task": self.task}

    def check_dataset(self, path: Path) -> None:
        try:
            recorded = json.loads((path / ".zattrs").read_bytes())["metaworld_task"]
        except (OSError, ValueError, LookupError, TypeError):  # not recorded by us
            return
        require(
            recorded == self.task,
            f"{path} shows {recorded}, but rollouts would be of {self.task}. Add env.kwargs.task={recorded}.",
        )
