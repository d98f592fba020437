"""The faults that recorded episodes can show, and the experiments that each isolate one.

`scripts/validate_verdict.py` tests the thresholds against rollouts.
Axes: W windows, E episodes, S steps, A action, J joints.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from diffpolicy.data.profile import Profile
from diffpolicy.data.windows import Observations
from diffpolicy.evaluation.offline.chunks import PHASES, Errors, Recorded, predicted, sample_chunks
from diffpolicy.evaluation.statistics import Estimate, ratio_of_means, success_rate
from diffpolicy.utils.text import listed

MAX_TRAINING_ERROR, MAX_ERROR = 0.38, 0.75  # of the average plan's
MAX_GAP = 2.5  # held-out error over training error
MIN_SCENE_GAIN = 1.4
MIN_GRIPPER_TRAVEL, MIN_GRIPPER_DEPTH, MIN_START = 0.25, 0.75, 0.25  # of the demonstrations'
MAX_STALLS = 0.5  # of the episodes
PLACED, RESTING = 0.1, 0.25  # the spread of a column's starts over all its spread; its early motion over the first
AT_AN_END, MOSTLY_AT_ENDS, LARGE_MOVE = 0.25, 0.7, 0.4  # of a column's range; of the frames; of the range
DEPARTED, START_SECONDS, MAX_START_CHUNKS, MAX_STARTS = 0.05, 4, 40, 32

Pair = tuple[np.ndarray, np.ndarray]
"""(E,) each: the policy's amount and the demonstration's. NaN where an episode does not tell."""


class Finding(NamedTuple):
    name: str
    evidence: str
    estimate: Estimate | None
    remedy: str


@dataclass(frozen=True)
class Evidence:
    """Each measure by episode, so that it has an interval, and can be taken for one task."""

    labels: list[str]
    spreads: np.ndarray
    """(A,): standard deviations, by which columns of any unit count alike."""
    steps: int
    """Those that are executed."""
    errors: dict[str, Errors]
    """Of `policy`, `hold_still` and `average_plan`."""
    training_errors: dict[str, Errors]
    """Of `policy` and `average_plan`, on episodes that it trained on. Empty if none are at hand."""
    scene: tuple[list[str], Errors] | None
    grippers: dict[int, tuple[Pair, Pair, Pair]]
    starts: np.ndarray


def findings(evidence: Evidence, episodes: np.ndarray, trained: np.ndarray) -> list[Finding]:
    """From the scored `episodes` and the `trained` ones that these masks select."""
    weights = 1 / np.where(evidence.spreads > 0, evidence.spreads, np.inf)
    causes, grippers = _learning_faults(evidence, episodes, trained, weights), dict(_gripper_faults(evidence, episodes))
    if grippers and not (causes and causes[0].name == "few_demonstrations"):
        weights[list(grippers)] = 0  # or a gripper's own fault would be blamed on the training
        causes = _learning_faults(evidence, episodes, trained, weights)
    is_explained = any(each.name in ("undertrained", "few_demonstrations") for each in causes)
    found = causes if is_explained else [*causes, *grippers.values()]
    stalls = [ours < MIN_START * theirs for ours, theirs in evidence.starts[episodes] if theirs > 0]
    if stalls and (share := success_rate(stalls)).mean >= MAX_STALLS:
        text = f"It stays near its starting pose in {share.describe('.0%')} of the episodes."
        found.append(Finding("stalls", text, share, "Train with data.trim_idle=true, or raise process.noise_scale."))
    return found


def _gripper_faults(evidence: Evidence, episodes: np.ndarray) -> Iterator[tuple[int, Finding]]:
    for column, pairs in evidence.grippers.items():
        speed, *ends = (ratio_of_means(ours[episodes], theirs[episodes]) for ours, theirs in pairs)
        name, depth = evidence.labels[column], min(filter(None, ends), key=lambda each: each.mean, default=None)
        if depth and depth.mean < MIN_GRIPPER_DEPTH:
            text = f"{name} goes only {depth.describe('.0%')} of the demonstrated way."
            remedy = f"Check robot.{column}.low and robot.{column}.high, and that all episodes grip alike."
            yield column, Finding("shallow_gripper", text, depth, remedy)
        elif speed and speed.mean < MIN_GRIPPER_TRAVEL:
            text = f"{name} is late: it makes {speed.describe('.0%')} of a demonstrated move in time."
            yield column, Finding("late_gripper", text, speed, f"Raise robot.{column}.max_step, or train for longer.")


def _learning_faults(evidence: Evidence, scored: np.ndarray, trained: np.ndarray, weights: np.ndarray) -> list[Finding]:
    """A policy that is undertrained, or has memorised its data, also seems blind. Causes come before symptoms."""
    if not weights.any():
        return []
    errors = {name: each.by_episode(evidence.steps, weights=weights)[scored] for name, each in evidence.errors.items()}
    ours, still, average = errors["policy"], errors["hold_still"], errors["average_plan"]
    blind, fit, gap = [*_blindness(evidence, scored, weights)], None, None
    if trained.any():
        own, usual = (
            evidence.training_errors[name].by_episode(evidence.steps, weights=weights)[trained]
            for name in ("policy", "average_plan")
        )
        fit, gap = ratio_of_means(own, usual), ratio_of_means(ours, np.full_like(ours, own.mean()))
    if fit and fit.mean > MAX_TRAINING_ERROR:
        text = f"Even on episodes that it trained on, it errs {fit.describe('.0%')} as much as the average plan."
        return [Finding("undertrained", text, fit, "Train for longer."), *blind]
    # Good policies also fit their own episodes far better than others, so a gap alone is no fault.
    if gap and gap.mean > MAX_GAP and (blind or ours.mean() > min(still.mean(), MAX_ERROR * average.mean())):
        text = f"On held-out episodes it errs {gap.describe('.1f')} times as much as on its own"
        text += ", and more than holding still would." if ours.mean() > still.mean() else "."
        return [Finding("few_demonstrations", text, gap, "Record more demonstrations, or vary them less."), *blind]
    if (error := ratio_of_means(ours, average)) and error.mean > MAX_ERROR:
        text = f"It errs {error.describe('.0%')} as much as always following the average plan would."
        return [Finding("inaccurate", text, error, "Train for longer, with more episodes like these."), *blind]
    return blind


def _blindness(evidence: Evidence, episodes: np.ndarray, weights: np.ndarray) -> Iterator[Finding]:
    """Over the whole plan, in the phase where the scene helps most: later, the joints tell where the arm is going."""
    if not evidence.scene:
        return
    keys, swapped = evidence.scene
    pair, phases = (swapped, evidence.errors["policy"]), range(len(PHASES))
    gains = [ratio_of_means(*(each.by_episode(None, phase, weights)[episodes] for each in pair)) for phase in phases]
    if (gain := max(filter(None, gains), key=lambda each: each.mean, default=None)) and gain.mean < MIN_SCENE_GAIN:
        text = f"It does little or no better with {listed(keys)} than from its joints alone: "
        text += f"given another episode's, it errs only {gain.describe('.2f')} times as much."
        remedy = "Mend any other finding first. Then check that each episode has its own video or poses."
        yield Finding("blind", text, gain, remedy)


def with_another_scene(recorded: Recorded) -> tuple[list[str], Errors] | None:
    """The keys of the cameras, or else of objects' poses, and the errors given another episode's at a like arm pose.

    Frames from a random moment would not do: they also show the arm and the stage of the task, as the joints do.
    """
    profile, windows, spec = recorded.dataset.profile, recorded.windows, recorded.policy.spec
    sensors = [key for key, kind in spec.modalities.items() if kind.group != "vectors"]
    objects = [] if sensors else [profile.state_columns[n] for n in _placed_objects(profile)]
    if len(recorded.episodes) < 2 or not (sensors or objects):
        return None
    vectors, joints = windows.batch(recorded.indices, without=sensors).obs, sorted({*profile.driven().values()})
    poses = [_column(vectors, *profile.state_columns[n])[:, -1] / (profile.state_spreads[n] or 1) for n in joints]
    poses_WJ = torch.stack([*poses, recorded.elapsed / 100], dim=1).double()  # time only settles ties
    distances = torch.cdist(poses_WJ, poses_WJ).masked_fill(recorded.owners[:, None] == recorded.owners, math.inf)
    donors = recorded.indices[distances.argmin(1)]

    def replaced(rows: Tensor) -> Observations:
        own, other = windows.batch(recorded.indices[rows], without=sensors).obs, windows.batch(donors[rows]).obs
        for place in objects:
            _column(own, *place).copy_(_column(other, *place))
        return other | own

    return sensors or sorted({key for key, _ in objects}), recorded.errors(predicted(recorded, replaced)[0])


def _placed_objects(profile: Profile) -> list[int]:
    """The state columns that start somewhere else in each episode, and at first stay there."""
    starts = np.stack([each.states[0] for each in profile.trajectories])
    later = np.stack([each.states[len(each.states) // 5] for each in profile.trajectories])
    is_placed = (starts.std(0) > PLACED * profile.state_spreads) & (profile.state_spreads > 0)
    is_placed &= np.median(np.abs(later - starts), axis=0) < RESTING * starts.std(0)
    return [n for n in np.flatnonzero(is_placed).tolist() if n not in profile.driven().values()]


def _column(obs: Observations, key: str, column: int) -> Tensor:
    """(W,T), as a view."""
    return obs[key].view(*obs[key].shape[:2], -1)[..., column]


def gripper_travel(recorded: Recorded, chunks: Tensor) -> dict[int, tuple[Pair, Pair, Pair]]:
    """For each gripper: its travel while the demonstrated one moves, and how far it goes towards either end.

    A column without a name may not have been recognised, so any target that is mostly at its two ends counts.
    """
    steps, found = recorded.policy.n_action_steps, {}

    def by_episode(is_counted: Tensor, *amounts: Tensor) -> Pair:
        owners = recorded.owners[is_counted]
        counts = owners.bincount(minlength=len(recorded.episodes))
        ours, theirs = ((owners.bincount(each[is_counted].double(), len(counts)) / counts).numpy() for each in amounts)
        return ours, theirs

    for number, column in enumerate(recorded.dataset.profile.robot.columns):
        ours, theirs = chunks[:, :steps, number], recorded.actions[:, :steps, number]
        low, high = np.quantile(theirs.numpy(), [0.02, 0.98]).tolist()
        is_low, is_high = theirs < low + AT_AN_END * (high - low), theirs > high - AT_AN_END * (high - low)
        is_target = column.kind in ("position", "unknown") and column.tolerance is not None and not column.wrap
        if column.kind == "gripper" or (is_target and (is_low | is_high).float().mean() > MOSTLY_AT_ENDS):
            move, own_move = theirs[:, -1] - theirs[:, 0], ours[:, -1] - ours[:, 0]
            found[number] = (
                by_episode(move.abs() > LARGE_MOVE * (high - low), own_move * move.sign(), move.abs()),
                by_episode(is_low.all(1), high - ours.mean(1), high - theirs.mean(1)),
                by_episode(is_high.all(1), ours.mean(1) - low, theirs.mean(1) - low),
            )
    return found


def progress_from_start(recorded: Recorded) -> np.ndarray:
    """(E,2): how far the policy gets from the start, on joints that follow at once, and how far the demonstration did.

    All else stays as it was just after the demonstrator set off, so any cue has come. NaN without position targets.
    """
    policy, profile, windows = recorded.policy, recorded.dataset.profile, recorded.windows
    columns, settings = profile.robot.columns, policy.spec.policy
    joints = [n for n in profile.driven("position") if not columns[n].wrap]
    found = np.full((len(recorded.episodes), 2), np.nan)
    if len(joints) <= len(profile.robot.of_kind("increment")):
        return found
    spreads = np.concatenate([each.actions for each in profile.trajectories]).std(0)[joints] + 1e-12
    count = min(math.ceil(START_SECONDS * profile.fps / policy.n_action_steps), MAX_START_CHUNKS)
    chosen, frames = recorded.positions[:MAX_STARTS].tolist(), windows.episode_frames()
    paths = [windows.actions[frames[position]][:, joints].numpy() for position in chosen]
    distances = [np.linalg.norm((path - path[0]) / spreads, axis=1) for path in paths]
    departures = [int((each > DEPARTED * each.max()).argmax()) for each in distances]
    counts = torch.tensor(windows.counts)
    firsts = (counts.cumsum(0) - counts)[chosen]
    indices = firsts + torch.tensor(departures).minimum(counts[chosen] - 1)
    obs, at_rest = windows.batch(indices).obs, windows.batch(firsts).obs
    commands = [np.stack([path[0] for path in paths])] * settings.n_obs_steps
    for chunk in range(count):
        moved_ETA = torch.zeros(len(chosen), settings.history_steps, len(columns))
        seen = np.stack(commands[-settings.n_obs_steps :: settings.waypoint_stride], axis=1)
        moved_ETA[..., joints] = torch.tensor(seen - commands[0][:, None])
        for n, state in profile.driven().items():
            place = profile.state_columns[state]
            _column(obs, *place).copy_(_column(at_rest, *place) + moved_ETA[..., n] / (columns[n].gain or 1))
        planned = sample_chunks(policy, obs, indices + chunk)[0][:, : policy.n_action_steps, joints]
        commands += list(planned.numpy().swapaxes(0, 1))
    found[: len(chosen), 0] = np.linalg.norm((np.stack(commands) - commands[0]) / spreads, axis=2).max(0)
    steps = count * policy.n_action_steps
    found[: len(chosen), 1] = [each[: first + steps].max() for each, first in zip(distances, departures, strict=True)]
    return found
