"""Finds observed columns that hold only a sensor's noise, such as a parked joint's. Normalising would magnify it.

Noise is told by how a column behaves over time, never by its size, so the units do not matter. In doubt, it is signal.
"""

import math
from collections.abc import Sequence

import numpy as np

from diffpolicy.data.profile import read_trajectory
from diffpolicy.data.source import EpisodeSource, joined_width

MIN_FRAMES, MAX_FRAMES = 100, 20_000
LAGS = (1, 2, 3)
MIN_LEVELS = 8  # fewer make a switch or a counter, or a servo's ticks, which a robot stays within
MAX_DEVIATIONS = 6  # further out lies an event, such as a contact


def noise_columns(
    source: EpisodeSource, keys: Sequence[str], action_keys: Sequence[str], episodes: Sequence[int]
) -> dict[str, dict[int, float]]:
    """Key -> column of its flattened values -> mean."""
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
    found: dict[str, dict[int, float]] = {}
    for number in np.flatnonzero(is_noise):
        if len(np.unique(states[:, number])) >= MIN_LEVELS:
            key, column = places[number]
            found.setdefault(key, {})[column] = float(states[:, number].mean())
    return found


def _standardised(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(0)) / np.where(np.ptp(values, axis=0) > 0, values.std(0), np.inf)


def _autocorrelation(values: np.ndarray, episode: np.ndarray, lag: int) -> np.ndarray:
    """About the mean of all episodes, so that a goal, which differs only between them, scores 1."""
    scores, is_pair = _standardised(values), episode[lag:] == episode[:-lag]
    return (scores[lag:] * scores[:-lag])[is_pair].sum(0) / max(1, is_pair.sum())
