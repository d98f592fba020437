"""Closed-loop replay on a linear model of how joints follow their position targets. Axes: E episodes, J joints.

The model knows no contact and no objects: cameras and all other columns are replayed as they were recorded. So this
shows whether the commands are smooth and get going, and not whether the task succeeds.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from diffpolicy.data.dataset import Dataset
from diffpolicy.data.profile import Profile, read_trajectory
from diffpolicy.data.windows import Windows
from diffpolicy.evaluation.offline.chunks import sample_chunks
from diffpolicy.policy import Policy
from diffpolicy.robot.detection import Trajectory
from diffpolicy.utils.console import progress
from diffpolicy_client.controller import Controller

MAX_EPISODES, MAX_SECONDS, MIN_STEPS = 20, 30, 8
REVERSAL = 0.005  # of a column's standard deviation: smaller changes have no direction
GOING = 0.25  # of the distance that the demonstration goes from its start


class Motion(NamedTuple):
    speed: float
    """The mean absolute change of the commands, net of jitter."""
    roughness: float
    """The mean absolute second difference of the commands."""
    reversals: float
    """The share of steps at which a command turns round."""


class Replay(NamedTuple):
    policy: Motion
    demonstrations: Motion
    border_ratio: float | None
    """A step from one chunk to the next, over a step within one. None if there are no steps of either kind."""
    starts: int
    got_going: int


class LagModel:
    """Each joint's next position is linear in its last two targets and positions."""

    def __init__(self, profile: Profile, actions: list[int], states: list[int]) -> None:
        paths = [(each.actions[:, actions], each.states[:, states]) for each in profile.trajectories]
        inputs_NJK = np.concatenate([self._inputs(c[1:-1], c[:-2], q[1:-1], q[:-2]) for c, q in paths])
        next_NJ = np.concatenate([q[2:] for _, q in paths])
        fits = [np.linalg.lstsq(inputs_NJK[:, j], next_NJ[:, j], rcond=None)[0] for j in range(len(actions))]
        self.weights_JK, reach = np.stack(fits), np.ptp(next_NJ, axis=0)
        self.limits = next_NJ.min(0) - reach, next_NJ.max(0) + reach

    def step(self, targets_E2J: np.ndarray, positions_E2J: np.ndarray) -> np.ndarray:
        inputs = self._inputs(targets_E2J[:, 1], targets_E2J[:, 0], positions_E2J[:, 1], positions_E2J[:, 0])
        return (inputs * self.weights_JK).sum(-1).clip(*self.limits)

    @staticmethod
    def _inputs(*values: np.ndarray) -> np.ndarray:
        return np.stack([*values, np.ones_like(values[0])], axis=-1)


def replay(policy: Policy, dataset: Dataset, windows: Windows) -> tuple[Replay, np.ndarray] | None:
    """From the episodes' first poses. Also the first one's commands (N,A), NaN where not modelled. None if no arm."""
    profile = dataset.profile
    joints = [n for n in profile.driven("position") if not profile.robot.columns[n].wrap]
    episodes = [e for e, count in enumerate(windows.counts) if count >= MIN_STEPS][:MAX_EPISODES]
    is_arm = len(joints) > len(profile.robot.of_kind("increment"))
    if not is_arm or not episodes or not any(len(each.states) >= MIN_STEPS for each in profile.trajectories):
        return None
    lengths = [min(windows.counts[e], max(MIN_STEPS, round(MAX_SECONDS * profile.fps))) for e in episodes]
    recorded = [
        read_trajectory(dataset.source, profile.keys(), dataset.action_keys, windows.episodes[episode], length)
        for episode, length in zip(episodes, lengths, strict=True)
    ]
    commands = _roll_out(policy, profile, windows, episodes, recorded, joints)
    ours = [each[:length, joints] for each, length in zip(commands, lengths, strict=True)]
    theirs = [each.actions[:, joints] for each in recorded]
    spreads = np.concatenate([each.actions[:, joints] for each in profile.trajectories]).std(0)
    moves = np.concatenate([np.abs(np.diff(each, axis=0)).mean(1) for each in ours])
    is_border = np.concatenate([np.arange(1, len(each)) % policy.n_action_steps == 0 for each in ours])
    has_both = is_border.any() and moves[~is_border].any()
    result = Replay(
        _motion(ours, spreads),
        _motion(theirs, spreads),
        float(moves[is_border].mean() / moves[~is_border].mean()) if has_both else None,
        len(ours),
        sum(_reach(own, other[0]) >= GOING * _reach(other, other[0]) for own, other in zip(ours, theirs, strict=True)),
    )
    return result, np.where(np.isin(range(commands.shape[-1]), joints), commands[0, : lengths[0]], np.nan)


def _roll_out(
    policy: Policy,
    profile: Profile,
    windows: Windows,
    episodes: Sequence[int],
    recorded: Sequence[Trajectory],
    joints: list[int],
) -> np.ndarray:
    """The commands (E,N,A), where N is the longest episode's length."""
    states, settings = [profile.driven()[n] for n in joints], policy.spec.policy
    model, lengths = LagModel(profile, joints, states), torch.tensor([len(each.states) for each in recorded])
    first_windows = torch.tensor([0, *windows.counts]).cumsum(0)[list(episodes)]
    # It reaches back past the start, where the robot has stood.
    positions = [np.stack([each.states[0, states] for each in recorded])] * (settings.n_obs_steps + 1)
    targets, commands = [np.stack([each.actions[0, joints] for each in recorded])], []
    controllers = [Controller(policy.spec.metadata) for _ in recorded]
    with progress("Replaying on a lag model", int(lengths.max())) as advance:
        for step in range(0, int(lengths.max()), policy.n_action_steps):
            obs = windows.batch(first_windows + (lengths - 1).clamp(max=step)).obs
            seen_ETJ = torch.tensor(np.stack(positions[-settings.n_obs_steps :: settings.waypoint_stride], axis=1))
            for joint, (key, column) in enumerate(profile.state_columns[state] for state in states):
                obs[key].view(*seen_ETJ.shape[:2], -1)[..., column] = seen_ETJ[..., joint]
            chunks = sample_chunks(policy, obs, first_windows + step)[:, : policy.n_action_steps].numpy()
            for row, controller in enumerate(controllers):
                controller.observe({key: obs[key][row, -1].numpy() for key in policy.spec.vectors})
                controller.receive(chunks[row])
            for _ in range(policy.n_action_steps):
                commands.append(np.stack([controller.next_command() for controller in controllers]))
                targets.append(commands[-1][:, joints])
                positions.append(model.step(np.stack(targets[-2:], axis=1), np.stack(positions[-2:], axis=1)))
            advance(policy.n_action_steps)
    return np.stack(commands, axis=1)


def _motion(episodes: Sequence[np.ndarray], spreads: np.ndarray) -> Motion:
    changes = [np.diff(commands, axis=0) for commands in episodes]
    before, after = (np.concatenate([each[part] for each in changes]) for part in (slice(-1), slice(1, None)))
    turns = (before * after < 0) & (np.minimum(np.abs(before), np.abs(after)) > REVERSAL * spreads)
    strides = np.concatenate([commands[MIN_STEPS - 1 :] - commands[: 1 - MIN_STEPS] for commands in episodes])
    return Motion(
        float(np.abs(strides).mean() / (MIN_STEPS - 1)), float(np.abs(after - before).mean()), float(turns.mean())
    )


def _reach(commands: np.ndarray, start: np.ndarray) -> float:
    return float(np.linalg.norm(commands - start, axis=1).max())
