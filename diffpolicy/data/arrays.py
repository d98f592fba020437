"""Episodes that the caller holds in memory: a list of {key: array with time first}."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from diffpolicy.data.columns import NOT_RECORDED, ColumnSource, Episode, array_column, sentence_column
from diffpolicy.data.outcomes import SUCCESS
from diffpolicy.data.source import EpisodeSource
from diffpolicy.utils.errors import UserError, require

Episodes = Sequence[Mapping[str, Any]]

EXAMPLE = "[{'state': states, 'action': actions}, ...]"


def open_arrays(episodes: Episodes) -> EpisodeSource:
    """What a file reader would skip with a warning is an error here, since the caller can fix it at once."""
    require(isinstance(episodes, Sequence), f"The data is of type {type(episodes).__name__}. Give a path or {EXAMPLE}.")
    require(len(episodes), f"The list of episodes is empty. Give at least one: {EXAMPLE}.")
    source = ColumnSource(Path("<arrays>"), "arrays", [_episode(*item) for item in enumerate(episodes)], {})
    source.in_memory = True
    for label, reason in source.unread.items():
        raise UserError(f"Cannot use episode {label}. {reason} Repair it, or take it out of the list.")
    for key, gaps in source.gaps.items():
        for episode, gap in gaps.items():
            require(gap == NOT_RECORDED, f"Cannot use '{key}' in episode {episode}. {gap}")
    return source


def _episode(number: int, episode: Mapping[str, Any]) -> Episode:
    require(isinstance(episode, Mapping), f"Episode {number} is of type {type(episode).__name__}. Give {EXAMPLE}.")
    given = {key: [v] if SUCCESS.fullmatch(key) and np.isscalar(v) else v for key, v in _flatten(episode)}
    arrays = {key: _to_numpy(value, f"'{key}' of episode {number}") for key, value in given.items()}
    columns = {key: array_column(values) for key, values in arrays.items() if values.ndim}
    columns |= {key: sentence_column(str(values), columns) for key, values in arrays.items() if not values.ndim}
    return Episode(str(number), dict(sorted(columns.items())))  # a zarr's order, so that both train alike


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        yield from _flatten(value, f"{prefix}{name}/") if isinstance(value, Mapping) else [(f"{prefix}{name}", value)]


def _to_numpy(value: Any, subject: str) -> np.ndarray:
    """Shares memory with an array, and with a tensor on the CPU."""
    if hasattr(value, "detach"):  # a tensor, told without importing torch
        value = (value.float() if "bfloat16" in str(value.dtype) else value).detach().cpu()
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UserError(f"{subject} is not one array ({error}). Stack its time steps, all of one shape.") from error
    require(array.dtype.kind in "biufSUT", f"{subject} has the dtype {array.dtype}. Convert it to numbers or strings.")
    require(array.ndim or array.dtype.kind == "U", f"{subject} is a single value. Give one per time step, or drop it.")
    return array
