"""Many of Meta-World's tasks for one policy, which is told each by a sentence."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field, PositiveInt

from diffpolicy.envs.demos import DATA, Expert
from diffpolicy.envs.environment import Outcome
from diffpolicy.envs.metaworld import env as metaworld
from diffpolicy.envs.metaworld.demos import MetaWorldExpert, scripted_action
from diffpolicy.envs.metaworld.sentences import GROUPS, SENTENCES
from diffpolicy.registry import ENVS
from diffpolicy.utils.errors import import_extra, require, suggest

HAND, STATE = 4, 39  # the hand's position and opening are the state's first columns
SIZE = 112


def task_names(tasks: str) -> list[str]:
    """Of a set, or of a single task."""
    package = import_extra("metaworld.env_dict", "metaworld")
    sets = {"mt50": SENTENCES, "mt10": package.MT10_V3, "ml45": package.ML45_V3["train"]}
    require(tasks in (*sets, *SENTENCES), f"Meta-World has no '{tasks}'. {suggest(tasks, [*sets, *SENTENCES])}")
    return sorted(sets.get(tasks, [tasks]))


@ENVS.register("metaworld_tasks")
class MetaWorldTasks:
    """Seeds take the tasks in turn. Only the current one's simulator is kept."""

    action_dim, fps = 4, 80
    task_groups: ClassVar = {sentence: name for name, group in GROUPS.items() for sentence in group.values()}

    def __init__(
        self,
        tasks: str = "mt50",  # or mt10, ml45 (all but five), or one task's name
        size: Annotated[int, Field(ge=16, le=2048)] = SIZE,
        max_steps: PositiveInt = metaworld.MAX_STEPS,
    ) -> None:
        self.max_steps, self._names, self._size = max_steps, task_names(tasks), size
        self.obs_shapes: Mapping[str, tuple[int, ...]] = {
            "image": (size, size, 3),
            "hand": (HAND,),
            "state": (STATE,),
            "task": (),
        }
        self._task = ""

    def reset(self, seed: int) -> None:
        if (task := self._names[seed % len(self._names)]) != self._task:
            self.close()
            self._task, self._env = task, metaworld.make(task, metaworld.DP3_CAMERA, self._size, "rgb_array")
        (self._state, _), self._steps = self._env.reset(seed=seed), 0

    def step(self, action: np.ndarray) -> Outcome:
        self._state, *_, info = self._env.step(np.clip(action, -1, 1))
        self._steps += 1
        success = bool(info["success"])
        return Outcome(float(success), success, done=success or self._steps >= self.max_steps)

    def observe(self, keys: Iterable[str]) -> dict[str, np.ndarray]:
        state = self._state.astype(np.float32)
        offered = {"hand": state[:HAND].copy(), "state": state, "task": np.array(SENTENCES[self._task])}
        return {key: self.render() if key == "image" else offered[key] for key in keys}

    def render(self) -> np.ndarray:
        return self._env.render().copy()

    def close(self) -> None:
        if self._task:
            self._task = ""
            self._env.close()


class MetaWorldTasksExpert(Expert):
    """Records a dataset for each task, so that a recording that is stopped keeps the tasks that it has finished."""

    simulator, description, default_episodes = "metaworld_tasks", MetaWorldExpert.description, 50
    keys = ("state", "hand", "task")

    def record(self, episodes: int, obs_keys: Collection[str], path: Path | None = None) -> Path:
        """`episodes` of each task."""
        tasks, self._size = self.env.get("tasks", "mt50"), self.env.get("size", SIZE)
        names, camera = task_names(tasks), f"_{self._size}px" * ("image" in obs_keys)
        folder = path or DATA / f"metaworld_{tasks}_scripted_v{self.version}_{episodes}{camera}"
        self.attributes["fps"] = MetaWorldTasks.fps
        for number, name in enumerate(names, start=1):
            self._name = name
            self._record_once(folder / f"{name}.zarr", episodes, obs_keys, f"{name} (task {number} of {len(names)})")
        return folder

    def make_env(self, sensors: Sequence[str]) -> MetaWorldTasks:
        return MetaWorldTasks(self._name, self._size)

    def act(self, state: np.ndarray) -> np.ndarray:
        return scripted_action(self._name, state)

    def train_settings(self, with_images: bool) -> dict[str, str]:
        return {"task": "metaworld_mt50"} | ({} if with_images else {"data.obs_keys": "[state,task]"})
