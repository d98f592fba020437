"""Judges a policy on recorded episodes, for robots that have no simulator."""

from diffpolicy.evaluation.offline.report import OfflineReport, action_errors, evaluate_offline

__all__ = ["OfflineReport", "action_errors", "evaluate_offline"]
