"""Datasets made from others: every Nth frame of one, or several end to end."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from diffpolicy.core import resize
from diffpolicy.data.column_order import ReorderedSource
from diffpolicy.data.keys import KeyInfo
from diffpolicy.data.limits import frame_bytes
from diffpolicy.data.pixels import probed_pixel_scale
from diffpolicy.data.problems import Cause, Problem
from diffpolicy.data.source import EpisodeSource, View

READ_BYTES = 16 << 20


class StridedSource(View):
    """Frames 0, `stride`, 2 * `stride`, ... of each episode."""

    def __init__(self, source: EpisodeSource, stride: int) -> None:
        super().__init__(source)
        self._stride = stride
        self.episode_lengths = [-(-length // stride) for length in source.episode_lengths]
        self.fps = self.fps and self.fps / stride

    def read(self, key: str, episode: int, start: int, stop: int) -> np.ndarray:
        stride = self._stride
        per_read = max(1, READ_BYTES // max(1, stride * frame_bytes(self.keys[key])))
        spans = [(first, min(first + per_read, stop) - 1) for first in range(start, stop, per_read)]
        reads = (self.source.read(key, episode, first * stride, last * stride + 1) for first, last in spans)
        return np.concatenate([frames[::stride].copy() for frames in reads])

    def origin(self, key: str, episode: int) -> tuple[Sequence[Path], object]:
        files, location = super().origin(key, episode)
        return files, (location, "stride", self._stride)


class JoinedSource(EpisodeSource):
    """The episodes of several sources, numbered on from one to the next, with the keys that all of them have.

    `left_out` has the reason for each key that is not shared.
    A camera that differs only in size is resized to the first source's, and named columns are put in its order.
    """

    def __init__(self, sources: Sequence[EpisodeSource]) -> None:
        first, names = sources[0], {key: own for source in sources[::-1] for key, own in source.columns.items()}
        self.sources = [ReorderedSource(source, names, "the datasets before it") for source in sources]
        self._episodes = [(source, e) for source in self.sources for e in range(len(source.episode_lengths))]
        self.path, self.columns, self.default_actions = first.path, names, first.default_actions
        self.aliases = first.aliases
        self.format = " + ".join(dict.fromkeys(source.format for source in self.sources))
        self.episode_lengths = [source.episode_lengths[episode] for source, episode in self._episodes]
        self.not_observed = {key: why for source in self.sources for key, why in source.not_observed.items()}
        self.in_memory = any(source.in_memory for source in self.sources)
        self.problems: list[Problem] = [problem for source in self.sources for problem in source.problems]
        self.keys: dict[str, KeyInfo] = {}
        self.gaps: dict[str, dict[int, Problem]] = {}
        self.left_out: dict[str, str] = {}
        for key in dict.fromkeys(key for source in sources for key in source.keys):
            self._add_key(key)

        for number, (source, index) in enumerate(self._episodes):
            for key, gaps in source.gaps.items():
                if key in self.keys and index in gaps:
                    self.gaps.setdefault(key, {})[number] = gaps[index]
        self.gaps |= {key: dict.fromkeys(range(len(self._episodes)), Problem(r)) for key, r in self.left_out.items()}
        rates = sorted({source.fps for source in self.sources if source.fps})
        if rates and rates[-1] > 1.01 * rates[0]:
            found = " and ".join(f"{rate:g}" for rate in rates)
            message = f"The datasets were recorded at {found} frames a second, so their time steps differ."
            self.problems.append(Problem(f"{message} Resample them to one rate."))
        else:
            self.fps = rates[0] if rates else None

    def read(self, key: str, episode: int, start: int, stop: int) -> np.ndarray:
        source, index = self._episodes[episode]
        values, info = source.read(key, index, start, stop), self.keys[key]
        if info.kind == "vector":
            return values.reshape(-1, *info.shape).astype(info.dtype, copy=False)
        if source.keys[key].shape != info.shape:
            frames = torch.tensor(values).movedim(-1, 1)
            return resize(frames, (info.shape[0], info.shape[1])).movedim(1, -1).contiguous().numpy()
        return values

    def label(self, episode: int) -> str:
        source, index = self._episodes[episode]
        return f"{source.label(index)} of {source.path.name} (number {episode})"

    def origin(self, key: str, episode: int) -> tuple[Sequence[Path], object]:
        source, index = self._episodes[episode]
        return source.origin(key, index)

    def _add_key(self, key: str) -> None:
        if lacking := [source for source in self.sources if key not in source.keys]:
            self.left_out[key] = f"{lacking[0].path} does not have it. If it has another name there, add data.aliases."
            return
        first, *others = infos = [source.keys[key] for source in self.sources]
        if all(info.kind == "vector" and (info.shape or (1,)) == (first.shape or (1,)) for info in infos):
            self.keys[key] = KeyInfo(first.shape, np.result_type(*(info.dtype for info in infos)))
        elif first.kind == "image" and len({probed_pixel_scale(source, key) for source in self.sources}) > 1:
            self.left_out[key] = "Its pixels run to 1 in some datasets and to 255 in others."
        elif all(info == first for info in others):
            self.keys[key] = first
        elif all(info.kind == "image" and (info.dtype, info.shape[-1]) == (np.uint8, 3) for info in infos):
            self.keys[key] = first
            message = f"'{key}' differs in size between the datasets. All is resized to {first.shape[:2]}."
            self.problems.append(Problem(message, Cause.SHAPE))
        else:
            source, info = next((s, i) for s, i in zip(self.sources, infos, strict=True) if i != first)
            self.left_out[key] = (
                f"It is {first.dtype} of shape {first.shape} in {self.path}, but {info.dtype} of shape {info.shape} "
                f"in {source.path}."
            )
