"""An SO-101 that moves cubes, with the keys, units and rate that LeRobot records it in."""

from collections.abc import Iterable, Mapping
from copy import copy
from itertools import combinations
from math import atan2, dist
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, PositiveInt

from diffpolicy.envs.camera import Camera
from diffpolicy.envs.environment import Outcome
from diffpolicy.envs.so101 import arm, scene
from diffpolicy.envs.so101.scene import CUBE
from diffpolicy.registry import ENVS
from diffpolicy.utils.errors import import_extra, require

Task = Literal["tray", "stack", "colours"]
Pixels = Annotated[int, Field(ge=16, le=2048)]

JOINTS, OBJECTS, SENTENCE = "observation.state", "observation.environment_state", "task"
CAMERAS = {"observation.images.front": "front", "observation.images.wrist": "wrist"}
CUBE_COLUMNS = "x", "y", "z", "cos_4yaw", "sin_4yaw"  # a cube looks the same after a quarter of a turn
CUBES = {"tray": 1, "stack": 2, "colours": 3}
INTO_TRAY = np.array([f"Put the {colour} cube in the tray." for colour in scene.COLOURS])
OTHER_WORDINGS = (
    "Pick up the {} block and drop it in the bin.",
    "The {} one goes in the container, please.",
    "Tidy the {} brick away into the tray.",
    "Could you place the cube that is {} on the tray?",
)
STACK = np.array(["Put the red cube on the green cube."])

FIELD = np.array([[0.16, -0.05], [0.26, 0.1]])  # the corners of where cubes start
CUBE_SPACING = 0.06  # leaves room for the open jaws
HOME_SPREAD = 3.0  # degrees
HEIGHT, WIDTH, VIDEO_HEIGHT, VIDEO_WIDTH = 96, 128, 192, 256
SUBSTEPS, MAX_STEPS = 4, 600
RESTING_DRIFT, RESTING_STEPS, HEIGHT_TOLERANCE = 0.001, 6, 0.003
NEAR, FAR = 0.06, 0.25  # the hand is about to grasp; the cube has only begun its way
MOVED_BY, CANDIDATES = (0.03, 0.05), 500


@ENVS.register("so101")
class SO101:
    """Actions are six joint targets in degrees, but the gripper's from 0 to 100. Joints follow three steps behind.

    In `colours`, seeds take the cubes in turn; with `wrong_sentence`, an episode is told to take another, and
    `reworded` tells it in words that no demonstration has. The settings from `light` on change the scene, by the
    episode's seed, and leave the starting positions as they are.
    """

    action_dim, fps = 6, 30

    def __init__(
        self,
        task: Task = "tray",
        max_steps: PositiveInt = MAX_STEPS,
        stop_on_success: bool = True,
        height: Pixels = HEIGHT,
        width: Pixels = WIDTH,
        wrong_sentence: bool = False,
        light: bool = False,
        knocked_camera: bool = False,
        clutter: bool = False,
        grey_table: bool = False,
        moved_cube: bool = False,
        reworded: bool = False,
    ) -> None:
        require(task == "colours" or not wrong_sentence, f"env.wrong_sentence needs env.task=colours, not {task}.")
        require(task == "colours" or not reworded, f"env.reworded needs env.task=colours, not {task}.")
        self.task, self.max_steps, self._stop_on_success = task, max_steps, stop_on_success
        self._wrong_sentence, self._reworded, self._moved_cube = wrong_sentence, reworded, moved_cube
        self._light, self._knocked_camera, self._clutter = light, knocked_camera, clutter
        self.obs_shapes: Mapping[str, tuple[int, ...]] = {
            JOINTS: (self.action_dim,),
            OBJECTS: (CUBES[task] * len(CUBE_COLUMNS),),
            SENTENCE: (),
            **dict.fromkeys(CAMERAS, (height, width, 3)),
        }
        self._mujoco = import_extra("mujoco", "so101")
        self._usual_model = scene.compiled(CUBES[task], has_tray=task != "stack")
        self.model = model = copy(self._usual_model)
        self.data = data = self._mujoco.MjData(model)
        if grey_table:
            model.geom("table").matid = model.material("grey").id
        self.cubes = data.qpos[self.action_dim :].reshape(-1, 7)  # a view of positions and quaternions
        self._hand = data.site("grasp").xpos
        self._cube_geoms = [model.geom(colour).id for colour in list(scene.COLOURS)[: CUBES[task]]]
        self._jaw_geoms = {model.geom(name).id for name in ("fixed_jaw", "moving_jaw")}
        self._arm_geoms = set(np.flatnonzero(model.geom_contype == scene.ARM_COLLISION_BIT).tolist())
        self._cameras = {key: Camera(model, data, name, width, height, scene="so101") for key, name in CAMERAS.items()}
        self._video = [Camera(model, data, name, VIDEO_WIDTH, VIDEO_HEIGHT, scene="so101") for name in CAMERAS.values()]

    def reset(self, seed: int) -> None:
        # A generator for each purpose, so that no setting changes what another draws.
        start, sentence, light, camera, clutter, self._mover = np.random.default_rng(seed).spawn(6)
        if self._light:
            scene.change_light(self.model, self._usual_model, light)
        if self._knocked_camera:
            scene.knock_camera(self.model, self._usual_model, camera)
        if self._clutter:
            scene.add_clutter(self.model, clutter)
        self.target = seed % len(self.cubes) if self.task == "colours" else 0  # the cube to move
        told = (self.target + (sentence.integers(1, len(self.cubes)) if self._wrong_sentence else 0)) % len(self.cubes)
        self._sentence = (STACK if self.task == "stack" else INTO_TRAY)[told, ...]  # one width, to be stored together
        if self._reworded:
            self._sentence = np.array(sentence.choice(OTHER_WORDINGS).format(list(scene.COLOURS)[told]))

        self._mujoco.mj_resetData(self.model, self.data)
        self.starts = _spaced_positions(start, len(self.cubes))
        for cube, position in zip(self.cubes, self.starts, strict=True):
            cube[:] = *position, CUBE / 2, *scene.yaw_quaternion(start.uniform(0, 2 * np.pi))
        self.last_action = arm.HOME + np.append(start.uniform(-HOME_SPREAD, HOME_SPREAD, self.action_dim - 1), 0)
        self.data.qpos[: self.action_dim] = self.data.act[:] = arm.to_radians(self.last_action)
        self._mujoco.mj_forward(self.model, self.data)
        self._steps, self._will_move_cube = 0, self._moved_cube
        self._resting_since, self._resting_at = 0, self.cubes[self.target, :3].tolist()

    def step(self, action: np.ndarray) -> Outcome:
        # A target reaches the servos one step late, and they ease towards it.
        self.data.ctrl[:] = arm.to_radians(self.last_action)
        self.last_action = np.array(action, np.float64)
        self._mujoco.mj_step(self.model, self.data, SUBSTEPS)
        self._steps += 1
        position = self.cubes[self.target, :3].tolist()
        reach = dist(self._hand.tolist(), position)
        if self._will_move_cube and reach < NEAR:
            self._move_cube()
        # Or emptying the table into the tray would succeed without the sentence.
        has_failed = self.task == "colours" and any(map(self.is_placed, {0, 1, 2} - {self.target}))
        # Rest is judged by position, since a box that stands on another can chatter.
        if has_failed or not self.is_placed(self.target) or dist(position, self._resting_at) > RESTING_DRIFT:
            self._resting_since, self._resting_at = self._steps, position
        if success := self._steps - self._resting_since >= RESTING_STEPS:
            score = 1.0
        elif reach < CUBE and position[2] > CUBE / 2 + HEIGHT_TOLERANCE and self.is_held(self.target):
            score = 0.5 + 0.25 * max(0.0, 1 - dist(position, self.destination()) / FAR)
        else:
            score = 0.25 * max(0.0, 1 - reach / NEAR)
        return Outcome(
            score, success, has_failed or (success and self._stop_on_success) or self._steps >= self.max_steps
        )

    def observe(self, keys: Iterable[str]) -> dict[str, np.ndarray]:
        return {key: self._observe(key) for key in keys}

    def render(self) -> np.ndarray:
        """The front and the wrist camera, side by side."""
        return np.hstack([self._draw(camera) for camera in self._video])

    def close(self) -> None:
        for camera in (*self._cameras.values(), *self._video):
            camera.close()

    def joints(self) -> np.ndarray:
        return arm.from_radians(self.data.qpos[: self.action_dim])

    def yaw(self, cube: int) -> float:
        """Of the cube's most level axis, so that it does not matter which face is up. In radians."""
        axes = np.empty(9)
        self._mujoco.mju_quat2Mat(axes, self.cubes[cube, 3:])
        x, y, _ = min(axes.reshape(3, 3).T.tolist(), key=lambda axis: abs(axis[2]))
        return atan2(y, x)

    def destination(self) -> np.ndarray:
        """(3,): where the cube's centre should come to rest."""
        return np.array([*self.cubes[1, :2], 1.5 * CUBE] if self.task == "stack" else [*scene.TRAY_CENTRE, CUBE / 2])

    def is_held(self, cube: int) -> bool:
        return self._jaw_geoms <= self._touching(cube)

    def is_placed(self, cube: int) -> bool:
        """At the destination, and let go of."""
        x, y, z = np.abs(self.cubes[cube, :3] - self.destination()).tolist()
        return (
            max(x, y) < (CUBE / 2 if self.task == "stack" else scene.TRAY_HALF_WIDTH)
            and z < HEIGHT_TOLERANCE
            and not self._arm_geoms & self._touching(cube)
        )

    def _touching(self, cube: int) -> set[int]:
        return {geom for pair in self.data.contact.geom.tolist() if self._cube_geoms[cube] in pair for geom in pair}

    def _move_cube(self) -> None:
        """To a place in the field that is clear of the other cubes and the hand, or else the clearest."""
        self._will_move_cube = False
        places = np.column_stack(
            [self._mover.uniform(FIELD[0], FIELD[1], (CANDIDATES, 2)), np.full(CANDIDATES, CUBE / 2)]
        )
        shifts = np.linalg.norm(places - self.cubes[self.target, :3], axis=1)
        obstacles = np.vstack([np.delete(self.cubes[:, :3], self.target, axis=0), self._hand])
        room = np.linalg.norm(places[:, None] - obstacles, axis=2).min(axis=1)
        merit = np.minimum(room, CUBE_SPACING) - (np.clip(shifts, *MOVED_BY) != shifts)
        self.cubes[self.target, :3] = places[merit.argmax()]

    def _observe(self, key: str) -> np.ndarray:
        if key in CAMERAS:
            return self._draw(self._cameras[key])
        if key == OBJECTS:
            turns = [4 * self.yaw(cube) for cube in range(len(self.cubes))]
            return np.column_stack([self.cubes[:, :3], np.cos(turns), np.sin(turns)]).astype(np.float32).ravel()
        return self._sentence.copy() if key == SENTENCE else self.joints().astype(np.float32)

    def _draw(self, camera: Camera) -> np.ndarray:
        # A step leaves the bodies' poses one substep behind the joints. The next step does not depend on them.
        self._mujoco.mj_kinematics(self.model, self.data)
        self._mujoco.mj_camlight(self.model, self.data)
        return camera.image()


def _spaced_positions(random: np.random.Generator, count: int) -> np.ndarray:
    """(count, 2), anywhere in the field."""
    while True:
        positions = random.uniform(FIELD[0], FIELD[1], (count, 2))
        if all(dist(*pair) >= CUBE_SPACING for pair in combinations(positions, 2)):
            return positions
