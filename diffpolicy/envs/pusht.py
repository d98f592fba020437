"""Push-T in gym-pusht, under the protocol of the Diffusion Policy paper."""

import os
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np
from pydantic import PositiveInt

from diffpolicy.envs.environment import Outcome
from diffpolicy.errors import UserError
from diffpolicy.registry import ENVS

# The official dataset's keypoints in the block's frame. They are not gym-pusht's eight corners.
KEYPOINTS = np.array(
    [
        [9.27, 90.02],
        [-60.99, -1.19],
        [60.91, -1.39],
        [-0.27, 25.54],
        [-14.06, 122.81],
        [39.00, 32.86],
        [-39.96, 32.73],
        [-16.82, 62.87],
        [23.54, -1.70],
    ]
)
VIDEO_SIZE = 384


def start_state(seed: int) -> np.ndarray:
    """Pusher x, y, block x, y and angle as the paper draws them; gym-pusht's own seeding differs."""
    random = np.random.RandomState(seed)
    positions = [random.randint(*bounds) for bounds in [(50, 450)] * 2 + [(100, 400)] * 2]
    return np.array([*positions, random.randn() * 2 * np.pi - np.pi])


@ENVS.register("pusht")
class PushT:
    obs_shapes: Mapping[str, tuple[int, ...]] = {
        "state": (5,),
        "keypoint": (9, 2),
        "agent_pos": (2,),
        "image": (96, 96, 3),
    }
    action_dim = 2
    fps = 10

    def __init__(self, max_steps: PositiveInt = 300) -> None:
        self.max_steps = max_steps
        self._simulator = _simulator_class()(visualization_width=VIDEO_SIZE, visualization_height=VIDEO_SIZE)

    def reset(self, seed: int) -> None:
        self._state, _ = self._simulator.reset(options={"reset_to_state": start_state(seed)})
        self._steps = 0

    def step(self, action: np.ndarray) -> Outcome:
        self._state, score, success, _, _ = self._simulator.step(action)
        self._steps += 1
        return Outcome(float(score), bool(success), bool(success) or self._steps >= self.max_steps)

    def observe(self, keys: Iterable[str]) -> dict[str, np.ndarray]:
        return {key: self._observe(key) for key in keys}

    def render(self) -> np.ndarray:
        return self._simulator.render()

    def _observe(self, key: str) -> np.ndarray:
        if key == "image":
            return self._simulator._render()
        if key == "keypoint":
            cos, sin = np.cos(self._state[4]), np.sin(self._state[4])
            return (KEYPOINTS @ [[cos, sin], [-sin, cos]] + self._state[2:4]).astype(np.float32)
        return {"state": self._state, "agent_pos": self._state[:2]}[key].astype(np.float32)


@cache
def _simulator_class() -> Any:
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    try:
        from gym_pusht.envs import PushTEnv
    except ImportError as error:
        raise UserError(
            f"gym-pusht does not import: {error}. On a machine without a display library, run "
            "`pip uninstall -y opencv-python && pip install --force-reinstall --no-deps opencv-python-headless`."
        ) from error

    class Simulator(PushTEnv):
        """Coverage is a third of a step's cost, and changes only when the block moves."""

        measured_pose = None

        def _get_coverage(self) -> float:
            pose = self.block.position, self.block.angle
            if pose != self.measured_pose:
                self.measured_pose, self.coverage = pose, super()._get_coverage()
            return self.coverage

    return Simulator
