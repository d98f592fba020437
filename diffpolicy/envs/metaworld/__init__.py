"""Meta-World: its tasks and their scripted demonstrations."""

from diffpolicy.envs.metaworld.demos import MetaWorldExpert
from diffpolicy.envs.metaworld.env import ID

__all__ = ["ID", "MetaWorldExpert"]
