"""`advise`: what to record next, as values and as a sheet of pictures to set the scene by."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from diffpolicy.data.split import positions_of
from diffpolicy.evaluation.video import pictures, side_by_side
from diffpolicy.inspection import coverage
from diffpolicy.inspection.coverage import PHASES, Advice, Moment
from diffpolicy.inspection.recordings import Recordings, holds_policy, open_alone, open_for_policy
from diffpolicy.inspection.sampling import evenly_spaced
from diffpolicy.inspection.trials import INTERVENTION
from diffpolicy.policy.io.storage import find_policy
from diffpolicy.utils.errors import require
from diffpolicy.utils.files import staged
from diffpolicy.utils.text import counted, number, printable

MIN_EPISODES, MAX_EPISODES, MAX_COUNT = 3, 300, 100
SHOWN_VALUES, PANELS_IN_A_ROW = 4, 3


def advise(
    path: str | Path, trials: str | Path | None, successes: Sequence[int] | None, count: int, output: Path | None
) -> dict[str, Any]:
    require(0 < count <= MAX_COUNT, f"--count must be 1 to {MAX_COUNT}. Record those, and ask again.")
    require(trials or successes is None, "--successes names episodes of the trials. Add --trials DIR.")
    require(not output or output.suffix == ".png", f"{output} must end in .png.")
    folder = find_policy(path) if holds_policy(path) else None
    demos = open_for_policy(folder) if folder else open_alone(path)
    recorded = (open_for_policy(folder, trials) if folder else open_alone(trials)) if trials else None
    episodes = demos.trained_on(folder, MAX_EPISODES) if folder else evenly_spaced(demos.episodes, MAX_EPISODES)
    require(len(episodes) >= MIN_EPISODES, f"{path} has too few episodes to compare. Record {MIN_EPISODES} or more.")
    failed = _failed(recorded, successes) if recorded else {}
    advice = coverage.advise([Moment(demos, episode) for episode in episodes], failed, recorded, count)

    def place(moment: Moment) -> dict[str, Any]:
        data, episode, step = moment
        return {"data": str(data.source.path), "episode": data.numbers[episode], "step": step}

    starts, phases = [], []
    for row, times, has_failed in advice.starts:
        state = {name: float(values[row]) for name, values in advice.values.items()}
        starts.append(place(advice.episodes[row]) | {"demonstrations": times, "failed": has_failed, "state": state})
    for phase in advice.phases:
        span = {"from": phase.number / PHASES, "to": (phase.number + 1) / PHASES}
        phases.append(span | {"failures": phase.failures, "gap": phase.gap} | place(phase.example))
    result = {"trials": len(failed), "failures": sum(failed.values()), "starts": starts, "phases": phases}
    if output:
        _draw(advice, captions(result), output)
    return result


def captions(result: dict[str, Any]) -> list[str]:
    """One for each start, and then one for the phase that most needs demonstrations."""
    lines = []
    for rank, start in enumerate(result["starts"], 1):
        like = f"{'failed trial' if start['failed'] else 'episode'} {start['episode']}"
        values = [f"{printable(name)} {number(value)}" for name, value in start["state"].items()][:SHOWN_VALUES]
        pairs = [", ".join(values[n : n + 2]) for n in range(0, len(values), 2)]
        lines.append("\n".join([f"{rank}. Record {start['demonstrations']} from the start of {like}", *pairs]))
    phase = result["phases"][0]
    span, where = f"{phase['from']:.0%} to {phase['to']:.0%} of the way", f"{phase['episode']}, step {phase['step']}"
    if phase["failures"]:
        share = f"{phase['failures']} of {counted(result['failures'], 'failure')}"
        return [*lines, f"{share}: {span}\nShow how to recover from trial {where}"]
    return [*lines, f"Least covered: {span}\nas in episode {where}"]


def _failed(trials: Recordings, successes: Sequence[int] | None) -> dict[int, bool]:
    """Of the trials that say. One in which a person took over has failed."""
    named, failed = positions_of(trials.numbers, successes or (), "--successes"), {}
    for episode in evenly_spaced(trials.episodes, MAX_EPISODES):
        succeeded = trials.succeeded(episode) if successes is None else episode in named
        was_helped = bool(np.any(trials.flag(INTERVENTION, episode)))
        if was_helped or succeeded is not None:
            failed[episode] = was_helped or not succeeded
    require(failed, f"{trials.source.path} does not say which trials succeeded. Name them with --successes.")
    return failed


def _draw(advice: Advice, titles: list[str], path: Path) -> None:
    """A picture for each caption, or without a camera a map of the starts."""
    moments = [*(advice.episodes[start.row] for start in advice.starts), advice.phases[0].example]
    if not advice.episodes[0].recordings.cameras and advice.values:
        figure = Figure(figsize=(11, max(5, 0.55 * len(titles))), layout="constrained")
        chart, legend = figure.subplots(1, 2)
        _draw_map(chart, advice)
        legend.text(0, 1, "\n".join(title.replace("\n", "\n    ") for title in titles), va="top", parse_math=False)
        legend.set_axis_off()
    else:
        rows = math.ceil(len(moments) / PANELS_IN_A_ROW)
        figure = Figure(figsize=(4.2 * PANELS_IN_A_ROW, 2.4 * rows), layout="constrained")
        for rank, ((data, episode, step), title) in enumerate(zip(moments, titles, strict=True), 1):
            panel = figure.add_subplot(rows, PANELS_IN_A_ROW, rank)
            panel.set_title(title if rank == len(titles) else title.partition("\n")[0], fontsize=10, parse_math=False)
            panel.set_axis_off()
            if keys := [key for key in data.cameras if episode not in data.source.gaps.get(key, ())]:
                panel.imshow(side_by_side([next(pictures(data.source, key, episode, step, step + 1)) for key in keys]))
    with staged(path) as draft:
        figure.savefig(draft, dpi=130)


def _draw_map(chart: Axes, advice: Advice) -> None:
    (across, x), (up, y) = (2 * list(advice.values.items()))[:2]
    known = len(x) - len(advice.failed)
    chart.scatter(x[:known], y[:known], s=12, color="grey", label="demonstration")
    for has_failed, marker, colour, label in (True, "x", "red", "failed"), (False, "+", "green", "succeeded"):
        if (rows := known + np.flatnonzero(advice.failed == has_failed)).size:
            chart.scatter(x[rows], y[rows], marker=marker, color=colour, label=label)
    for rank, start in enumerate(advice.starts, 1):
        chart.scatter(x[start.row], y[start.row], s=160, facecolor="none", edgecolor="tab:blue")
        chart.annotate(str(rank), (x[start.row], y[start.row]), (8, 4), textcoords="offset points", color="tab:blue")
    chart.set_xlabel(printable(across), parse_math=False)
    chart.set_ylabel(printable(up), parse_math=False)
    chart.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
