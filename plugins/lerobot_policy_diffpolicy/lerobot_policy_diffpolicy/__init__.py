"""LeRobot imports this package, which registers the policy type, and finds the rest by their names."""

from lerobot_policy_diffpolicy.configuration_diffpolicy import DiffpolicyConfig

__all__ = ["DiffpolicyConfig"]
