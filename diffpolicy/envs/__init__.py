"""Simulators to roll a policy out in."""

from diffpolicy.envs.environment import Environment, Outcome

__all__ = ["Environment", "Outcome"]
