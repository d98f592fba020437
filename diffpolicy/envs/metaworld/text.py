"""Three Meta-World tasks in one scene, which only a sentence tells apart."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import PositiveInt

from diffpolicy.envs.demos import Expert
from diffpolicy.envs.environment import Outcome
from diffpolicy.envs.metaworld import env as metaworld
from diffpolicy.envs.metaworld.demos import MetaWorldExpert, scripted_action
from diffpolicy.registry import ENVS


class Task(NamedTuple):
    sentence: str
    goal: tuple[float, float, float]


# The goals are fixed, since a policy that saw them would not need the sentence; and far enough apart that doing one
# task does not do another.
TASKS = {
    "reach-v3": Task("Move the empty hand to the far left.", (-0.1, 0.85, 0.25)),
    "push-v3": Task("Push the puck across the table.", (0.0, 0.85, 0.02)),
    "pick-place-v3": Task("Pick the puck up and hold it in the air.", (0.1, 0.85, 0.2)),
}
SENTENCES = np.array([task.sentence for task in TASKS.values()])
PUCK_RANGE = (-0.1, 0.6, 0.02), (0.1, 0.7, 0.02)  # Meta-World's, for all three
HAND_AND_PUCK = 7  # the leading columns of Meta-World's state: the hand's position and opening, the puck's position


@ENVS.register("metaworld_text")
class MetaWorldText:
    """Seeds take the tasks in turn, unless `task` names one. With `wrong_sentence`, an episode is told another task."""

    action_dim, fps = 4, 80

    def __init__(
        self,
        task: Literal["reach-v3", "push-v3", "pick-place-v3"] | None = None,
        wrong_sentence: bool = False,
        max_steps: PositiveInt = 200,
    ) -> None:
        self.obs_shapes: Mapping[str, tuple[int, ...]] = {"state": (HAND_AND_PUCK,), "task": ()}
        self.max_steps, self._wrong_sentence = max_steps, wrong_sentence
        self._envs = {name: metaworld.make(name, render_mode="rgb_array") for name in ([task] if task else TASKS)}

    def reset(self, seed: int) -> None:
        self.task = list(self._envs)[seed % len(self._envs)]
        self._env, self._steps, random = self._envs[self.task], 0, np.random.default_rng(seed)
        self._env.reset(seed=seed)
        arm: Any = self._env.unwrapped
        arm._target_pos = arm.model.site("goal").pos = np.array(TASKS[self.task].goal)
        arm._set_obj_xyz(random.uniform(*PUCK_RANGE))  # the tasks' own draws differ a little, which would tell
        self.full_state = arm._get_obs()
        told = list(TASKS).index(self.task) + (random.integers(1, len(TASKS)) if self._wrong_sentence else 0)
        self._sentence = np.array(SENTENCES[told % len(TASKS)], SENTENCES.dtype)  # one width, to be stored together

    def step(self, action: np.ndarray) -> Outcome:
        self.full_state, *_, info = self._env.step(np.clip(action, -1, 1))
        self._steps += 1
        success = bool(info["success"])
        return Outcome(float(success), success, done=success or self._steps >= self.max_steps)

    def observe(self, keys: Iterable[str]) -> dict[str, np.ndarray]:
        offered = {"state": self.full_state[:HAND_AND_PUCK].astype(np.float32), "task": self._sentence.copy()}
        return {key: offered[key] for key in keys}

    def render(self) -> np.ndarray:
        return self._env.render()

    def close(self) -> None:
        for env in self._envs.values():
            env.close()


class MetaWorldTextExpert(Expert):
    """Always shows all three tasks, each with its own sentence."""

    simulator, description, default_episodes = "metaworld_text", MetaWorldExpert.description, 60
    keys, sensor_keys = ("state", "task"), {}

    def make_env(self, sensors: Sequence[str]) -> MetaWorldText:
        self._simulator = MetaWorldText()
        return self._simulator

    def act(self, state: np.ndarray) -> np.ndarray:
        return scripted_action(self._simulator.task, self._simulator.full_state)  # which has the goal

    def train_settings(self, with_images: bool) -> dict[str, str]:
        return {"task": "metaworld_text"}
