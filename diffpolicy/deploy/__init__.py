"""From a checkpoint to a robot: serving, control without pauses, and export."""

from diffpolicy.deploy.real_time import RealTimeAgent

__all__ = ["RealTimeAgent"]
