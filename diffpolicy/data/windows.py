"""Training windows, which never cross episodes. Axes: B batch, T time, A action."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from diffpolicy.core import window_indices
from diffpolicy.data.frame_store import open_frame_store
from diffpolicy.data.images import CameraReader
from diffpolicy.data.source import EpisodeSource
from diffpolicy.errors import require

Observations = dict[str, Tensor]


@dataclass(frozen=True)
class Batch:
    vectors: Observations
    """(B, n_obs_steps, ...) float32."""
    frames: Observations
    """(B, T, 3, H, W) uint8, the newest T of the observation steps."""
    actions: Tensor
    """(B, horizon, A) float32, starting at the oldest observation."""
    is_real: Tensor
    """(B, horizon), False where an action is padding."""
    ending: Observations
    """(B, 1, ...): the vectors at the last frame of each window's episode. Empty once no transform needs them."""

    def to(self, device: torch.device) -> "Batch":
        def move(tensors: Observations) -> Observations:
            return {key: values.to(device) for key, values in tensors.items()}

        actions, is_real = self.actions.to(device), self.is_real.to(device)
        return Batch(move(self.vectors), move(self.frames), actions, is_real, move(self.ending))


class Windows:
    """Every window of the given episodes. Vectors are held in memory, so a batch is a few gathers.

    A window may start `n_obs_steps - 1` frames before its episode and end `pad_after` frames after it
    (by default, until the newest observation is the last frame); the nearest real frame fills in.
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
        cameras: Sequence[CameraReader] = (),
        camera_steps: int | None = None,
        cache_dir: Path | None = None,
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
            f"Episode {episodes[int(counts.argmin())]} has {int(lengths.min())} frames, too few for "
            f"policy.horizon={horizon}. Set data.pad_after=null, or leave it out with data.episodes.",
        )
        self._stop = lengths.cumsum(0).repeat_interleave(counts)
        self._first = self._stop - lengths.repeat_interleave(counts)
        self._start = self._first + torch.cat([torch.arange(count) for count in counts.tolist()]) - pad_before
        self._cameras, self._first_episode = cameras, episodes[0]
        self._frames = {camera.key: open_frame_store(camera, episodes, cache_dir) for camera in cameras}

    def __len__(self) -> int:
        return len(self._start)

    def batch(self, indices: Tensor) -> Batch:
        stop = self._stop[indices]
        rows, is_real = window_indices(self._start[indices], self.horizon, self._first[indices], stop)
        observed = rows[:, : self.n_obs_steps]
        filmed = observed[:, -self.camera_steps :]
        return Batch(
            vectors=_gather(self.vectors, observed),
            frames={
                k: read(filmed.flatten()).unflatten(0, filmed.shape).movedim(-1, 2) for k, read in self._frames.items()
            },
            actions=self.actions[rows],
            is_real=is_real,
            ending=_gather(self.vectors, stop[:, None] - 1),
        )

    def digest(self) -> str:
        """Tells whether a resumed run has the same episodes, actions and vectors, and the same first frames."""
        digest = hashlib.sha256()
        for values in (self._stop, self.actions, *self.vectors.values()):
            digest.update(values.numpy().tobytes())
        for camera in self._cameras:  # as stored: resizing may round differently on another processor
            digest.update(camera.source.read(camera.key, self._first_episode, 0, 1).tobytes())
        return digest.hexdigest()


def _gather(tables: Mapping[str, Tensor], rows: Tensor) -> Observations:
    return {key: table[rows] for key, table in tables.items()}


def _read_vectors(source: EpisodeSource, key: str, episodes: Sequence[int]) -> Tensor:
    parts = []
    for episode in episodes:
        with np.errstate(over="ignore"):  # reported below, as infinity
            values = source.read(key, episode, 0, source.episode_lengths[episode]).astype(np.float32)
        finite = np.isfinite(values).reshape(len(values), -1).all(axis=1)
        require(
            finite.all(),
            f"'{key}' has a NaN or an infinity at episode {episode}, frame {finite.argmin()} of {source.path}. "
            "Repair it, or leave the episode out with data.episodes=[...].",
        )
        parts.append(values)
    return torch.from_numpy(np.concatenate(parts))
