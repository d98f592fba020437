"""Training windows, which never cross episodes. Axes: B batch, T time, A action."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from diffpolicy.core import window_indices
from diffpolicy.data.cache.frame_store import open_frame_store
from diffpolicy.data.source import EpisodeSource, View
from diffpolicy.modalities.cloud import CloudReader
from diffpolicy.modalities.depth import DepthReader
from diffpolicy.modalities.image import CameraReader
from diffpolicy.utils.errors import require

Observations = dict[str, Tensor]
MAX_REPEATED_WINDOWS = 20_000_000


class Sightings(NamedTuple):
    """Frames with the points that they show, as recorded: transforms leave them alone."""

    rows: Tensor
    """(n,): which rows of the batch they are the newest observation of."""
    frames: Tensor
    """(n,3,H,W) uint8."""
    points: Tensor


class Sighted(NamedTuple):
    """Asks for sightings of the vector `key`, for one row in `every`."""

    camera: CameraReader | DepthReader
    key: str
    every: int


class Totals(NamedTuple):
    """What a whole batch's losses are means over."""

    rows: int
    actions: int
    sightings: int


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
    clouds: Observations = field(default_factory=dict)
    """(B, n_obs_steps, points, columns) float32."""
    sightings: Sightings | None = None

    def to(self, device: torch.device) -> "Batch":
        def move(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: move(values) for key, values in value.items()}
            if isinstance(value, Sightings):
                return Sightings(*map(move, value))
            return value if value is None else value.to(device)

        return Batch(*(move(getattr(self, part.name)) for part in fields(self)))


class Windows:
    """Every window of the given episodes. Vectors are held in memory, so a batch is a few gathers.

    A window may start `n_obs_steps - 1` frames before its episode and end `pad_after` frames after it
    (by default, until the newest observation is the last frame); the nearest real frame fills in.
    `texts` gives each text key's sentences and their embeddings. An episode's `episode_weights` repeats its windows.
    """

    def __init__(
        self,
        source: EpisodeSource,
        episodes: Sequence[int],
        *,
        vector_keys: Sequence[str],
        action_keys: Sequence[str],
        horizon: int,
        n_obs_steps: int,
        pad_after: int | None = None,
        cameras: Sequence[CameraReader | DepthReader] = (),
        camera_steps: int | None = None,
        cache_dir: Path | None = None,
        clouds: Sequence[CloudReader] = (),
        texts: Mapping[str, tuple[Sequence[str], Tensor]] | None = None,
        sighted: Sighted | None = None,
        episode_weights: Sequence[float] | None = None,
    ) -> None:
        self.horizon, self.n_obs_steps, self.camera_steps = horizon, n_obs_steps, camera_steps or n_obs_steps
        self.vectors = {key: _read_vectors(source, key, episodes) for key in vector_keys}
        columns = [_read_vectors(source, key, episodes) for key in action_keys]
        self.actions = torch.cat([values.reshape(len(values), -1) for values in columns], dim=1)

        lengths = torch.tensor([source.episode_lengths[episode] for episode in episodes])
        pad_before = n_obs_steps - 1
        pad_after = horizon - n_obs_steps if pad_after is None else pad_after
        counts = (lengths + pad_before + pad_after - horizon + 1).clamp(min=0)
        require(
            counts.all(),
            f"Episode {View(source).label(episodes[int(counts.argmin())])} has {int(lengths.min())} frames, too few "
            f"for policy.horizon={horizon}. Set data.pad_after=null, or leave it out with data.episodes.",
        )
        drawn = _repeated(counts, episode_weights) if episode_weights else counts
        self._stop = lengths.cumsum(0).repeat_interleave(drawn)
        self._first = self._stop - lengths.repeat_interleave(drawn)
        places = [torch.arange(n) * count // n for count, n in zip(counts.tolist(), drawn.tolist(), strict=True)]
        self._start = self._first + torch.cat(places) - pad_before
        self.episodes, self.counts = list(episodes), drawn.tolist()

        self._texts = {
            key: (_sentence_numbers(source, key, episodes, sentences), embeddings)
            for key, (sentences, embeddings) in (texts or {}).items()
        }
        self._cameras, self._clouds, self._sighted = cameras, clouds, sighted
        self._readers = [*cameras, *clouds, *([sighted.camera] if sighted else [])]
        self._stores = {reader.key: open_frame_store(reader, episodes, cache_dir) for reader in self._readers}

    def __len__(self) -> int:
        return len(self._start)

    def batch(self, indices: Tensor, first_row: int = 0) -> Batch:
        """`first_row` is where these rows begin, if they are a share of a larger batch."""
        rows, action_mask = self._rows(indices)
        observed = rows[:, : self.n_obs_steps]
        filmed = observed[:, -self.camera_steps :]
        texts = {key: embeddings[numbers[observed]] for key, (numbers, embeddings) in self._texts.items()}
        return Batch(
            vectors=_gather(self.vectors, observed) | texts,
            frames={camera.key: self._read(camera.key, filmed).movedim(-1, 2) for camera in self._cameras},
            actions=self.actions[rows],
            action_mask=action_mask,
            final_obs=_gather(self.vectors, self._stop[indices, None] - 1),
            clouds={cloud.key: self._read(cloud.key, observed) for cloud in self._clouds},
            sightings=self._sighted and self._sightings(self._sighted, observed[:, -1], first_row),
        )

    def totals(self, indices: Tensor, mask_padding: bool) -> Totals:
        actions = int(self._rows(indices)[1].sum()) if mask_padding else len(indices) * self.horizon
        return Totals(len(indices), actions, len(indices[:: self._sighted.every]) if self._sighted else 0)

    def previous_actions(self, indices: Tensor) -> Tensor:
        """(B,A): the action before each window's newest observation, or the episode's first."""
        return self.actions[(self._start[indices] + self.n_obs_steps - 2).maximum(self._first[indices])]

    def _rows(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        return window_indices(self._start[indices], self.horizon, self._first[indices], self._stop[indices])

    def _read(self, key: str, rows: Tensor) -> Tensor:
        return self._stores[key](rows.flatten()).unflatten(0, rows.shape)

    def _sightings(self, sighted: Sighted, newest: Tensor, first_row: int) -> Sightings:
        chosen = torch.arange(len(newest))[-first_row % sighted.every :: sighted.every]
        frames = torch.empty(0, *sighted.camera.shape, dtype=torch.uint8)
        if len(chosen):
            frames = self._read(sighted.camera.key, newest[chosen])
        return Sightings(chosen, frames.movedim(-1, 1), self.vectors[sighted.key][newest[chosen]])

    def digest(self) -> str:
        """Tells whether a resumed run has the same episodes, actions and vectors, and the same first frames."""
        digest = hashlib.sha256()
        for values in (self._stop, self.actions, *self.vectors.values(), *(n for n, _ in self._texts.values())):
            digest.update(values.numpy().tobytes())
        for reader in self._readers:  # as stored: resizing may round differently on another processor
            digest.update(reader.source.read(reader.key, self.episodes[0], 0, 1).tobytes())
        return digest.hexdigest()


def read_sentences(source: EpisodeSource, key: str, episodes: Sequence[int]) -> list[str]:
    """The distinct sentences of a text key, commonest first."""
    counts = Counter(str(text) for e in episodes for text in source.read(key, e, 0, source.episode_lengths[e]))
    return [sentence for sentence, _ in counts.most_common()]


def _sentence_numbers(source: EpisodeSource, key: str, episodes: Sequence[int], sentences: Sequence[str]) -> Tensor:
    numbers = {sentence: number for number, sentence in enumerate(sentences)}
    return torch.tensor(
        [numbers[str(text)] for e in episodes for text in source.read(key, e, 0, source.episode_lengths[e])]
    )


def _repeated(counts: Tensor, episode_weights: Sequence[float]) -> Tensor:
    """How many windows each episode has with repeats, when the least emphasised ones have each of theirs once."""
    repeated = counts * torch.tensor(episode_weights, dtype=torch.float64) / min(episode_weights)
    require(
        repeated.sum() <= MAX_REPEATED_WINDOWS, "data.weights are too uneven for these datasets. Bring them closer."
    )
    return repeated.round().long()


def _gather(tables: Mapping[str, Tensor], rows: Tensor) -> Observations:
    return {key: table[rows] for key, table in tables.items()}


def _read_vectors(source: EpisodeSource, key: str, episodes: Sequence[int]) -> Tensor:
    parts, label = [], View(source).label
    for episode in episodes:
        with np.errstate(over="ignore"):  # reported below, as infinity
            values = source.read(key, episode, 0, source.episode_lengths[episode]).astype(np.float32)
        finite = np.isfinite(values).reshape(len(values), -1).all(axis=1)
        require(
            finite.all(),
            f"'{key}' has a NaN or an infinity at episode {label(episode)}, frame {finite.argmin()} of "
            f"{source.path}. Repair it, or leave the episode out with data.episodes=[...].",
        )
        parts.append(values)
    return torch.from_numpy(np.concatenate(parts))
