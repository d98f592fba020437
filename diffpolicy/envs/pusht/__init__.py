"""Push-T: its simulator, scripted expert and demonstrations."""

from diffpolicy.envs.pusht.demos import PushTExpert
from diffpolicy.envs.pusht.env import PushT

__all__ = ["PushT", "PushTExpert"]
