"""Franka Kitchen. It has no scripted expert: its demonstrations are people's."""

from diffpolicy.envs.kitchen.env import Kitchen

__all__ = ["Kitchen"]
