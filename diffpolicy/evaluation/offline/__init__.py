"""Judges a policy on recorded episodes, for robots that have no simulator."""

from diffpolicy.evaluation.offline.report import action_errors, evaluate_offline, training_sample

__all__ = ["action_errors", "evaluate_offline", "training_sample"]
