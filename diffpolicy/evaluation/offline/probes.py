"""Experiments that each isolate one fault. Axes: W windows, E episodes, S steps, A action, J joints."""

import math

import numpy as np
import torch
from torch import Tensor

from diffpolicy.data.profile import Profile
from diffpolicy.data.windows import Observations
from diffpolicy.evaluation.offline.chunks import Errors, Recorded, predicted, sample_chunks

PLACED, RESTING = 0.1, 0.25  # the spread of a column's starts over all its spread; its early motion over the first
AT_AN_END, MOSTLY_AT_ENDS, LARGE_MOVE = 0.25, 0.7, 0.4  # of a column's range; of the frames; of the range
DEPARTED, START_SECONDS, MAX_START_CHUNKS, MAX_STARTS = 0.05, 4, 40, 32

Pair = tuple[np.ndarray, np.ndarray]
"""(E,) each: the policy's amount and the demonstration's. NaN where an episode does not tell."""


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
    starts, later = (
        np.stack([each.states[n * len(each.states) // 5] for each in profile.trajectories]) for n in (0, 1)
    )
    is_placed = (starts.std(0) > PLACED * profile.state_spreads) & (profile.state_spreads > 0)
    is_placed &= np.median(np.abs(later - starts), axis=0) < RESTING * starts.std(0)
    return [n for n in np.flatnonzero(is_placed).tolist() if n not in profile.driven().values()]


def _column(obs: Observations, key: str, column: int) -> Tensor:
    """(W,T), as a view."""
    return obs[key].view(*obs[key].shape[:2], -1)[..., column]


def grippers(recorded: Recorded, chunks: Tensor) -> dict[int, tuple[Pair, Pair, Pair]]:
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


def setting_off(recorded: Recorded) -> np.ndarray:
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
