"""Training windows, which never cross episodes. Axes: B batch, T time, A action."""

import copy
import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from diffpolicy.core import window_indices
from diffpolicy.data.source import EpisodeSource
from diffpolicy.data.tables import Table
from diffpolicy.utils.errors import require

Observations = dict[str, Tensor]
PREVIOUS_ACTION = "previous_action"
MAX_REPEATED_WINDOWS = 20_000_000


@dataclass(frozen=True)
class Batch:
    vectors: Observations
    """(B, n_obs_steps, ...) float32: observations, labels and embedded text."""
    frames: Observations
    """(B, T, 3, H, W) uint8, the newest T of the observation steps."""
    actions: Tensor
    """(B, horizon, A) float32, starting at the oldest observation."""
    action_mask: Tensor
    """(B, horizon), False where an action is padding."""
    final_obs: Observations
    """(B, 1, ...): the vectors at the last frame of each window's episode. Empty once no transform needs them."""
    others: Observations = field(default_factory=dict)
    """(B, n_obs_steps, ...): point clouds and any further kinds."""
    extras: Observations = field(default_factory=dict)
    """What objectives read for themselves. Transforms leave it alone."""

    @property
    def obs(self) -> Observations:
        return self.frames | self.others | self.vectors

    def map_obs(self, change: Callable[[Tensor], Tensor]) -> Self:
        vectors, frames, others = (
            {key: change(values) for key, values in group.items()} for group in (self.vectors, self.frames, self.others)
        )
        return replace(self, vectors=vectors, frames=frames, others=others)


class Observed(NamedTuple):
    """One key of a batch: where it comes from, the field that it goes in, and how many of the newest steps."""

    table: Table
    group: str
    steps: int


class Windows:
    """Every window of the given episodes, whose frames `actions` (N,A) and the tables hold end to end.

    A window may start `n_obs_steps - 1` frames before its episode and end `pad_after` frames after it
    (by default, until the newest observation is the last frame); the nearest real frame fills in.
    An episode's weight repeats its windows.
    """

    def __init__(
        self,
        source: EpisodeSource,
        episodes: Sequence[int],
        actions: Tensor,
        observed: Mapping[str, Observed],
        horizon: int,
        n_obs_steps: int,
        pad_after: int | None = None,
        episode_weights: Sequence[float] | None = None,
    ) -> None:
        self.episodes, self.actions, self.observed = list(episodes), actions, observed
        self.horizon, self.n_obs_steps = horizon, n_obs_steps
        lengths = torch.tensor([source.episode_lengths[episode] for episode in episodes])
        pad_before = n_obs_steps - 1
        pad_after = horizon - n_obs_steps if pad_after is None else pad_after
        counts = (lengths + pad_before + pad_after - horizon + 1).clamp(min=0)
        require(
            counts.all(),
            f"Episode {source.label(episodes[int(counts.argmin())])} has {int(lengths.min())} frames, too few "
            f"for policy.horizon={horizon}. Set data.pad_after=null, or leave it out with data.exclude.",
        )
        drawn = _repeated(counts, episode_weights) if episode_weights else counts
        self.counts: list[int] = drawn.tolist()
        self._ends = lengths.cumsum(0)
        self._stop = self._ends.repeat_interleave(drawn)
        self._first = self._stop - lengths.repeat_interleave(drawn)
        offsets = [torch.arange(n) * count // n for count, n in zip(counts.tolist(), self.counts, strict=True)]
        self._start = self._first + torch.cat(offsets) - pad_before

    def __len__(self) -> int:
        return len(self._start)

    def load(self) -> Self:
        for observed in self.observed.values():
            observed.table.load()
        return self

    def episode_frames(self) -> list[np.ndarray]:
        """Each episode's frame numbers."""
        return np.split(np.arange(len(self.actions)), self._ends[:-1].numpy())

    def frame_numbers(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """(B, horizon): each window's frames, and which of them are not padding."""
        return window_indices(self._start[indices], self.horizon, self._first[indices], self._stop[indices])

    def batch(self, indices: Tensor, without: Collection[str] = (), rows: slice = slice(None)) -> Batch:
        """Keys that are costly to read, such as cameras, are defined for `rows` of the batch only."""
        frames, action_mask = self.frame_numbers(indices)
        batch = Batch({}, {}, self.actions[frames], action_mask, {})
        for key, (table, group, steps) in self.observed.items():
            if key not in without:
                getattr(batch, group)[key] = table.gather(frames[:, self.n_obs_steps - steps : self.n_obs_steps], rows)
        for key in batch.vectors:
            batch.final_obs[key] = self.observed[key].table.gather(self._stop[indices, None] - 1)
        return batch

    def previous_actions(self, indices: Tensor) -> Tensor:
        """(B, n_obs_steps, A): the action before each observation. NaN before an episode's first."""
        frames = self._start[indices, None] + torch.arange(-1, self.n_obs_steps - 1)
        return self.actions[frames.clamp(min=0)].where((frames >= self._first[indices, None])[..., None], torch.nan)

    def within(self, spans: Sequence[range]) -> Self:
        """The windows whose newest observation lies in its episode's span of frames."""
        episode = torch.arange(len(spans)).repeat_interleave(torch.tensor(self.counts))
        starts, stops = torch.tensor([(span.start, span.stop) for span in spans])[episode].T
        newest = self._start + self.n_obs_steps - 1 - self._first
        kept, windows = (starts <= newest) & (newest < stops), copy.copy(self)
        windows._start, windows._first, windows._stop = self._start[kept], self._first[kept], self._stop[kept]
        windows.counts = episode[kept].bincount(minlength=len(spans)).tolist()
        return windows

    def digest(self) -> str:
        """Tells whether a resumed run has the same episodes, actions and observations."""
        digest = hashlib.sha256(self._stop.numpy().tobytes() + self.actions.numpy().tobytes())
        for observed in self.observed.values():
            digest.update(observed.table.fingerprint())
        return digest.hexdigest()


def _repeated(counts: Tensor, weights: Sequence[float]) -> Tensor:
    """How many windows each episode has with repeats, when those of the lowest weight have each of theirs once."""
    repeated = counts * torch.tensor(weights, dtype=torch.float64) / min(weights)
    require(repeated.sum() <= MAX_REPEATED_WINDOWS, "data.weights are too uneven for these datasets. Even them out.")
    return repeated.round().long()
