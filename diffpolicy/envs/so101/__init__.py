"""The SO-101 arm on a table, with its scripted demonstrator."""

from diffpolicy.envs.so101.demos import SO101Expert
from diffpolicy.envs.so101.env import SO101

__all__ = ["SO101", "SO101Expert"]
