"""Meta-World: its tasks and their scripted demonstrations."""

from diffpolicy.envs.metaworld.demos import MetaWorldExpert

__all__ = ["MetaWorldExpert"]
