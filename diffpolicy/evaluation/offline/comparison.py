"""Paired differences between two policies' errors on the same episodes: `comparison.json` and `comparison.png`."""

from pathlib import Path
from typing import Any

import numpy as np

from diffpolicy.evaluation.offline.plots import draw_comparison
from diffpolicy.evaluation.offline.report import OfflineReport, describe_groups
from diffpolicy.evaluation.report import FORMAT_VERSION
from diffpolicy.evaluation.statistics import student_mean
from diffpolicy.utils.files import write_json
from diffpolicy.utils.text import counted


def compare_offline(first: OfflineReport, second: OfflineReport, folder: Path) -> str:
    """Over the steps that both execute, since later ones always err more. Returns its summary."""
    steps = min(first.evidence.steps, second.evidence.steps)

    def differences(**part: Any) -> np.ndarray:
        ours, theirs = (each.evidence.errors["policy"].by_episode(steps, **part) for each in (first, second))
        return ours - theirs

    total, breakdown = student_mean(differences()), first.breakdown(differences)
    assert total
    lower = "first" if total.high < 0 else "second" if total.low > 0 else None
    content = {"action_error": {"estimate": total.as_json(), "lower": lower}, "steps": steps}
    groups = {name: {label: each.as_json() for label, each in group.items()} for name, group in breakdown.items()}
    write_json(folder / "comparison.json", {"format_version": FORMAT_VERSION, **content, **groups})
    heading = f"First minus second, over {counted(steps, 'step')} in each of {counted(len(first.episodes), 'episode')}"
    result = f"{total.describe('+.3g')}: {f'the {lower} errs less' if lower else 'within noise'}"
    draw_comparison(folder / "comparison.png", f"{heading}\nMean error {result}", breakdown)
    lines = [f"\n{heading}", f"Error     {result}", *describe_groups(breakdown, "+.3g")]
    return "\n".join([*lines, f"Results   {folder / 'comparison.json'}", f"Plot      {folder / 'comparison.png'}"])
