"""Which keys of a dataset are actions and observations, and under which names."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from diffpolicy.data.source import LARGEST_VECTOR, EpisodeSource, KeyInfo, View
from diffpolicy.errors import require, suggest

ACTION_NAMES = ("action", "actions")
BOOKKEEPING = re.compile(
    r"(.*[._/])?(time|stamp|timestamps?|timesteps?|steps?|index|idx|id|episode|rewards?|discount|stage)(_[mnu]?s)?"
    r"|(.*[._/])?(dones?|success|terminals?|terminated|truncated|is_first|is_last)"
    r"|(actions?|next)[._/].*|.*[._/]actions?",
    re.IGNORECASE,
)
COLUMNS = re.compile(r"(?P<key>.+)\[(?:(?::|\.\.\.), ?)?(?P<start>-?\d*):(?P<stop>-?\d*)\]")


class AliasedSource(View):
    """A source with further keys, each another name for a stored key (`img`) or its columns (`state[:2]`).

    A stored key of the same name wins, and an alias of a key that is not stored is left out.
    """

    def __init__(self, source: EpisodeSource, aliases: Mapping[str, str]) -> None:
        super().__init__(source)
        self.keys: dict[str, KeyInfo] = dict(source.keys)
        self._targets: dict[str, tuple[str, slice]] = {}
        for alias, target in aliases.items():
            key, columns = target, slice(None)
            if match := COLUMNS.fullmatch(target):
                key, columns = match["key"], slice(*(int(end) if end else None for end in match.groups()[1:]))
            if alias not in source.keys and key in source.keys:
                self._targets[alias] = key, columns
                shape = source.keys[key].shape
                narrowed = (*shape[:-1], len(range(shape[-1])[columns])) if shape else ()
                self.keys[alias] = KeyInfo(narrowed, source.keys[key].dtype)

    def read(self, key: str, episode: int, start: int, stop: int) -> np.ndarray:
        stored, columns = self._targets.get(key, (key, slice(None)))
        values = self.source.read(stored, episode, start, stop)
        return values[..., columns] if values.ndim > 1 else values


def choose_action_keys(source: EpisodeSource, requested: Sequence[str] | None) -> list[str]:
    keys = list(requested or [name for name in ACTION_NAMES if name in source.keys][:1])
    require(
        keys,
        f"{source.path} has no key named 'action'. Say which with data.action_keys=[KEY]; "
        f"its keys are {', '.join(source.keys)}.",
    )
    _check_keys(source, keys, "data.action_keys", ("vector",))
    return keys


def choose_obs_keys(
    source: EpisodeSource, requested: Sequence[str] | None, action_keys: Sequence[str]
) -> tuple[list[str], dict[str, str]]:
    """The observation keys, and for each key that detection left out, the reason."""
    if requested is not None:
        require(requested, "data.obs_keys is empty. Name at least one key, or use null to detect them.")
        _check_keys(source, requested, "data.obs_keys", ("vector", "image", "depth", "point_cloud", "text"))
        return list(requested), {}
    reasons = {key: _reason_to_skip(source, key, action_keys) for key in source.keys if key not in action_keys}
    keys = [key for key, reason in reasons.items() if not reason]
    require(keys, f"Found no observations among {', '.join(source.keys)}. Name them with data.obs_keys=[KEY].")
    return keys, {key: reason for key, reason in reasons.items() if reason}


def _reason_to_skip(source: EpisodeSource, key: str, action_keys: Sequence[str]) -> str:
    if source.keys[key].kind not in ("vector", "image"):
        return f"neither a vector (up to {LARGEST_VECTOR} numbers) nor an (H, W, C) image"
    if key in ACTION_NAMES or BOOKKEEPING.fullmatch(key):
        return "not an observation, by its name"
    for action in action_keys:
        if source.keys[key].shape == source.keys[action].shape and all(
            np.array_equal(source.read(key, episode, 0, length), source.read(action, episode, 0, length))
            for episode, length in enumerate(source.episode_lengths)
        ):
            return f"a copy of {action}"
    return ""


def _check_keys(source: EpisodeSource, keys: Sequence[str], setting: str, kinds: Sequence[str]) -> None:
    require(len(set(keys)) == len(keys), f"{setting} names a key twice: {list(keys)}.")
    for key in keys:
        require(
            key in source.keys,
            f"{source.path} has no key '{key}', which {setting} asks for. {suggest(key, source.keys)} "
            "(task=custom detects the keys of any dataset.)",
        )
        info = source.keys[key]
        require(
            info.kind in kinds,
            f"'{key}' is {info.dtype} of shape {info.shape}, which is no {' or '.join(kinds)}. "
            f"Take it out of {setting}.",
        )
