"""Finds observed columns that hold only a sensor's noise, such as a parked joint's. Normalising would magnify it.

Noise is told by how a column behaves over time, never by its size alone. In doubt, it is signal.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from diffpolicy.data.profile import Profile, column_names, read_trajectory
from diffpolicy.data.source import EpisodeSource, joined_width
from diffpolicy.robot.detection import correlations
from diffpolicy.utils.console import log
from diffpolicy.utils.text import listed

if TYPE_CHECKING:  # `inspect` needs no torch
    from diffpolicy.data.windows import Batch

MIN_FRAMES, MAX_FRAMES = 100, 20_000
LAGS = (1, 2, 3)
MIN_LEVELS = 8  # fewer make a switch or a counter, or a servo's ticks, which a robot stays within
MAX_DEVIATIONS = 6  # further out lies an event, such as a contact

TINY, UNRELATED = 0.005, 0.3  # of the robot's joints' range; a correlation

Noise = dict[tuple[str, int], float]
"""A key and a column of its flattened values -> its mean."""


def noise_columns(
    source: EpisodeSource, keys: Sequence[str], action_keys: Sequence[str], episodes: Sequence[int]
) -> Noise:
    stride = 1 + sum(source.episode_lengths[episode] for episode in episodes) // MAX_FRAMES
    read = [read_trajectory(source, keys, action_keys, episode, MAX_FRAMES) for episode in episodes[::stride]]
    states, actions = (np.nan_to_num(np.concatenate(part)) for part in zip(*read, strict=True))
    episode = np.repeat(np.arange(len(read)), [len(each.actions) for each in read])
    is_smooth = _autocorrelation(actions, episode, 1) > 0.5
    if len(states) < MIN_FRAMES or not is_smooth.any():  # then time tells nothing
        return {}

    chance = max(0.1, 4.5 / math.sqrt(len(states)))
    scores = _standardised(states)
    is_noise = np.all([np.abs(_autocorrelation(states, episode, lag)) < chance for lag in LAGS], axis=0)
    is_noise &= np.abs(scores).max(0) < MAX_DEVIATIONS
    # What the actions respond to is signal, however it varies. A parked joint's own command may echo its noise.
    is_echo_SA = ~is_smooth & (np.abs(states.mean(0)[:, None] - actions.mean(0)) < states.std(0)[:, None])
    for response in (actions, np.diff(actions, axis=0, prepend=actions[:1])):
        is_noise &= (is_echo_SA | (np.abs(scores.T @ _standardised(response)) / len(states) < chance)).all(1)

    places = [(key, column) for key in keys for column in range(joined_width(source, [key]))]
    return {
        places[number]: float(states[:, number].mean())
        for number in np.flatnonzero(is_noise)
        if len(np.unique(states[:, number])) >= MIN_LEVELS
    }


def drifting_columns(profile: Profile) -> Noise:
    """Parked joints whose readings creep. A policy would use one as a clock, and be lost when it is slightly off.

    Such a column hardly moves beside the joints of its own key, and does so steadily and whatever the commands do.
    A flag or a force has events, and a goal is somewhere new in each episode.
    """
    paths, found = [each for each in profile.trajectories if len(each.states) > 1], {}
    if sum(len(each.states) for each in paths) < MIN_FRAMES:
        return {}
    changes, commands = (np.concatenate([np.diff(each[part], axis=0) for each in paths]) for part in (0, 1))
    travel = np.median([np.ptp(each.states, axis=0) for each in paths], axis=0)
    starts, ends = (np.stack([each.states[end] for each in paths]) for end in (0, -1))
    gaps = np.minimum(np.abs(starts[1:] - ends[:-1]), np.abs(starts[1:] - starts[:-1]))
    is_steady = np.abs(changes).max(0) < MAX_DEVIATIONS * np.sqrt((changes**2).mean(0))
    is_steady &= (np.abs(correlations(changes, commands)) < UNRELATED).all(1) & (gaps <= 2 * travel).all(0)
    for number in (n for n in profile.undriven() if is_steady[n]):
        key = profile.state_columns[number][0]
        joints = [n for n in profile.driven("position", "increment").values() if profile.state_columns[n][0] == key]
        if joints and travel[number] < TINY * np.median(travel[joints]):
            found[profile.state_columns[number]] = float(starts[:, number].mean())
    return found


def without_noise(batch: "Batch", noise: Noise) -> "Batch":
    """To fit the normalisers on: a column of noise is then constant, and so is whatever transforms make of it."""
    vectors = dict(batch.vectors)
    for (key, column), mean in noise.items():
        vectors[key] = values = vectors[key].clone()
        values.view(*values.shape[:2], -1)[..., column] = mean
    return replace(batch, vectors=vectors)


def say_noise(source: EpisodeSource, noise: Noise) -> None:
    if names := [column_names(source, [key])[column] for key, column in noise]:
        log.info(f"Ignores   {listed(names)}: only noise, as of a parked joint")


def _standardised(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(0)) / np.where(np.ptp(values, axis=0) > 0, values.std(0), np.inf)


def _autocorrelation(values: np.ndarray, episode: np.ndarray, lag: int) -> np.ndarray:
    """About the mean of all episodes, so that a goal, which differs only between them, scores 1."""
    scores, is_pair = _standardised(values), episode[lag:] == episode[:-lag]
    return (scores[lag:] * scores[:-lag])[is_pair].sum(0) / max(1, is_pair.sum())
