"""robomimic's benchmarks, and any other task of robosuite. There is no scripted expert: demonstrations are people's."""

from diffpolicy.envs.robomimic.env import Robomimic
from diffpolicy.envs.robomimic.replay import RobomimicReplay

__all__ = ["Robomimic", "RobomimicReplay"]
