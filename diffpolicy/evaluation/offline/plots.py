"""The picture of an offline evaluation."""

import math
import textwrap
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from diffpolicy.evaluation.offline.findings import BASELINES, OfflineReport
from diffpolicy.utils.files import staged

MAX_TRACES = 9
MAX_NAMED_BARS = 48
COLOURS = {
    "average_plan": "tab:purple",
    "policy": "tab:blue",
    "hold_still": "tab:gray",
    "coast": "tab:olive",
    "nearest_neighbours": "tab:pink",
}


class Trace(NamedTuple):
    """One episode in consecutive chunks: (chunks, steps, A), NaN past its end."""

    predicted: np.ndarray
    recorded: np.ndarray
    replayed: np.ndarray | None
    """(N,A), on the lag model."""


def draw_report(path: Path, report: OfflineReport, trace: Trace) -> None:
    spans = np.nanmax(trace.recorded, axis=(0, 1)) - np.nanmin(trace.recorded, axis=(0, 1))
    columns = sorted(np.argsort(-spans, kind="stable")[:MAX_TRACES])
    across = min(3, len(columns))
    down = math.ceil(len(columns) / across)
    figure = Figure(figsize=(12, 4.6 + 1.8 * down), layout="constrained")
    figure.suptitle(textwrap.fill(report.verdict(), 130), weight="bold", size=10, parse_math=False)
    grid = figure.add_gridspec(2, height_ratios=[3.6, 0.4 + 1.8 * down])
    top, bottom = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    by_step, by_column, by_episode = top.subplots(1, 3, width_ratios=[3, 4, 2])
    _draw_by_step(by_step, report, executed=trace.predicted.shape[1])
    _draw_bars(by_column, "By column, over the executed steps", report.labels, report.errors["policy"].by_column)
    by_column.plot(report.errors["hold_still"].by_column, "_", color=COLOURS["hold_still"], markersize=10, mew=2)
    _draw_bars(by_episode, "By episode", list(report.by_episode), list(report.by_episode.values()))
    replayed = "; closed loop on the lag model (orange)" * (trace.replayed is not None)
    bottom.suptitle(f"One episode: recorded actions (black); chunks from the recorded observations (blue){replayed}")
    for place, column in enumerate(columns, start=1):
        _draw_trace(bottom.add_subplot(down, across, place), trace, column, report.labels[column])
    with staged(path) as draft, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a column named in a script that the font lacks
        figure.savefig(draft, dpi=90)


def _draw_by_step(axes: Axes, report: OfflineReport, executed: int) -> None:
    axes.axvspan(-0.5, executed - 0.5, color=COLOURS["policy"], alpha=0.08, label="executed")
    for name, errors in report.errors.items():
        axes.plot(errors.by_step, ".-", color=COLOURS[name], label=BASELINES.get(name, name))
    axes.set(title="Mean error by step", xlabel="steps after the newest observation", ylim=(0, None))
    axes.legend(fontsize=8)


def _draw_bars(axes: Axes, title: str, labels: list[str], errors: list[float]) -> None:
    axes.bar(range(len(labels)), errors, color=COLOURS["policy"])
    axes.set_title(title)
    if len(labels) <= MAX_NAMED_BARS:
        short = [label[-24:] for label in labels]
        axes.set_xticks(range(len(labels)), short, rotation=60, ha="right", size=7, parse_math=False)


def _draw_trace(axes: Axes, trace: Trace, column: int, label: str) -> None:
    chunks, steps, _ = trace.predicted.shape
    times = np.arange(chunks * steps).reshape(chunks, steps).T
    axes.plot(trace.recorded[..., column].ravel(), color="black", linewidth=1)
    axes.plot(times, trace.predicted[..., column].T, ".-", color=COLOURS["policy"], linewidth=1, markersize=1.5)
    if trace.replayed is not None:
        axes.plot(trace.replayed[: times.size, column], color="tab:orange", linewidth=1)
    axes.set_title(label[-48:], size=9, parse_math=False)
    axes.tick_params(labelsize=7)
