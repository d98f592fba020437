"""What `inspect` reports, whether in the terminal, as JSON or as a page."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple

import numpy as np

from diffpolicy.data.action_checks import check_actions
from diffpolicy.data.arrays import Episodes
from diffpolicy.data.fingerprints import describe_copies
from diffpolicy.data.keys import KeyInfo
from diffpolicy.data.profile import Profile
from diffpolicy.inspection.checks import drop_explained_jumps, find_problems
from diffpolicy.inspection.episodes import EpisodeRow, Motion, episode_rows, measure_motion
from diffpolicy.inspection.sampling import open_data
from diffpolicy.inspection.scan import Scan
from diffpolicy.inspection.train_command import plan_training, train_commands
from diffpolicy.inspection.trials import Trials, read_trials
from diffpolicy.robot.detection import MIN_CORRELATION
from diffpolicy.utils.text import counted, number

MAX_ACTION_ROWS = 64

Table = list[Sequence[str]]
"""The headings and then the rows, for the terminal and the page alike."""


class ActionRow(NamedTuple):
    """One column of the action. A pair that only its names suggest has no lag and no gain."""

    name: str
    kind: str
    state: str | None = None
    lag: int | None = None
    gain: float | None = None
    correlation: float | None = None


@dataclass(frozen=True)
class Report:
    title: str
    scan: Scan
    motion: Motion
    actions: list[ActionRow]
    episodes: list[EpisodeRow]
    problems: list[str]
    commands: dict[str, str]
    error: str
    """Why nothing can be trained on, or empty."""
    trials: Trials | None

    def as_json(self) -> dict[str, Any]:
        source = self.scan.source
        return {
            "format": source.format,
            "episodes": len(source.episode_lengths),
            "frames": self.scan.frames,
            "keys": {
                key: {"shape": [int(side) for side in info.shape], "dtype": _dtype(info), "kind": info.kind}
                for key, info in source.keys.items()
            },
            "topics": [row._asdict() for row in source.topics],
            "problems": self.problems,
            "actions": [row._asdict() for row in self.actions],
            "episode_table": [row._asdict() for row in self.episodes],
            "exclude": [row.episode for row in self.episodes if row.excluded],
            "trials": self.trials and self.trials.as_json(),
        }


def make_report(data: str | Path | Episodes, all_episodes: bool = False, succeeded: list[int] | None = None) -> Report:
    scan = Scan(open_data(data), all_episodes)
    trials = read_trials(scan.source, succeeded)
    plan = plan_training(scan)
    motion, of_motion = measure_motion(scan, plan.obs_keys or scan.obs_keys), []
    if motion.copies:
        of_motion.append(describe_copies(scan.source, motion.copies))
    if motion.profile:
        drop_explained_jumps(scan, motion.profile)
        of_motion += check_actions(motion.profile)
    errors = f"{plan.error}\n{scan.selection_error}".split("\n")
    problems = list(dict.fromkeys(filter(None, [*errors, *find_problems(scan), *of_motion])))
    actions = _action_rows(motion.profile) if motion.profile else []
    title = str(scan.source.path if scan.source.in_memory else data)
    commands = {} if scan.source.in_memory else train_commands(title, scan, plan)
    episodes = episode_rows(scan, motion, plan.bad_episodes)
    return Report(title, scan, motion, actions, episodes, problems, commands, plan.error, trials)


def overview(report: Report) -> dict[str, str]:
    scan, source, lengths = report.scan, report.scan.source, report.scan.source.episode_lengths
    shortest, longest = min(lengths, default=0), max(lengths, default=0)
    each = f"{shortest:,}" if shortest == longest else f"{shortest:,} to {longest:,}"
    facts = {"Format": source.format, "Episodes": f"{len(lengths):,}, of {each} frames", "Frames": f"{scan.frames:,}"}
    if source.fps:
        seconds = scan.frames / source.fps
        size, unit = (3600, "h") if seconds >= 3600 else (60, "min") if seconds >= 60 else (1, "s")
        facts["Frames"] += f" at {source.fps:.4g} fps, {seconds / size:.1f} {unit}"
    if source.masks:
        facts["Masks"] = ", ".join(f"{name} ({len(episodes)})" for name, episodes in source.masks.items())
    if lags := [row.lag for row in report.actions if row.lag is not None]:
        lag = median_low(lags)
        time = f" ({1000 * lag / source.fps:.0f} ms)" if source.fps else ""
        facts["Lag"] = f"{counted(lag, 'frame')}{time} from action to state"
    if active := report.motion.active:
        share = 1 - sum(each.sum() for each in active.values()) / sum(lengths[episode] for episode in active)
        facts["Waits"] = f"{share:.0%} of the frames; data.trim_idle leaves them out unless a camera sees a change"
    if scan.frames_read < scan.frames:
        facts["Checked"] = f"{scan.frames_read:,} frames, evenly spread; --all reads every one"
    if scan.keys_of("image") and not scan.all_episodes:
        facts["Cameras"] = f"sampled in {counted(len(scan.probed), 'episode')}; --all checks whole videos"
    return facts | (report.trials.facts() if report.trials else {})


def key_table(scan: Scan) -> Table:
    """Actions, then observations, then the rest."""
    uses = dict.fromkeys(scan.action_keys, "action") | dict.fromkeys(scan.obs_keys, "observation")
    uses |= {key: f"no: {reason}" for key, reason in scan.skipped.items()}
    table: Table = [("Key", "Kind", "Shape", "Type", "Range", "Used in training")]
    for key in dict.fromkeys([*uses, *scan.source.keys]):
        info = scan.source.keys[key]
        shape = "x".join(map(str, info.shape)) or "1"
        table.append((key, info.kind, shape, _dtype(info), _range(scan, key), uses.get(key, "")))
    return table


def episode_table(rows: Sequence[EpisodeRow]) -> Table:
    table: Table = [("Episode", "Frames", "Idle", "Roughness", "Unusual", "Faults")]
    for row in rows:
        measures = _cell(row.idle, ".0%"), _cell(row.roughness, ".1f"), _cell(row.unusual, ".1f")
        table.append((row.label, f"{row.frames:,}", *measures, row.describe_faults()))
    return table


def action_table(rows: Sequence[ActionRow]) -> tuple[Table, str]:
    """Of the columns that vary, and a note on it."""
    varying = [row for row in rows if row.kind != "constant"]
    table: Table = [("Action", "Kind", "Drives", "Lag", "Gain", "Correlation")]
    for name, kind, state, lag, gain, correlation in varying[:MAX_ACTION_ROWS]:
        table.append((name, kind, _cell(state), _cell(lag), _cell(gain, "#.3g").rstrip("."), _cell(correlation, ".2f")))
    hidden = hidden_columns(constant=len(rows) - len(varying), further=len(varying[MAX_ACTION_ROWS:]))
    return table, "Lag is the frames until the state shows an action." + f" Not shown: {hidden}." * bool(hidden)


def hidden_columns(**counts: int) -> str:
    return " and ".join(counted(count, f"{why} column") for why, count in counts.items() if count)


def _action_rows(profile: Profile) -> list[ActionRow]:
    rows, driven = [], profile.driven()
    for n, column in enumerate(profile.robot.columns):
        row = ActionRow(column.name, column.kind)
        if n in driven:
            row = row._replace(state=profile.state_names[driven[n]], correlation=round(column.correlation, 2))
        if column.correlation > MIN_CORRELATION:
            row = row._replace(lag=column.lag, gain=float(f"{column.gain:.3g}"))
        rows.append(row)
    return rows


def _cell(value: object, style: str = "") -> str:
    return "-" if value is None else format(value, style)


def _dtype(info: KeyInfo) -> str:
    return "str" if info.kind == "text" else info.dtype.name


def _range(scan: Scan, key: str) -> str:
    if key in scan.texts:
        return counted(len(scan.texts[key]), "text")
    low, high = scan.frame_ranges.get(key, (np.nan, np.nan))
    if columns := scan.vectors.get(key):
        low, high = np.fmin.reduce(columns.low), np.fmax.reduce(columns.high)
    return "" if np.isnan(low) else f"{number(low)} to {number(high)}"
