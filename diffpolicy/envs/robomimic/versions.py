"""What it takes to run a task that was recorded with robosuite 1.4 in robosuite 1.5. See also `control.Arm`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from diffpolicy.envs.robomimic.simulator import install, installed_version
from diffpolicy.utils.errors import require

SAME_HARDWARE = ("Panda", "PandaGripper", "default")  # other robots' and grippers' models changed
MOVED_TO_THE_END = ("cubeA_to_cubeB", "hinge_qpos", "handle_qpos", "payload_in_target_bin", "trash_in_trash_bin")
RELATIVE_POSE = re.compile(r"(\w+)_to_robot0_eef_(pos|quat)")


def is_translated(version: str) -> bool:
    """Whether a task of this version needs translating for the installed one. Refuses if it cannot be."""
    require(
        version <= installed_version(),
        f"This task was recorded with robosuite {version}, but {installed_version()} is installed. {install(version)}",
    )
    return version != installed_version()


def require_translatable(condition: object) -> None:
    require(
        condition,
        "This task was recorded with robosuite 1.4, and 1.5 behaves alike only for Panda arms with their own gripper "
        f"and the usual OSC_POSE controller. {install('1.4')}",
    )


def translate_settings(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    hardware = np.hstack([kwargs.get("robots", ""), kwargs.get("gripper_types", "default")])
    controller = kwargs.get("controller_configs")
    require_translatable(all(name in SAME_HARDWARE for name in hardware) and isinstance(controller, dict | list))

    def composite(arm: dict[str, Any]) -> dict[str, Any]:
        meaning = {"input_type": "delta" if arm.get("control_delta", True) else "absolute", "input_ref_frame": "world"}
        return {"type": "BASIC", "body_parts": {"right": arm | meaning | {"gripper": {"type": "GRIP"}}}}

    controllers: Any = controller
    translated = [*map(composite, controllers)] if isinstance(controller, list) else composite(controllers)
    return {**kwargs, "controller_configs": translated}


def object_order(names: Sequence[str]) -> list[str]:
    """The parts of `object` in 1.4's order, given 1.5's."""

    def place(name: str) -> tuple[int, int]:
        if relative := RELATIVE_POSE.fullmatch(name):  # came after its object's pose
            return names.index(f"{relative[1]}_quat"), 1
        return len(names) if name in MOVED_TO_THE_END else names.index(name), 0

    return sorted(names, key=place)


def translate_observations(env: Any, values: dict[str, np.ndarray]) -> None:
    if "gripper_to_cube_pos" in values:
        values["gripper_to_cube_pos"] = -values["gripper_to_cube_pos"]
    for robot in env.robots:
        prefix, hand = robot.robot_model.naming_prefix, robot.robot_model.eef_name["right"]
        values[f"{prefix}eef_vel_lin"] = env.sim.data.get_body_xvelp(hand)
        values[f"{prefix}eef_vel_ang"] = env.sim.data.get_body_xvelr(hand)
