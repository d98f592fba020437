"""The picture of an offline evaluation."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from diffpolicy.utils.files import staged

MAX_TRACES = 12
MAX_NAMED_BARS = 48
POLICY, HOLD_STILL = "tab:blue", "tab:gray"


class Errors(NamedTuple):
    total: float
    by_column: list[float]
    by_step: list[float]
    by_step_and_column: list[list[float]]


class Trace(NamedTuple):
    """One episode in consecutive chunks: (chunks, steps, A), NaN past its end."""

    predicted: np.ndarray
    recorded: np.ndarray


def draw_report(path: Path, policy: Errors, hold_still: Errors, trace: Trace, labels: Sequence[str]) -> None:
    spans = np.nanmax(trace.recorded, axis=(0, 1)) - np.nanmin(trace.recorded, axis=(0, 1))
    columns = sorted(np.argsort(-spans, kind="stable")[:MAX_TRACES])
    across = min(3, len(columns))
    down = math.ceil(len(columns) / across)
    figure = Figure(figsize=(12, 4 + 1.8 * down), layout="constrained")
    grid = figure.add_gridspec(2, 1, height_ratios=[3.6, 0.4 + 1.8 * down])
    top, bottom = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    by_step, by_column = top.subplots(1, 2, width_ratios=[1, 2])
    _draw_by_step(by_step, policy, hold_still, executed=trace.predicted.shape[1])
    _draw_by_column(by_column, policy, hold_still, labels)
    which = f", in the {MAX_TRACES} columns that move most" if len(labels) > MAX_TRACES else ""
    bottom.suptitle(f"One episode: sampled chunks (blue) over recorded actions (black){which}")
    for place, column in enumerate(columns, start=1):
        _draw_trace(bottom.add_subplot(down, across, place), trace, column, labels[column])
    with staged(path) as draft, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a column named in a script that the font lacks
        figure.savefig(draft, dpi=90)


def _draw_by_step(axes: Axes, policy: Errors, hold_still: Errors, executed: int) -> None:
    axes.axvspan(-0.5, executed - 0.5, color=POLICY, alpha=0.08, label="executed")
    axes.plot(policy.by_step, "o-", color=POLICY, label="policy")
    axes.plot(hold_still.by_step, "o-", color=HOLD_STILL, label="hold still")
    axes.set(title="Mean error by step", xlabel="steps after the newest observation", ylim=(0, None))
    axes.legend()


def _draw_by_column(axes: Axes, policy: Errors, hold_still: Errors, labels: Sequence[str]) -> None:
    places = np.arange(len(labels))
    axes.bar(places - 0.2, policy.by_column, 0.4, color=POLICY)
    axes.bar(places + 0.2, hold_still.by_column, 0.4, color=HOLD_STILL)
    axes.set_title("Mean error by column, over the executed steps")
    if len(labels) <= MAX_NAMED_BARS:
        axes.set_xticks(places, [label[-24:] for label in labels], rotation=60, ha="right", size=7, parse_math=False)


def _draw_trace(axes: Axes, trace: Trace, column: int, label: str) -> None:
    chunks, steps, _ = trace.predicted.shape
    axes.plot(trace.recorded[..., column].ravel(), color="black", linewidth=1)
    axes.plot(
        np.arange(chunks * steps).reshape(chunks, steps).T,
        trace.predicted[..., column].T,
        ".-",
        color=POLICY,
        linewidth=1,
        markersize=1.5,
    )
    axes.set_title(label[-48:], size=9, parse_math=False)
    axes.tick_params(labelsize=7)
