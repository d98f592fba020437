"""gym-aloha's models, start states and rewards, stepped with plain MuJoCo: gym-aloha draws three frames a step."""

import sys
from collections.abc import Iterable, Mapping
from functools import lru_cache
from importlib.metadata import version
from importlib.util import find_spec
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, PositiveInt

from diffpolicy.envs.camera import Camera, draw_cheaply
from diffpolicy.envs.environment import Outcome
from diffpolicy.registry import ENVS
from diffpolicy.utils.errors import import_extra, require

Task = Literal["transfer_cube", "insertion"]
Side = Annotated[int, Field(ge=8, le=2048)]

OBJECT_COLUMNS = {"transfer_cube": 7, "insertion": 14}  # a position and a quaternion each: the cube; the peg and socket
CAMERAS = {"top": "top", "angle": "angle", "vis": "front_close"}  # by their names in recordings, and in the model
SPELLINGS = {
    "joints": ("joints", "observation.state", "observations/qpos", "qpos", "agent_pos"),
    "velocities": ("velocities", "observation.velocity", "observations/qvel", "qvel"),
    "objects": ("objects", "observation.environment_state", "observations/env_state", "env_state"),
    **{name: (name, f"observation.images.{name}", f"observations/images/{name}") for name in CAMERAS},
}
"""Ours first, then LeRobot's and ACT's, so that a policy is rolled out with its dataset's keys."""
NAMES = {key: name for name, keys in SPELLINGS.items() for key in keys}
IMAGE_SIZE, VIDEO_SIZE = (96, 128), (240, 320)

# Each arm has six joints and two fingers. Actions and `joints` have the left finger alone, from 0 (closed) to 1 (open).
ROBOT_JOINTS = 16
OBSERVED_JOINTS, GRIPPERS, RIGHT_FINGERS = np.r_[0:7, 8:15], [6, 13], [7, 15]
LEFT_GRIPPER, RIGHT_GRIPPER = "vx300s_left/10_left_gripper_finger", "vx300s_right/10_right_gripper_finger"
SOCKET = ("socket-1", "socket-2", "socket-3", "socket-4")
MAX_REWARD = 4


@ENVS.register("aloha")
class Aloha:
    """Actions are 14 joint targets. Frames are `image_size` (height, width); with `shadows`, they are gym-aloha's own.

    Training fills in the settings that are None from the data.
    """

    action_dim, fps = 14, 50

    def __init__(
        self,
        task: Task | None = None,
        image_size: tuple[Side, Side] | None = None,
        shadows: bool | None = None,
        max_steps: PositiveInt = 400,
    ) -> None:
        self._constants, self._poses = import_gym_aloha()
        self._mujoco = import_extra("mujoco", "aloha")
        self.task, self.max_steps = task or "transfer_cube", max_steps
        path = str(self._constants.ASSETS_DIR / f"bimanual_viperx_{self.task}.xml")
        self._model = _compiled(path, bool(shadows))
        self._data = self._mujoco.MjData(self._model)
        self._substeps = round(1 / self.fps / self._model.opt.timestep)
        self._geoms = [self._model.geom(number).name for number in range(self._model.ngeom)]

        height, width = image_size or IMAGE_SIZE
        self._cameras = {key: Camera(self._model, self._data, name, width, height) for key, name in CAMERAS.items()}
        self._video = Camera(_compiled(path, False), self._data, "angle", VIDEO_SIZE[1], VIDEO_SIZE[0])
        shapes = {"joints": (14,), "velocities": (14,), "objects": (OBJECT_COLUMNS[self.task],)}
        self.obs_shapes: Mapping[str, tuple[int, ...]] = {
            key: shapes.get(name, (height, width, 3)) for key, name in NAMES.items()
        }

    def reset(self, seed: int) -> None:
        is_transfer = self.task == "transfer_cube"
        poses = [self._poses.sample_box_pose(seed)] if is_transfer else self._poses.sample_insertion_pose(seed)
        self._mujoco.mj_resetData(self._model, self._data)
        self._warm_start()
        self._data.qpos[:] = np.concatenate([self._constants.START_ARM_POSE, *poses])
        self._data.ctrl[:] = self._constants.START_ARM_POSE
        for _ in range(2):  # once for gym-aloha's task, and once for the environment around it
            self._warm_start()
        self._steps = 0

    def place(self, joints: np.ndarray, objects: np.ndarray) -> None:
        """Put the arms and the objects where a recording has them. Velocities and right fingers are kept."""
        self._data.qpos[OBSERVED_JOINTS] = self._in_metres(joints)
        self._data.qpos[ROBOT_JOINTS:] = objects
        self._mujoco.mj_step1(self._model, self._data)

    def step(self, action: np.ndarray) -> Outcome:
        targets = self._in_metres(action)
        self._data.ctrl[OBSERVED_JOINTS], self._data.ctrl[RIGHT_FINGERS] = targets, -targets[GRIPPERS]
        self._mujoco.mj_step(self._model, self._data, self._substeps)
        self._mujoco.mj_step1(self._model, self._data)  # or contacts and frames would be a substep behind
        self._steps += 1
        contacts = {(self._geoms[first], self._geoms[second]) for first, second in self._data.contact.geom.tolist()}
        reward = (transfer_reward if self.task == "transfer_cube" else insertion_reward)(contacts)
        success = reward == MAX_REWARD
        return Outcome(reward / MAX_REWARD, success, done=success or self._steps >= self.max_steps)

    def observe(self, keys: Iterable[str]) -> dict[str, np.ndarray]:
        return {key: self._observe(NAMES[key]) for key in keys}

    def render(self) -> np.ndarray:
        return self._video.image()

    def close(self) -> None:
        for camera in (*self._cameras.values(), self._video):
            camera.close()

    def _warm_start(self) -> None:
        """`mj_forward` without the actuators, as dm_control resets. Grasps magnify even the solver's last digit."""
        for stage in (self._mujoco.mj_step1, self._mujoco.mj_fwdAcceleration, self._mujoco.mj_fwdConstraint):
            stage(self._model, self._data)

    def _observe(self, name: str) -> np.ndarray:
        if name in CAMERAS:
            return self._cameras[name].image()
        if name == "objects":
            values = self._data.qpos[ROBOT_JOINTS:]
        elif name == "joints":
            values = self._data.qpos[OBSERVED_JOINTS]
            values[GRIPPERS] = self._constants.normalize_puppet_gripper_position(values[GRIPPERS])
        else:
            values = self._data.qvel[OBSERVED_JOINTS]
            values[GRIPPERS] = self._constants.normalize_puppet_gripper_velocity(values[GRIPPERS])
        return values.astype(np.float32)

    def _in_metres(self, joints: np.ndarray) -> np.ndarray:
        """(14,), with each gripper's opening as its left finger's position."""
        positions = np.array(joints, np.float64)
        positions[GRIPPERS] = self._constants.unnormalize_puppet_gripper_position(positions[GRIPPERS])
        return positions


def transfer_reward(contacts: set[tuple[str, str]]) -> int:
    """1 and 2: the right gripper touches the cube, and lifts it. 3 and 4: likewise the left."""
    is_lifted = ("red_box", "table") not in contacts
    if ("red_box", LEFT_GRIPPER) in contacts:
        return 3 + is_lifted
    return 1 + is_lifted if ("red_box", RIGHT_GRIPPER) in contacts else 0


def insertion_reward(contacts: set[tuple[str, str]]) -> int:
    """1: both parts are gripped. 2: and lifted. 3: they meet in the air. 4: the peg reaches the socket's pin."""
    if ("red_peg", "pin") in contacts:
        return 4
    are_lifted = all((part, "table") not in contacts for part in ("red_peg", *SOCKET))
    if are_lifted and any(("red_peg", wall) in contacts for wall in SOCKET):
        return 3
    are_gripped = ("red_peg", RIGHT_GRIPPER) in contacts and any((wall, LEFT_GRIPPER) in contacts for wall in SOCKET)
    return 1 + are_lifted if are_gripped else 0


def import_gym_aloha() -> tuple[Any, Any]:
    """Its constants and its samplers of poses, neither of which imports dm_control."""
    require(
        sys.version_info < (3, 13) or find_spec("gym_aloha"),
        "This needs gym-aloha. In diffpolicy's folder, run: pip install '.[aloha]' && pip install --no-deps gym-aloha",
    )
    constants, poses = (import_extra(f"gym_aloha.{module}", "aloha") for module in ("constants", "utils"))
    found = version("gym-aloha")
    require(
        found.startswith("0.1."),
        f"gym-aloha {found} is installed, and only 0.1 is supported. Run: pip install --no-deps 'gym-aloha==0.1.*'",
    )
    return constants, poses


@lru_cache(maxsize=4)
def _compiled(path: str, shadows: bool) -> Any:
    """Never changed afterwards, so all simulators in a process share it."""
    from mujoco import MjModel

    model = MjModel.from_xml_path(path)
    if not shadows:
        draw_cheaply(model)
    return model
