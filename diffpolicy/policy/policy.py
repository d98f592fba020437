"""The one policy class. Axes: B batch, T observation steps, H horizon, A action."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from diffpolicy.data.images import fit_frames
from diffpolicy.data.windows import Batch, Observations
from diffpolicy.errors import require
from diffpolicy.models.encoders.observation import ObservationEncoder
from diffpolicy.policy.agent import Agent
from diffpolicy.policy.inputs import checked_observations, new_generator
from diffpolicy.policy.normalizer import Normalizer, Statistics
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.policy.transforms import Transform
from diffpolicy.processes import Process
from diffpolicy.registry import DENOISERS, ENCODERS, PROCESSES, TRANSFORMS


class Situation(NamedTuple):
    """What a policy has made of its observations."""

    cond: Tensor
    stages: list[Observations]
    """The vectors as they reach each transform."""


class Policy(nn.Module):
    """Maps a history of observations to a chunk of actions, both in the dataset's own units."""

    def __init__(self, spec: PolicySpec) -> None:
        super().__init__()
        self.spec = spec
        self.horizon = spec.policy.horizon
        self.n_obs_steps = spec.policy.n_obs_steps
        self.n_action_steps = spec.policy.n_action_steps
        self.first_action = self.n_obs_steps - 1 + spec.policy.action_delay  # its place in the horizon
        self.process: Process = PROCESSES.build(spec.process)
        self.transforms: list[Transform] = [TRANSFORMS.build(t) for t in spec.transforms.values() if t]

        example = {key: torch.zeros(1, self.n_obs_steps, *shape) for key, shape in spec.vectors.items()}
        for transform in self.transforms:
            transform.check(example, spec.action_dim)
            example = transform.observe(example)
        self._vector_shapes = {key: tuple(values.shape[2:]) for key, values in sorted(example.items())}
        self._vector_normalizers = {key: Normalizer(shape) for key, shape in self._vector_shapes.items()}
        self.obs_normalizers = nn.ModuleList(self._vector_normalizers.values())  # names may hold dots
        steps = (self.horizon,) if spec.policy.normalize_per_step else ()
        self.action_normalizer = Normalizer((*steps, spec.action_dim))

        distinct = min(1, len(spec.cameras)) if spec.image.shared_encoder else len(spec.cameras)
        encoders = [ENCODERS.build(spec.encoder, spec.camera_steps) for _ in range(distinct)]
        self.encoder = ObservationEncoder(
            {key: math.prod(shape) for key, shape in self._vector_shapes.items()},
            {key: encoders[number % distinct] for number, key in enumerate(spec.cameras)},
            self.n_obs_steps,
            spec.policy.obs_mlp,
            spec.image.crop,
            spec.image.shift,
        )
        self.denoiser: nn.Module = DENOISERS.build(spec.denoiser, spec.action_dim, self.encoder.output_dim)

    @property
    def device(self) -> torch.device:
        return self.action_normalizer.center.device

    def predict(
        self, obs: Mapping[str, ArrayLike], seed: int | None = None, noise: ArrayLike | None = None
    ) -> np.ndarray:
        """{key: (B, n_obs_steps, ...)} -> actions (B, n_action_steps, A), the first for the newest observation.

        Images are uint8, height x width x channel. The starting noise is `noise` (B, horizon, A) as given,
        or else is drawn from `seed` (at random without one) and scaled by `process.noise_scale`.
        """
        tensors = checked_observations(obs, self.spec, history=True)
        rows = len(next(iter(tensors.values())))
        start = None
        if noise is not None:
            start = torch.tensor(np.array(noise, dtype=np.float32))
            expected = (rows, self.horizon, self.spec.action_dim)
            require(start.shape == expected, f"noise has shape {tuple(start.shape)}; it must be {expected}.")
            require(start.isfinite().all(), "noise holds a NaN or an infinity.")
        return self.plan(tensors, [new_generator(seed)] * rows, start)

    def agent(self, seed: int | None = None) -> Agent:
        """An agent that takes one observation at a time, and keeps the history and the action queue."""
        return Agent(self, seed)

    @torch.inference_mode()
    def plan(
        self,
        obs: Observations,
        generators: Sequence[torch.Generator],
        noise: Tensor | None = None,
        streamed: Observations | None = None,
    ) -> np.ndarray:
        """`predict` for checked tensors. Row i takes its noise from `generators[i]`, whatever shares its batch."""
        draw = partial(self.draw_noise, generators)
        return self(obs, draw() if noise is None else noise.to(self.device), draw, streamed).cpu().numpy()

    def forward(
        self,
        obs: Observations,
        noise: Tensor,
        fresh_noise: Callable[[], Tensor],
        streamed: Observations | None = None,
    ) -> Tensor:
        """Raw observations and noise (B,H,A) -> actions (B, n_action_steps, A), in tensor code alone."""
        situation = self.perceive(obs, streamed)
        sample = self.process.sample(self.denoiser, situation.cond, noise, fresh_noise, self.action_normalizer.limit)
        first = self.first_action
        return self.decode_actions(sample, situation)[:, first : first + self.n_action_steps]

    def draw_noise(self, generators: Sequence[torch.Generator]) -> Tensor:
        """(B,H,A), a row from each generator, scaled by `process.noise_scale`."""
        rows = [torch.randn(self.horizon, self.spec.action_dim, generator=g) for g in generators]
        return self.process.noise_scale * torch.stack(rows).to(self.device)

    def perceive(self, obs: Observations, streamed: Observations | None = None) -> Situation:
        stages = [{key: obs[key].to(self.device) for key in self.spec.vectors}]
        for transform in self.transforms:
            stages.append(transform.observe(stages[-1]))
        frames = {} if streamed else self._frames(obs, self.spec.camera_steps)
        return Situation(self.encoder(self._normalized(stages.pop()) | frames, streamed=streamed), stages)

    def encode_actions(self, actions: Tensor, situation: Situation) -> Tensor:
        """Actions (B,H,A) in the dataset's units -> as the denoiser sees them."""
        for transform, vectors in zip(self.transforms, situation.stages, strict=True):
            actions = transform.encode(actions, vectors)
        return self.action_normalizer(actions)

    def decode_actions(self, sample: Tensor, situation: Situation) -> Tensor:
        """The inverse of `encode_actions`."""
        actions = self.action_normalizer.undo(sample)
        for transform, vectors in zip(self.transforms[::-1], situation.stages[::-1], strict=True):
            actions = transform.decode(actions, vectors)
        return actions

    @torch.inference_mode()
    def stream(self, obs: Observations, states: Mapping[str, Any]) -> tuple[Observations, dict[str, Any]]:
        """Encode the newest frames alone. Returns the `streamed` argument of `plan`, and the next states."""
        return self.encoder.stream(self._frames(obs, 1), states)

    def loss(
        self,
        batch: Batch,
        generator: torch.Generator,
        noise_draws: int = 1,
        mask_padding: bool = False,
        dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        """Each observation is encoded once and denoised at `noise_draws` noise levels.

        The networks compute in `dtype`; transforms and scaling always keep float32.
        """
        batch = self._transformed(batch.to(self.device), generator)
        with nullcontext() if dtype is torch.float32 else torch.autocast(self.device.type, dtype):
            cond = self.encoder(self._normalized(batch.vectors) | batch.frames, generator if self.training else None)
            actions, cond, is_real = (
                values.repeat_interleave(noise_draws, dim=0) if noise_draws > 1 else values
                for values in (self.action_normalizer(batch.actions), cond, batch.is_real)
            )
            return self.process.loss(self.denoiser, actions, cond, generator, is_real if mask_padding else None)

    def fit_normalizers(self, batches: Iterable[Batch], generator: torch.Generator) -> None:
        """Fit the scaling to training batches, as they are after the transforms."""
        vectors = {key: Statistics(shape) for key, shape in self._vector_shapes.items()}
        actions = Statistics(self.action_normalizer.center.shape)
        for batch in batches:
            batch = self._transformed(batch, generator)
            actions.add(batch.actions)
            for key, statistics in vectors.items():
                statistics.add(batch.vectors[key])
        for key, statistics in vectors.items():
            self._vector_normalizers[key].fit(statistics, self.spec.policy.normalize)
        self.action_normalizer.fit(actions, self.spec.policy.normalize)
        self.process.check_limit(float(self.action_normalizer.limit))

    def _transformed(self, batch: Batch, generator: torch.Generator) -> Batch:
        for position, transform in enumerate(self.transforms):
            if not any(later.needs_ending for later in self.transforms[position:]):
                batch = replace(batch, ending={})
            batch = transform.augment(batch, generator)
            batch = replace(
                batch,
                vectors=transform.observe(batch.vectors),
                actions=transform.encode(batch.actions, batch.vectors),
                ending=batch.ending and transform.observe(batch.ending),
            )
        return batch

    def _normalized(self, vectors: Observations) -> Observations:
        return {key: normalizer(vectors[key]) for key, normalizer in self._vector_normalizers.items()}

    def _frames(self, obs: Observations, steps: int) -> Observations:
        size, keep_aspect = self.spec.image.resize, self.spec.image.letterbox
        return {key: fit_frames(obs[key][:, -steps:], size, keep_aspect).to(self.device) for key in self.spec.cameras}
