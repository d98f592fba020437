"""A policy: transforms, normaliser, encoder, denoiser and process, saved and run as one."""

from diffpolicy.policy.agent import Agent
from diffpolicy.policy.policy import Policy

__all__ = ["Agent", "Policy"]
