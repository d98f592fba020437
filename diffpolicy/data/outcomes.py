"""Whether each episode succeeded, where the data says."""

import math
import re
from contextlib import suppress

import numpy as np

from diffpolicy.data.source import EpisodeSource
from diffpolicy.utils.errors import UserError

SUCCESS = re.compile(r"((next|infos?|meta|(episode_)?metadata)[./])?((is|episode|task)_)?success")
CANDIDATE, EXPLORING = "candidate", "exploring"
"""Flags of a recorded trial, which it has only if they are set."""


def success_key(source: EpisodeSource) -> str:
    return min(filter(SUCCESS.fullmatch, source.keys), key=len, default="success")


def flags_by_episode(source: EpisodeSource, key: str) -> dict[int, np.ndarray]:
    """(frames,) bool, of each episode in which the key can be read. NaN stands for no verdict."""
    info, flags, lengths = source.keys.get(key), {}, source.episode_lengths
    if info and info.is_numeric and math.prod(info.shape) == 1:
        for episode in range(len(lengths)):
            with suppress(UserError):
                if not np.isnan(values := source.read(key, episode, 0, lengths[episode]).ravel()).all():
                    flags[episode] = values > 0
    return flags


def failed_episodes(source: EpisodeSource) -> list[int]:
    """Those whose flag is never set. If that is all of them, as in LeRobot's Push-T, nobody filled the flag in."""
    flags = flags_by_episode(source, success_key(source))
    failed = [episode for episode, frames in flags.items() if not frames.any()]
    return failed if len(failed) < len(source.episode_lengths) else []
