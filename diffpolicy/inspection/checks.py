"""The problems that a scan found, as messages."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from diffpolicy.data.outcomes import failed_episodes
from diffpolicy.data.problems import group_by_cause
from diffpolicy.data.profile import Profile, column_names, read_trajectory
from diffpolicy.data.units import SURE_PAIR
from diffpolicy.inspection.scan import SHORT_EPISODE, Anomaly, Scan
from diffpolicy.robot.detection import GRIPPER_NAME, VELOCITY_NAME
from diffpolicy.utils.text import counted, listed, number

MIN_CAMERA_RATE = 0.7  # of the dataset's
MIN_IMAGES = 2  # in a second
CAMERA_FAULTS = {"black": "is black", "frozen": "is frozen while the robot moves", "stalling": "stalls"}
FAILED_RECORDINGS = {
    "cut off": "The recording was cut off after a few frames",
    "never moves": "The robot never moves",
    "state stuck": "The state never changes although the actions do",
}
FOLLOWED = 0.5  # of a leap


def find_problems(scan: Scan) -> list[str]:
    """The most serious first."""
    serious = _unreadable, _not_finite, _camera_faults, _dead_sensors, _failed_episodes
    checks = *serious, _slow_cameras, _timestamps, _jumps, _idle, _constant, _short
    return [*map(str, scan.source.problems), *(problem for check in checks for problem in check(scan))]


def _failed_episodes(scan: Scan) -> Iterator[str]:
    for failure, episodes in scan.failed_recordings.items():
        yield f"{FAILED_RECORDINGS[failure]} in {_episodes(scan, episodes)}. Leave that out with data.exclude."
    if failed := failed_episodes(scan.source):
        yield f"Marked as failed: {_episodes(scan, failed)}. Training leaves that out, and `improve` learns from it."


def _unreadable(scan: Scan) -> Iterator[str]:
    for key, reasons in scan.reader.failures.items():
        for labels, problem in group_by_cause((scan.source.label(e), reasons[e]) for e in sorted(reasons)).items():
            yield f"'{key}' cannot be read in {_counted_labels(labels)}. {problem}"


def _not_finite(scan: Scan) -> Iterator[str]:
    for key, columns in scan.vectors.items():
        if anomalies := columns.not_finite:
            yield (
                f"'{key}' has a NaN or an infinity in {counted(columns.bad_frames, 'frame')} of "
                f"{_episodes(scan, anomalies)}; the first is at {_position(scan, key, anomalies[min(anomalies)])}. "
                + ("Repair it, or leave it out." if key in scan.used_keys else "Training does not read this key.")
            )


def _camera_faults(scan: Scan) -> Iterator[str]:
    lengths = scan.source.episode_lengths
    among = f", of the {len(scan.probed)} watched (--all watches every one)" * (len(scan.probed) < len(lengths))
    for key, camera in scan.cameras.items():
        for kind, verb in CAMERA_FAULTS.items():
            if faults := [fault for fault in camera.faults if fault.kind == kind]:
                worst = max(faults, key=lambda fault: fault.frames)
                longest = max(worst.spans, key=len)
                yield (
                    f"'{key}' {verb} in {_episodes(scan, (fault.episode for fault in faults))}{among}: "
                    + f"in episode {scan.source.label(worst.episode)}, " * (len(faults) > 1)
                    + f"{worst.frames:,} of {lengths[worst.episode]:,} frames{' repeat' * (kind == 'stalling')}, "
                    + "longest " * (len(worst.spans) > 1)
                    + f"from {longest[0]} to {longest[-1]}. Check the camera and its cable."
                )


def _slow_cameras(scan: Scan) -> Iterator[str]:
    for key, camera in scan.cameras.items():
        if camera.rate and camera.rate < MIN_CAMERA_RATE:
            fps = scan.source.fps
            rate = f": about {camera.rate * fps:.2g} new images a second, at {fps:.4g} fps" if fps else ""
            advice = "Training works; run the policy with the camera set as it was."
            if camera.rate * scan.second < MIN_IMAGES:
                advice = "Check the camera: a policy cannot react to what it shows."
            yield (
                f"'{key}' is slower than the recording, and {1 - camera.rate:.0%} of its frames repeat in a typical "
                f"episode{rate}. {advice}"
            )


def _dead_sensors(scan: Scan) -> Iterator[str]:
    for (key, fault), episodes in scan.dead_sensors.items():
        yield (
            f"'{key}' {fault} in {_episodes(scan, episodes)}, of the {len(scan.probed)} whose first, middle and "
            "last frames were read. Check the sensor, or leave the key out of data.obs_keys."
        )


def _timestamps(scan: Scan) -> Iterator[str]:
    for key, anomalies in scan.uneven_timestamps.items():
        first, episodes = anomalies[0], [anomaly.episode for anomaly in anomalies]
        yield (
            f"'{key}' is uneven in {_episodes(scan, episodes)}: frame {first.frame} of "
            f"episode {scan.source.label(first.episode)} comes after {first.size:.1f} times the usual interval. "
            "Frames may have been dropped; training assumes even steps."
        )


def _jumps(scan: Scan) -> Iterator[str]:
    for key, columns in scan.vectors.items():
        if columns.jumps:
            worst = max(columns.jumps, key=lambda jump: jump.size / columns.range[jump.column])
            wraps = any(math.isclose(worst.size, turn, rel_tol=0.03) for turn in (math.tau, 360))
            hint = "That looks like an angle wrapping round." if wraps else "Look for a glitch, a reset or a sign flip."
            yield (
                f"'{key}' jumps in {_episodes(scan, (jump.episode for jump in columns.jumps))}. The largest is at "
                f"{_position(scan, key, worst)}: {number(worst.size)} in one step, "
                f"{worst.size / columns.range[worst.column]:.0%} of its range. {hint}"
            )


def _idle(scan: Scan) -> Iterator[str]:
    if scan.idle:
        longest = max(scan.idle, key=lambda span: span.stop - span.start)
        yield (
            f"The robot is idle for {scan.second} frames or more in {_episodes(scan, (s.episode for s in scan.idle))}"
            f"; the longest pause is in episode {scan.source.label(longest.episode)}, frames {longest.start} to "
            f"{longest.stop - 1}. Training shortens the waits in which nothing that the policy observes changes, and "
            "keeps those that end at a cue."
        )


def _constant(scan: Scan) -> Iterator[str]:
    for key, columns in scan.vectors.items():
        names = [scan.column_name(key, column) for column in np.flatnonzero(columns.constant).tolist()]
        if names and key in scan.used_keys and columns.frames > 1:
            effect = "will never change" if key in scan.action_keys else "learns nothing from"
            width = len(columns.low)
            where = f" in {len(names)} of its {width} columns ({listed(names)})" if width > 1 else ""
            yield (
                f"'{key}' is constant{where}. "
                f"Training works, and the policy {effect} {'them' if len(names) > 1 else 'it'}."
            )


def _short(scan: Scan) -> Iterator[str]:
    lengths = scan.source.episode_lengths
    cut_off = set(scan.failed_recordings.get("cut off", ()))
    if short := [e for e, length in enumerate(lengths) if length < SHORT_EPISODE and e not in cut_off]:
        yield (
            f"There are fewer than {SHORT_EPISODE} frames, the default horizon, in {_episodes(scan, short)}. "
            "If recording was cut off, leave them out with data.exclude."
        )
    if len(lengths) == 1:
        yield "There is only one episode, so none can be held out to judge a policy on. Record more."


def _episodes(scan: Scan, episodes: Iterable[int]) -> str:
    return _counted_labels([scan.source.label(episode) for episode in sorted(set(episodes))])


def _counted_labels(labels: Sequence[str]) -> str:
    return f"episode {labels[0]}" if len(labels) == 1 else f"{len(labels):,} episodes ({listed(labels)})"


def _position(scan: Scan, key: str, anomaly: Anomaly) -> str:
    label, column = scan.source.label(anomaly.episode), scan.column_name(key, anomaly.column)
    return f"episode {label}, frame {anomaly.frame}, column {column}"


def drop_explained_jumps(scan: Scan, profile: Profile) -> None:
    """Tells a glitch from a large step that belongs to the motion, by what is known of the robot."""
    places = [(key, column) for key in scan.action_keys for column in range(len(scan.vectors[key].low))]
    abrupt = _abrupt_columns(profile, places)
    joints = {place: n for n in profile.driven("position") for place in (places[n], profile.robot.columns[n].state)}
    for key, stats in scan.vectors.items():
        names = [f"{key} {name}" for name in column_names(scan.source, [key])]
        stats.jumps = [
            jump
            for jump in stats.jumps
            if (place := (key, jump.column)) not in abrupt
            and not VELOCITY_NAME.search(names[jump.column])
            and not GRIPPER_NAME.search(names[jump.column])
            and not (place in joints and _was_commanded(scan, profile, joints[place], jump, place in places))
        ]


def _abrupt_columns(profile: Profile, places: list[tuple[str, int]]) -> set[tuple[str, int] | None]:
    """Training encodes angles that wrap and rotations that flip. Only a position has to be continuous."""
    columns = profile.robot.columns
    actions = [n for n, each in enumerate(columns) if each.wrap or each.kind not in ("position", "unknown")]
    if profile.robot.of_kind("increment"):  # then a column that only loosely goes with a position is likely one too
        actions += [n for n, each in enumerate(columns) if each.correlation < SURE_PAIR]
    states = [n for n, wrap in enumerate(profile.state_wraps) if wrap]
    states += [n for rotation in profile.state_rotations for n in rotation.columns]
    states += profile.driven("gripper", "velocity", "discrete").values()
    return {*(places[n] for n in actions), *(profile.state_columns[n] for n in states)}


def _was_commanded(scan: Scan, profile: Profile, action: int, jump: Anomaly, is_action: bool) -> bool:
    """Whether the target leapt first and the joint then followed. In a reset, both leap in the same frame."""
    if jump.episode in scan.lost([*profile.keys(), *scan.action_keys]):
        return False
    states, actions = read_trajectory(scan.source, profile.keys(), scan.action_keys, jump.episode)
    column, frame = profile.robot.columns[action], jump.frame
    targets, reached, reach = actions[:, action], column.gain * states[:, profile.driven()[action]], 2 * column.lag + 2
    if is_action:
        leap, answers = targets[frame] - targets[frame - 1], reached[frame : frame + reach + 1] - reached[frame]
    else:
        leap = reached[frame] - reached[frame - 1]
        answers = targets[frame - 1] - targets[max(0, frame - reach - 1) : frame]
    return bool((answers * np.sign(leap)).max() > FOLLOWED * abs(leap))
