"""Any Gymnasium environment."""

from diffpolicy.envs.gym.env import GymnasiumEnv

__all__ = ["GymnasiumEnv"]
