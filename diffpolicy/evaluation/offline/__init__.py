"""Judges a policy on recorded episodes, for robots that have no simulator."""

from diffpolicy.evaluation.offline.comparison import compare_offline
from diffpolicy.evaluation.offline.report import OfflineReport, action_errors, evaluate_offline, training_sample

__all__ = ["OfflineReport", "action_errors", "compare_offline", "evaluate_offline", "training_sample"]
