"""What `inspect` reports, whether in the terminal, as JSON or as a page."""

from dataclasses import dataclass
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple

import numpy as np

from diffpolicy.data.arrays import Episodes
from diffpolicy.data.formats import open_source
from diffpolicy.data.keys import KeyInfo
from diffpolicy.inspection.checks import find_problems, motion_problems
from diffpolicy.inspection.episodes import EpisodeRow, episode_rows
from diffpolicy.inspection.jumps import drop_explained_jumps
from diffpolicy.inspection.motion import Motion, measure_motion
from diffpolicy.inspection.scan import Scan
from diffpolicy.inspection.tables import ActionRow, action_rows
from diffpolicy.inspection.train_command import plan_training, train_commands
from diffpolicy.inspection.trials import Trials, read_trials
from diffpolicy.utils.text import counted, number


class KeyRow(NamedTuple):
    key: str
    kind: str
    shape: str
    dtype: str
    range: str
    use: str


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
    trials: Trials | None = None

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
    scan = Scan(open_source(data), all_episodes)
    trials = read_trials(scan.source, succeeded)
    plan = plan_training(scan)
    errors = f"{plan.error}\n{scan.selection_error}".split("\n")
    motion = measure_motion(scan, plan.obs_keys or scan.obs_keys)
    if motion.profile:
        drop_explained_jumps(scan, motion.profile)
    problems = list(dict.fromkeys(filter(None, [*errors, *find_problems(scan), *motion_problems(scan, motion)])))
    actions = action_rows(motion.profile) if motion.profile else []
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
        facts["Frames"] += f" at {source.fps:.4g} fps, {_duration(scan.frames / source.fps)}"
    if source.masks:
        facts["Masks"] = ", ".join(f"{name} ({len(episodes)})" for name, episodes in source.masks.items())
    if lags := [row.lag for row in report.actions if row.lag is not None]:
        lag = median_low(lags)
        time = f" ({1000 * lag / source.fps:.0f} ms)" if source.fps else ""
        facts["Lag"] = f"{counted(lag, 'frame')}{time} from action to state"
    if active := report.motion.active:
        share = 1 - sum(each.sum() for each in active.values()) / sum(lengths[episode] for episode in active)
        facts["Waits"] = f"{share:.0%} of the frames, which data.trim_idle leaves out"
    if scan.frames_read < scan.frames:
        facts["Checked"] = f"{scan.frames_read:,} frames, evenly spread; --all reads every one"
    if scan.keys_of("image") and not scan.all_episodes:
        facts["Cameras"] = f"sampled in {counted(len(scan.probed), 'episode')}; --all checks whole videos"
    return facts | (report.trials.facts() if report.trials else {})


def key_rows(scan: Scan) -> list[KeyRow]:
    """Actions, then observations, then the rest."""
    uses = dict.fromkeys(scan.action_keys, "action") | dict.fromkeys(scan.obs_keys, "observation")
    uses |= {key: f"no: {reason}" for key, reason in scan.skipped.items()}
    infos = {key: scan.source.keys[key] for key in [*uses, *scan.source.keys]}
    return [
        KeyRow(
            key, info.kind, "x".join(map(str, info.shape)) or "1", _dtype(info), _range(scan, key), uses.get(key, "")
        )
        for key, info in infos.items()
    ]


def _dtype(info: KeyInfo) -> str:
    return "str" if info.kind == "text" else info.dtype.name


def _range(scan: Scan, key: str) -> str:
    if key in scan.texts:
        return counted(len(scan.texts[key]), "text")
    low, high = scan.frame_ranges.get(key, (np.nan, np.nan))
    if columns := scan.vectors.get(key):
        low, high = np.fmin.reduce(columns.low), np.fmax.reduce(columns.high)
    return "" if np.isnan(low) else f"{number(low)} to {number(high)}"


def _duration(seconds: float) -> str:
    size, unit = (3600, "h") if seconds >= 3600 else (60, "min") if seconds >= 60 else (1, "s")
    return f"{seconds / size:.1f} {unit}"
