"""The pictures of an offline evaluation and of a comparison."""

import math
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from diffpolicy.evaluation.offline.findings import Evidence
from diffpolicy.evaluation.statistics import Estimate
from diffpolicy.utils.files import staged
from diffpolicy.utils.text import printable

MAX_TRACES = 9
MAX_NAMED_BARS = 48
COLOURS = {"policy": "tab:blue", "hold_still": "tab:gray", "average_plan": "tab:purple"}

Breakdown = dict[str, dict[str, Estimate]]
"""A way to group the errors, such as by phase -> each group's."""


def draw_report(
    path: Path, verdict: str, evidence: Evidence, breakdown: Breakdown, predicted: np.ndarray, recorded: np.ndarray
) -> None:
    """The last two are one episode's actions in consecutive chunks: (chunks, steps, A)."""
    spans = np.nanmax(recorded, axis=(0, 1)) - np.nanmin(recorded, axis=(0, 1))
    columns = sorted(np.argsort(-spans, kind="stable")[:MAX_TRACES])
    across = min(3, len(columns))
    down = math.ceil(len(columns) / across)
    figure = Figure(figsize=(12, 4.6 + 1.8 * down), layout="constrained")
    figure.suptitle(textwrap.fill(verdict, 130), weight="bold", size=10, parse_math=False)
    grid = figure.add_gridspec(2, height_ratios=[3.6, 0.4 + 1.8 * down])
    top, bottom = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    by_step, *others = top.subplots(1, 1 + len(breakdown))
    by_step.axvspan(-0.5, evidence.steps - 0.5, color=COLOURS["policy"], alpha=0.08, label="executed")
    for name, errors in evidence.errors.items():
        by_step.plot(errors.by_step_and_column().mean(1), ".-", color=COLOURS[name], label=name.replace("_", " "))
    by_step.set(title="Mean error by step", xlabel="steps after the newest observation", ylim=(0, None))
    by_step.legend(fontsize=8)
    _draw_breakdown(others, breakdown)
    bottom.suptitle("One episode: recorded actions (black), and chunks from the recorded observations (blue)")
    times = np.arange(math.prod(predicted.shape[:2])).reshape(predicted.shape[:2])
    for place, column in enumerate(columns, start=1):
        axes = bottom.add_subplot(down, across, place)
        axes.plot(recorded[..., column].ravel(), color="black", linewidth=1)
        axes.plot(times.T, predicted[..., column].T, ".-", color=COLOURS["policy"], linewidth=1, markersize=1.5)
        axes.set_title(evidence.labels[column][-48:], size=9, parse_math=False)
        axes.tick_params(labelsize=7)
    _save(figure, path)


def draw_comparison(path: Path, title: str, breakdown: Breakdown) -> None:
    figure = Figure(figsize=(12, 4), layout="constrained")
    figure.suptitle(title, weight="bold", size=10, parse_math=False)
    _draw_breakdown(figure.subplots(1, len(breakdown)), breakdown)
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with staged(path) as draft, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a column named in a script that the font lacks
        figure.savefig(draft, dpi=90)


def _draw_breakdown(panels: Sequence[Axes], breakdown: Breakdown) -> None:
    for axes, (name, groups) in zip(panels, breakdown.items(), strict=True):
        means, margins = zip(*((each.mean, each.high - each.mean) for each in groups.values()), strict=True)
        axes.bar(range(len(groups)), means, color=COLOURS["policy"])
        axes.errorbar(range(len(groups)), means, np.nan_to_num(margins), fmt="none", color="black", linewidth=1)
        axes.set_title(name.replace("_", " ").capitalize())
        if len(groups) <= MAX_NAMED_BARS:
            short = [printable(label[-24:]) for label in groups]
            axes.set_xticks(range(len(groups)), short, rotation=60, ha="right", size=7, parse_math=False)
