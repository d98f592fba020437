"""A scripted demonstrator with the habits of a person at a leader arm.

It steers a pose (see `arm.pose_of`) towards one goal after another. What to do next is decided from the simulator's
state alone, so it can take over in mid-episode.
"""

from collections.abc import Callable, Iterator
from math import atan2, cos, degrees, dist, radians, sin

import numpy as np

from diffpolicy.envs.so101 import arm
from diffpolicy.envs.so101.env import SO101
from diffpolicy.envs.so101.scene import CUBE

Actions = Iterator[np.ndarray]
PAN, RADIUS, HEIGHT, PITCH, ROLL, GRIPPER = range(6)

# Metres, degrees and steps.
TOP_SPEED = np.array([2.0, 0.007, 0.006, 3.0, 3.5, 3.0])  # of each part of the pose; also the unit of distance
GAIN, SMOOTHING = 0.22, 0.45  # the share of the remaining way in a step; how fast the velocity follows
ROUGHLY, CLOSELY, EXACTLY = 3.0, 0.8, 0.25  # how near a goal to come before going on to the next
HOVER, CARRY, DROP = 0.045, 0.04, 0.002  # heights above where a cube is, or should be
JAW_CLEARANCE = 0.007  # between the fixed jaw and the cube, on the way down
OPENING, SQUEEZE = (29, 36), (3, 10)  # a cube stops the gripper at 15
PACE_SPREAD, PACE_DRIFT, PACE_MEMORY = 0.3, 0.2, 0.95  # between episodes, and within one
FIRST_WAIT, LAST_WAIT, PAUSE, GLANCE = (8, 35), (8, 20), (6, 20), (2, 7)
PAUSE_CHANCE, MISS_CHANCE = 0.006, 0.12  # in a step; in an episode
FIRST_AIM, LAST_AIM = 0.008, 0.001  # standard deviations
TREMOR, TREMOR_MEMORY = 0.08, 0.6


class Demonstrator:
    """An iterator of actions, each for the simulator's state at that moment. It ends at home, with the task done."""

    def __init__(self, env: SO101, seed: int) -> None:
        self._env, self._random = env, np.random.default_rng([seed, 1])  # not the simulator's draws
        self._limits = arm.from_radians(env.model.actuator_ctrlrange.T)
        # From where the arm is, not from a target that it may be far from. But a grip must not slacken.
        self._pose = arm.pose_of(np.append(env.joints()[:GRIPPER], np.clip(env.last_action[GRIPPER], 0, 100)))
        self._velocity, self._tremor = np.zeros(6), np.zeros(GRIPPER)
        self._pace, self._drift = self._random.uniform(1 - PACE_SPREAD, 1 + PACE_SPREAD), np.zeros(1)
        self._actions = self._demonstrate()

    def __iter__(self) -> Actions:
        return self

    def __next__(self) -> np.ndarray:
        return next(self._actions)

    def _demonstrate(self) -> Actions:
        env, will_miss = self._env, self._random.random() < MISS_CHANCE
        yield from self._wait(FIRST_WAIT)
        while not env.is_placed(env.target):
            held = next(filter(env.is_held, range(len(env.cubes))), None)
            if held == env.target:
                yield from self._place(held, env.destination)
            elif held is not None:
                yield from self._put_back(held)
            else:
                yield from self._pick(env.target, will_miss)
                will_miss = False
        yield from self._rise(env.destination()[2] + CARRY)
        yield from self._move(lambda: arm.pose_of(arm.HOME), CLOSELY)
        yield from self._wait(LAST_WAIT)

    def _pick(self, cube: int, misses: bool) -> Actions:
        """A miss misjudges the height, and closes above the cube."""
        position, opening = self._env.cubes[cube, :3], self._random.uniform(*OPENING)  # the position is a live view

        def above(height: float, error: np.ndarray) -> np.ndarray:
            return _hand_at(position + error + (0, 0, height), facing, arm.HELD_OFFSET + JAW_CLEARANCE, opening)

        if self._pose[HEIGHT] < position[2] + CUBE:
            yield from self._set_gripper(opening)
            yield from self._rise(position[2] + HOVER)
        facing, rough, fine = self._jaw_direction(cube), self._aim(FIRST_AIM), self._aim(LAST_AIM)
        yield from self._move(lambda: above(HOVER, rough), CLOSELY)
        yield from self._wait(GLANCE)
        seen = position.copy()

        def has_moved() -> bool:
            return dist(position, seen) > JAW_CLEARANCE

        yield from self._move(lambda: above(0.7 * HOVER, fine), CLOSELY, has_moved)
        yield from self._move(lambda: above(CUBE if misses else 0.002, fine), EXACTLY, has_moved, pace=0.6)
        if has_moved():
            return
        yield from self._set_gripper(self._random.uniform(*SQUEEZE))
        yield from self._wait(GLANCE)
        yield from self._rise(self._pose[HEIGHT] + (CUBE if misses else CARRY))

    def _place(self, cube: int, destination: Callable[[], np.ndarray]) -> Actions:
        def above(height: float, error: np.ndarray) -> np.ndarray:
            place = destination() + error + (0, 0, height)
            return _hand_at(place, _bearing(place) + roll, arm.HELD_OFFSET, grip)

        def is_dropped() -> bool:
            return not self._env.is_held(cube) and self._env.joints()[GRIPPER] < SQUEEZE[1] + 1

        roll, grip = self._pose[ROLL], min(self._pose[GRIPPER], SQUEEZE[1])
        rough, is_stacking = self._aim(FIRST_AIM), self._env.task == "stack"
        if dist(self._env.cubes[cube, :2], destination()[:2]) > CUBE / 2:
            yield from self._rise(destination()[2] + CARRY)
        yield from self._move(lambda: above(CARRY, rough), CLOSELY, is_dropped)
        yield from self._wait(GLANCE)
        # It looks at the cube, which may sit anywhere in the jaws. A tray needs no more care than that.
        slip = _centre_of(arm.pose_of(self._env.joints())) - self._env.cubes[cube, :3]
        fine = slip + (self._aim(LAST_AIM) if is_stacking else rough / 2)
        yield from self._move(lambda: above(CARRY / 2, fine), CLOSELY, is_dropped)
        yield from self._move(lambda: above(DROP, fine), EXACTLY if is_stacking else CLOSELY, is_dropped, pace=0.6)
        yield from self._set_gripper(self._random.uniform(*OPENING) - 5)
        yield from self._wait(GLANCE)
        yield from self._rise(self._pose[HEIGHT] + CARRY)

    def _put_back(self, cube: int) -> Actions:
        yield from self._place(cube, lambda: np.append(self._env.starts[cube], CUBE / 2))

    def _jaw_direction(self, cube: int) -> float:
        """Square to the cube, in degrees. Of the four ways, the one that keeps the wrist camera on top."""
        usual = _bearing(self._env.cubes[cube]) + arm.HOME[ROLL]
        return usual + (degrees(self._env.yaw(cube)) - usual + 45) % 90 - 45

    def _aim(self, spread: float) -> np.ndarray:
        return np.append(spread * np.clip(self._random.normal(size=2), -2, 2), 0)

    def _rise(self, height: float) -> Actions:
        goal = self._pose.copy()
        goal[HEIGHT] = max(height, goal[HEIGHT])
        goal[PITCH] = min(goal[PITCH], _pitch_at(goal[HEIGHT]))
        yield from self._move(lambda: goal, ROUGHLY / 2)

    def _set_gripper(self, opening: float) -> Actions:
        goal = np.append(self._pose[:GRIPPER], opening)
        yield from self._move(lambda: goal, EXACTLY)

    def _move(
        self, goal: Callable[[], np.ndarray], within: float, gives_up: Callable[[], bool] = bool, pace: float = 1.0
    ) -> Actions:
        while (distance := np.linalg.norm((way := goal() - self._pose) / TOP_SPEED)) > within and not gives_up():
            if self._random.random() < PAUSE_CHANCE:
                yield from self._wait(PAUSE)
                continue
            self._drift = self._wander(self._drift, PACE_DRIFT, PACE_MEMORY)
            yield self._advance(way * min(GAIN, pace / distance) * self._pace * np.exp(self._drift))

    def _wait(self, steps: tuple[int, int]) -> Actions:
        for _ in range(self._random.integers(*steps)):
            yield self._advance(np.zeros(6))

    def _advance(self, velocity: np.ndarray) -> np.ndarray:
        self._velocity += SMOOTHING * (velocity - self._velocity)
        self._pose += self._velocity
        self._tremor = self._wander(self._tremor, TREMOR, TREMOR_MEMORY)
        joints = arm.joints_for(self._pose) + np.append(self._tremor, 0)
        return np.clip(arm.from_radians(arm.to_radians(joints)), *self._limits)  # a leader arm has encoders too

    def _wander(self, value: np.ndarray, spread: float, memory: float) -> np.ndarray:
        """The next value of noise that is correlated in time, with the standard deviation `spread`."""
        return memory * value + spread * (1 - memory**2) ** 0.5 * self._random.normal(size=value.shape)


def _hand_at(centre: np.ndarray, facing: float, offset: float, gripper: float) -> np.ndarray:
    """The pose that has `centre` at `offset` from the roll axis, and the moving jaw in the direction `facing`."""
    point = centre[:2] - offset * np.array([cos(radians(facing)), sin(radians(facing))])
    bearing = _bearing(point)
    return np.array([-bearing, dist(point, arm.PAN_AXIS), centre[2], _pitch_at(centre[2]), facing - bearing, gripper])


def _centre_of(pose: np.ndarray) -> np.ndarray:
    """(3,): where a cube that is held squarely would be."""
    bearing, facing = np.radians([-pose[PAN], pose[ROLL] - pose[PAN]])
    x, y = arm.PAN_AXIS + np.dot(
        [[cos(bearing), cos(facing)], [sin(bearing), sin(facing)]], [pose[RADIUS], arm.HELD_OFFSET]
    )
    return np.array([x, y, pose[HEIGHT]])


def _bearing(point: np.ndarray) -> float:
    return degrees(atan2(point[1] - arm.PAN_AXIS[1], point[0] - arm.PAN_AXIS[0]))


def _pitch_at(height: float) -> float:
    """Straight down near the table. Higher up, the wrist cannot bend that far."""
    return 90 - 350 * max(0.0, height - 1.7 * CUBE)
