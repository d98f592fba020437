"""Dashboards that receive a copy of the local log."""

from diffpolicy.training.loggers.logger import Logger, Record

__all__ = ["Logger", "Record"]
