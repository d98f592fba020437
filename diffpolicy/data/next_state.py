"""Actions for a recording that has none, as when a person moved the robot by hand."""

import math
from collections.abc import Sequence

import numpy as np

from diffpolicy.data.keys import KeyInfo
from diffpolicy.data.outcomes import SUCCESS
from diffpolicy.data.problems import Cause, Problem
from diffpolicy.data.profile import column_names
from diffpolicy.data.selection import ACTION_NAMES, check_keys
from diffpolicy.data.source import EpisodeSource, View

ACTION = ACTION_NAMES[0]


class NextStateSource(View):
    """`action` is the vectors `keys`, side by side, `ahead` frames later. Each episode is that much shorter."""

    def __init__(self, source: EpisodeSource, keys: Sequence[str], ahead: int) -> None:
        super().__init__(source)
        check_keys(source, keys, "data.action_from", ("vector",))
        self._keys, self._ahead, infos = keys, ahead, [source.keys[key] for key in keys]
        self.episode_lengths = [max(1, length - ahead) for length in source.episode_lengths]
        width, dtype = sum(math.prod(info.shape) for info in infos), np.result_type(*(info.dtype for info in infos))
        self.keys, self.default_actions = {**source.keys, ACTION: KeyInfo((width,), dtype)}, [ACTION]
        self.aliases = {key: parts for key, parts in source.aliases.items() if key != ACTION}
        self.columns = {key: names for key, names in source.columns.items() if key != ACTION}
        if any(key in source.columns for key in keys):
            self.columns[ACTION] = column_names(source, keys)
        too_short = Problem("It has no next state.", Cause.LENGTH)
        gaps = {episode: too_short for episode, length in enumerate(source.episode_lengths) if length <= ahead}
        self.gaps = {
            **source.gaps,
            ACTION: gaps | {e: gap for key in keys for e, gap in source.gaps.get(key, {}).items()},
        }

    def read(self, key: str, episode: int, start: int, stop: int) -> np.ndarray:
        # The outcome moves along, so that the last frame's is not lost.
        ahead = min(self._ahead, self.source.episode_lengths[episode] - 1) * bool(
            key == ACTION or SUCCESS.fullmatch(key)
        )
        if key != ACTION:
            return self.source.read(key, episode, start + ahead, stop + ahead)
        parts = [self.source.read(each, episode, start + ahead, stop + ahead) for each in self._keys]
        return np.hstack([part.reshape(stop - start, -1) for part in parts])
