"""Losses besides the denoiser's."""

from diffpolicy.policy.objectives.objective import Objective

__all__ = ["Objective"]
