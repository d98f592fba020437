"""Training windows, which never cross episodes. Axes: B batch, T time, A action."""

import copy
import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self, cast

import numpy as np
import torch
from torch import Tensor

from diffpolicy.data.limits import MAX_REPEATED_WINDOWS
from diffpolicy.data.source import EpisodeSource
from diffpolicy.data.tables import MemoryTable, Table
from diffpolicy.utils.errors import require

Observations = dict[str, Tensor]
PREVIOUS_ACTION = "previous_action"
PER_WINDOW = ("_newest", "_first", "_stop", "_last_action")
HOLDING_EVERY = 23  # windows


@dataclass(frozen=True)
class Batch:
    vectors: Observations
    """(B, history_steps, ...) float32: observations, labels and embedded text."""
    frames: Observations
    """(B, T, 3, H, W) uint8, the newest T of the observation steps."""
    actions: Tensor
    """(B, horizon, A) float32, starting at the oldest observation."""
    action_mask: Tensor
    """(B, horizon), False where an action is padding."""
    final_obs: Observations
    """(B, 1, ...): the vectors at the last frame of each window's episode. Empty once no transform needs them."""
    others: Observations = field(default_factory=dict)
    """(B, history_steps, ...): point clouds and any further kinds."""
    extras: Observations = field(default_factory=dict)
    """What objectives read for themselves. Transforms leave it alone."""
    shifted: Observations = field(default_factory=dict)
    """For objectives: the observations of the loss's rows alone, with frames shifted and cropped as encoded."""
    features: Observations = field(default_factory=dict)
    """(B, T, F): in place of `frames`, where the cameras' encoders are frozen."""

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

    A window has `horizon` frames, `stride` apart, of which the first `history_steps` are observed. There is one for
    each frame as its newest observation, unless `pad_after` limits how many frames it may reach past its episode.
    Beyond an episode's ends, the nearest real frame fills in. An episode's weight repeats its windows.
    """

    def __init__(
        self,
        source: EpisodeSource,
        episodes: Sequence[int],
        actions: Tensor,
        observed: Mapping[str, Observed],
        horizon: int,
        history_steps: int,
        stride: int = 1,
        pad_after: int | None = None,
        episode_weights: Sequence[float] | None = None,
    ) -> None:
        self.episodes, self.actions, self.observed = list(episodes), actions, observed
        self.history_steps, self._stride = history_steps, stride
        self._offsets = stride * (torch.arange(horizon) - history_steps + 1)
        lengths = torch.tensor([source.episode_lengths[episode] for episode in episodes])
        counts = lengths if pad_after is None else (lengths + pad_after - self._offsets[-1]).clamp(min=0)
        require(
            counts.all(),
            f"Episode {source.label(episodes[int(counts.argmin())])} has {int(lengths.min())} frames, too few "
            f"for policy.horizon={horizon}. Set data.pad_after=null, or leave it out with data.exclude.",
        )
        drawn = _repeated(counts, episode_weights) if episode_weights else counts
        self.counts: list[int] = drawn.tolist()
        self._ends = lengths.cumsum(0)
        # For each window: its episode's frames, its newest observation, and the last action that it may learn.
        self._stop = self._ends.repeat_interleave(drawn)
        self._first = self._stop - lengths.repeat_interleave(drawn)
        offsets = [torch.arange(n) * count // n for count, n in zip(counts.tolist(), self.counts, strict=True)]
        self._newest, self._last_action = self._first + torch.cat(offsets), self._stop - 1
        self._holds = torch.zeros_like(self._newest, dtype=torch.bool)  # whether the last action goes on for ever
        self._layout = self._stop.numpy().tobytes()

    def __len__(self) -> int:
        return len(self._newest)

    def load(self) -> Self:
        for observed in self.observed.values():
            observed.table.load()
        return self

    def episode_frames(self) -> list[np.ndarray]:
        """Each episode's frame numbers."""
        return np.split(np.arange(len(self.actions)), self._ends[:-1].numpy())

    def newest_frames(self) -> Tensor:
        """Each window's newest observed frame."""
        return self.frame_numbers(torch.arange(len(self)), torch.zeros(1, dtype=torch.long))[0][:, 0]

    def episode_numbers(self) -> Tensor:
        """Each window's place in `episodes`."""
        return torch.arange(len(self.counts)).repeat_interleave(torch.tensor(self.counts))

    def by_instruction(self, text_keys: Collection[str]) -> tuple[Tensor, ...]:
        """The numbers of the windows that are told the same, in order."""
        newest = self.newest_frames()
        sentences = [cast(MemoryTable, self.observed[key].table).values[newest] for key in text_keys]
        tasks = torch.stack([0 * newest, *sentences], dim=1).unique(dim=0, return_inverse=True)[1]
        return tasks.argsort(stable=True).split(tasks.bincount().tolist())

    def frame_numbers(self, indices: Tensor, offsets: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """(B, horizon): each window's frames, and which are not padding. Or those at `offsets` from its newest."""
        wanted = self._newest[indices, None] + (self._offsets if offsets is None else offsets)
        frames = wanted.clamp(self._first[indices, None], self._stop[indices, None] - 1)
        return frames, frames == wanted

    def batch(self, indices: Tensor, without: Collection[str] = (), rows: slice = slice(None)) -> Batch:
        """Keys that are costly to read, such as cameras, are defined for `rows` of the batch only."""
        (frames, action_mask), history = self.frame_numbers(indices), self.history_steps
        action_mask = action_mask | (self._holds[indices, None] & (self._offsets > 0))
        known = frames.minimum(self._last_action[indices, None])
        # Past a cue, the demonstrations whose cue is still to come should decide. Where there are none, it holds still.
        action_mask = action_mask & ((known == frames) | (self._newest[indices, None] % HOLDING_EVERY == 0))
        batch = Batch({}, {}, self.actions[known], action_mask, {})
        for key, (table, group, steps) in self.observed.items():
            if key not in without:
                getattr(batch, group)[key] = table.gather(frames[:, history - steps : history], rows)
        for key in batch.vectors:
            batch.final_obs[key] = self.observed[key].table.gather(self._stop[indices, None] - 1)
        return batch

    def within(self, is_kept: Tensor, cues: Tensor, ends_at_rest: Tensor) -> Self:
        """The windows whose newest frame `is_kept` (N,). None learns the actions after the next of the `cues`.

        Those of an episode that `ends_at_rest` learn to stay there, or relative targets would wander on.
        """
        kept, windows = is_kept[self._newest.minimum(self._stop - 1)], copy.copy(self)
        following = torch.cat([cues, self._ends[-1:]])[torch.searchsorted(cues, self._newest, right=True)]
        unprompted = (following - 1 - self._stride).maximum(self._newest)  # a cue may be noticed before it is plain
        windows._last_action = unprompted.where(following < self._stop, self._last_action)
        windows._holds = ends_at_rest[self.episode_numbers()]
        for name in (*PER_WINDOW, "_holds"):
            setattr(windows, name, getattr(windows, name)[kept])
        windows.counts = [int(each.sum()) for each in kept.split(self.counts)]
        return windows

    def broken_at(self, gaps: Tensor) -> Self:
        """No window spans a gap in the recording. `gaps` has the numbers of the frames that follow one, in order."""
        windows, edges = copy.copy(self), torch.cat([gaps.new_zeros(1), gaps, self._ends[-1:]])
        following = torch.searchsorted(edges, self._newest, right=True)
        windows._first, windows._stop = self._first.maximum(edges[following - 1]), self._stop.minimum(edges[following])
        windows._last_action = self._last_action.minimum(windows._stop - 1)
        windows._holds = self._holds & (windows._stop == self._stop)
        return windows

    def digest(self) -> str:
        """Tells whether a resumed run has the same episodes, actions and observations."""
        digest = hashlib.sha256(self._layout + self.actions.numpy().tobytes())
        for observed in self.observed.values():
            digest.update(observed.table.fingerprint())
        return digest.hexdigest()


def _repeated(counts: Tensor, weights: Sequence[float]) -> Tensor:
    """How many windows each episode has with repeats, when those of the lowest weight have each of theirs once."""
    repeated = counts * torch.tensor(weights, dtype=torch.float64) / min(weights)
    require(repeated.sum() <= MAX_REPEATED_WINDOWS, "data.weights are too uneven for these datasets. Even them out.")
    return repeated.round().long()
