"""Whether each episode succeeded, where the data says."""

import math
import re
from collections.abc import Collection
from contextlib import suppress

import numpy as np

from diffpolicy.data.source import EpisodeSource
from diffpolicy.utils.errors import UserError

SUCCESS = re.compile(r"((next|infos?|episode_metadata)[./])?(is_)?success")


def success_key(source: EpisodeSource) -> str:
    return min(filter(SUCCESS.fullmatch, source.keys), key=len, default="success")


def flags_by_episode(source: EpisodeSource, key: str, episodes: Collection[int] | None = None) -> dict[int, np.ndarray]:
    """(frames,) bool, of each episode that has the key and in which it can be read."""
    info, flags, lengths = source.keys.get(key), {}, source.episode_lengths
    if info and info.is_numeric and math.prod(info.shape) == 1:
        for episode in range(len(lengths)) if episodes is None else episodes:
            with suppress(UserError):
                flags[episode] = source.read(key, episode, 0, lengths[episode]).ravel() > 0
    return flags


def failed_episodes(source: EpisodeSource, episodes: Collection[int] | None = None) -> list[int]:
    """Those whose flag is never set. If that is all of them, as in LeRobot's Push-T, nobody filled the flag in."""
    flags = flags_by_episode(source, success_key(source), episodes)
    failed = [episode for episode, frames in flags.items() if not frames.any()]
    return failed if len(failed) < len(source.episode_lengths if episodes is None else episodes) else []
