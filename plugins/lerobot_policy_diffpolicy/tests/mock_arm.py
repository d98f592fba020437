"""An arm with an SO-101's joints and a leader for it, registered with LeRobot, and its commands run in this process."""

import math
import sys
from dataclasses import dataclass
from importlib import import_module
from typing import ClassVar
from unittest.mock import patch

import numpy as np
from lerobot.robots import Robot, RobotConfig
from lerobot.teleoperators import Teleoperator, TeleoperatorConfig

JOINTS = [
    f"{name}.pos" for name in ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper")
]
HOME = dict(zip(JOINTS, (-80.0, -50.0, -20.0, 20.0, 50.0, 80.0), strict=True))
SWING = 10.0


class Device:
    is_connected, is_calibrated = False, True

    def connect(self, calibrate=True):
        self.is_connected = True

    def disconnect(self):
        self.is_connected = False

    def calibrate(self):
        pass

    def configure(self):
        pass


@RobotConfig.register_subclass("mock_arm")
@dataclass
class MockArmConfig(RobotConfig):
    joints: str = ",".join(JOINTS)
    views: str = "front"
    height: int = 96
    width: int = 128
    is_dark: bool = False


class MockArm(Device, Robot):
    """Each joint closes half of the way to its target at each step. Its cameras show the joints as bars."""

    config_class, name = MockArmConfig, "mock_arm"
    commands: ClassVar[list[dict[str, float]]] = []

    def __init__(self, config):
        super().__init__(config)
        self.config, self.cameras = config, dict.fromkeys(config.views.split(","))
        self.pose = {name: HOME.get(name, HOME["gripper.pos"]) for name in config.joints.split(",")}  # if renamed
        MockArm.commands = []

    @property
    def action_features(self):
        return dict.fromkeys(self.pose, float)

    @property
    def observation_features(self):
        return self.action_features | dict.fromkeys(self.cameras, (self.config.height, self.config.width, 3))

    def get_observation(self):
        height, width = self.config.height, self.config.width
        frame = np.zeros((height, width, 3), np.uint8)
        for number, name in enumerate(() if self.config.is_dark else JOINTS):
            length = round(width * (self.pose.get(name, 0) + 100) / 200)
            frame[number * height // 6 : (number + 1) * height // 6, :length] = (220, 40 * number, 30)
        return self.pose | dict.fromkeys(self.cameras, frame)

    def send_action(self, action):
        MockArm.commands.append(dict(action))
        self.pose = {name: (value + action[name]) / 2 for name, value in self.pose.items()}
        return action


@TeleoperatorConfig.register_subclass("mock_leader")
@dataclass
class MockLeaderConfig(TeleoperatorConfig):
    pass


class MockLeader(Device, Teleoperator):
    """Swings each joint about its home."""

    config_class, name, steps = MockLeaderConfig, "mock_leader", 0
    action_features: ClassVar = dict.fromkeys(JOINTS, float)
    feedback_features: ClassVar = {}

    def get_action(self):
        self.steps += 1
        return {name: HOME[name] + SWING * math.sin(self.steps / (8 + n)) for n, name in enumerate(JOINTS)}

    def send_feedback(self, feedback):
        pass


def lerobot(command, *arguments):
    """As `lerobot-COMMAND` on the command line."""
    with patch.object(sys, "argv", [f"lerobot-{command}", *map(str, arguments)]):
        import_module(f"lerobot.scripts.lerobot_{command}").main()


def arm(folder, *options):
    return "--robot.type=mock_arm", f"--robot.calibration_dir={folder}", "--play_sounds=false", *options


def leader(folder):
    return "--teleop.type=mock_leader", f"--teleop.calibration_dir={folder}"


def dataset(root, episodes, seconds):
    settings = {"repo_id": "tests/rollout_arm", "root": root, "single_task": "Swing.", "push_to_hub": "false"}
    settings |= {"num_episodes": episodes, "episode_time_s": seconds, "reset_time_s": 0}
    return [f"--dataset.{name}={value}" for name, value in settings.items()]
