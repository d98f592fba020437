"""Many of Meta-World's tasks for one policy, which is told each by a sentence."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field, PositiveInt

from diffpolicy.envs.environment import Outcome
from diffpolicy.envs.metaworld import env as metaworld
from diffpolicy.envs.metaworld.sentences import GROUPS, SENTENCES
from diffpolicy.registry import ENVS
from diffpolicy.utils.errors import import_extra, require, suggest

HAND, HAND_AND_PUCK, STATE = 4, 7, 39  # the state's leading columns: the hand's position and opening, then the puck's
SIZE = 112
# Of `metaworld_text`. The goals are fixed, since a policy that saw them would not need the sentence; and far enough
# apart that doing one task does not do another.
SENTENCES_AND_GOALS = {
    "reach-v3": ("Move the empty hand to the far left.", (-0.1, 0.85, 0.25)),
    "push-v3": ("Push the puck across the table.", (0.0, 0.85, 0.02)),
    "pick-place-v3": ("Pick the puck up and hold it in the air.", (0.1, 0.85, 0.2)),
}
PUCK_RANGE = (-0.1, 0.6, 0.02), (0.1, 0.7, 0.02)  # Meta-World's, for all three


def task_names(tasks: str) -> list[str]:
    """Of a set, or of a single task."""
    package = import_extra("metaworld.env_dict", "metaworld")
    sets = {"mt50": SENTENCES, "mt10": package.MT10_V3, "ml45": package.ML45_V3["train"]}
    require(tasks in (*sets, *SENTENCES), f"Meta-World has no '{tasks}'. {suggest(tasks, [*sets, *SENTENCES])}")
    return sorted(sets.get(tasks, [tasks]))


@ENVS.register("metaworld_tasks")
class MetaWorldTasks:
    """Seeds take the tasks in turn."""

    action_dim, fps = 4, 80
    camera, simulators_kept = metaworld.DP3_CAMERA, 1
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
        self._envs: dict[str, metaworld.MetaWorld] = {}

    def reset(self, seed: int) -> None:
        self.task, self._steps = self._names[seed % len(self._names)], 0
        if self.task not in self._envs:
            if len(self._envs) == self.simulators_kept:
                self.close()
            self._envs[self.task] = metaworld.make(self.task, self.camera, self._size)
        self.full_state, _ = self._envs[self.task].reset(seed=seed)
        self._sentence = np.array(SENTENCES[self.task])

    def step(self, action: np.ndarray) -> Outcome:
        self.full_state, *_, info = self._envs[self.task].step(np.clip(action, -1, 1))
        self._steps += 1
        success = bool(info["success"])
        return Outcome(float(success), success, done=success or self._steps >= self.max_steps)

    def observe(self, keys: Iterable[str]) -> dict[str, np.ndarray]:
        state = self.full_state[: self.obs_shapes["state"][0]].astype(np.float32)
        offered = {"hand": state[:HAND], "state": state, "task": self._sentence}
        return {key: self.render() if key == "image" else offered[key].copy() for key in keys}

    def render(self) -> np.ndarray:
        return self._envs[self.task].render().copy()

    def close(self) -> None:
        while self._envs:
            self._envs.popitem()[1].close()


@ENVS.register("metaworld_text")
class MetaWorldText(MetaWorldTasks):
    """Three tasks in one scene, which only a sentence tells apart. `wrong_sentence` gives another task's."""

    camera, simulators_kept = metaworld.DEFAULT_CAMERA, len(SENTENCES_AND_GOALS)

    def __init__(
        self,
        task: Literal["reach-v3", "push-v3", "pick-place-v3"] | None = None,
        wrong_sentence: bool = False,
        max_steps: PositiveInt = 200,
    ) -> None:
        super().__init__(size=metaworld.DEFAULT_SIZE, max_steps=max_steps)
        self._names, self._wrong_sentence = [task] if task else list(SENTENCES_AND_GOALS), wrong_sentence
        self.obs_shapes = {"state": (HAND_AND_PUCK,), "task": ()}

    def reset(self, seed: int) -> None:
        super().reset(seed)
        arm: Any = self._envs[self.task].unwrapped
        random, (sentences, goals) = np.random.default_rng(seed), zip(*SENTENCES_AND_GOALS.values(), strict=True)
        number = list(SENTENCES_AND_GOALS).index(self.task)
        arm._target_pos = arm.model.site("goal").pos = np.array(goals[number])
        arm._set_obj_xyz(random.uniform(*PUCK_RANGE))  # the tasks' own draws differ a little, which would tell
        self.full_state = arm._get_obs()
        told = number + (random.integers(1, len(sentences)) if self._wrong_sentence else 0)
        self._sentence = np.array(sentences)[told % len(sentences), ...]  # one width, to be stored together
