"""Push-T, under the protocol of the Diffusion Policy paper."""

import math
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np
from pydantic import PositiveInt

from diffpolicy.envs.environment import Outcome
from diffpolicy.envs.pusht.field import FIELD_SIZE, GOAL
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
OUTLINE = np.array([[-60, 0], [60, 0], [60, 30], [15, 30], [15, 120], [-15, 120], [-15, 30], [-60, 30]])
VIDEO_SIZE, SUCCESS_COVERAGE = 384, 0.95
LEROBOT_NAMES = {"observation.state": "agent_pos", "observation.image": "image"}


def _placed(points: np.ndarray, x: float, y: float, angle: float) -> np.ndarray:
    """Points (N,2) of the block, in the field."""
    cos, sin = math.cos(angle), math.sin(angle)
    return points @ np.array([[cos, sin], [-sin, cos]]) + (x, y)


def _block(x: float, y: float, angle: float) -> Any:
    import shapely  # not at the top, since loading a policy imports this package for its transforms

    return shapely.polygons(_placed(OUTLINE, x, y, angle))


@cache
def _goal() -> Any:
    return _block(*GOAL)


def _coverage(x: float, y: float, angle: float) -> float:
    return float(_goal().intersection(_block(x, y, angle)).area / _goal().area)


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
        "obs": (20,),  # the original's low-dimensional input: the keypoints, then the pusher
        "observation.state": (2,),
        "observation.image": (96, 96, 3),
        "observation.environment_state": (16,),  # gym-pusht's eight corners
    }
    action_dim = 2
    fps = 10

    def __init__(self, max_steps: PositiveInt = 300) -> None:
        self.max_steps = max_steps

    def reset(self, seed: int) -> None:
        from diffpolicy.envs.pusht.world import World  # late, as for shapely

        self._world, self._last_action = World(start_state(seed).tolist()), None
        self._steps, self._measured_pose, self._coverage = 0, (0.0, 0.0, math.nan), 0.0

    @property
    def _state(self) -> np.ndarray:
        pusher, block = self._world.pusher, self._world.block
        return np.array([*pusher.position, *block.position, block.angle % (2 * math.pi)])

    def step(self, action: np.ndarray) -> Outcome:
        self._last_action, block = action.tolist(), self._world.block
        self._world.push(action.tolist(), seconds=1 / self.fps)
        self._steps += 1
        pose = *block.position, block.angle
        if pose != self._measured_pose:
            self._measured_pose, self._coverage = pose, _coverage(*pose)
        success = self._coverage > SUCCESS_COVERAGE
        score = min(self._coverage / SUCCESS_COVERAGE, 1.0)
        return Outcome(score, success, success or self._steps >= self.max_steps)

    def observe(self, keys: Iterable[str]) -> dict[str, np.ndarray]:
        return {key: self._observe(LEROBOT_NAMES.get(key, key)) for key in keys}

    def render(self) -> np.ndarray:
        return self._world.video_frame(VIDEO_SIZE, self._last_action)

    def place_actions(self, actions: np.ndarray) -> np.ndarray:
        """(N,A) -> (N,2): where they lie in `render`'s image, from 0 to 1."""
        return actions / FIELD_SIZE

    def _observe(self, key: str) -> np.ndarray:
        if key == "image":
            return self._world.picture(self.obs_shapes[key][0])
        if key == "obs":
            return np.concatenate([self._observe("keypoint"), self._observe("agent_pos")], axis=None)
        if key == "observation.environment_state":
            return _placed(self._world.corners(), *self._state[2:]).ravel().astype(np.float32)
        if key == "keypoint":
            return _placed(KEYPOINTS, *self._state[2:]).astype(np.float32)
        return {"state": self._state, "agent_pos": self._state[:2]}[key].astype(np.float32)
