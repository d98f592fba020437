"""The description of a robot's actions, and how it is found from demonstrations."""

from diffpolicy.robot.spec import ActionColumn, RobotSpec

__all__ = ["ActionColumn", "RobotSpec"]
