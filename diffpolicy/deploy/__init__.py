"""From a checkpoint to a robot: serving, control without pauses, and export."""

from diffpolicy.deploy.session import RealTimeAgent

__all__ = ["RealTimeAgent"]
