"""Generative processes: how a denoiser is trained, and how actions are drawn from it."""

from diffpolicy.processes.process import Process

__all__ = ["Process"]
