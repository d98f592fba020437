"""The one policy class. Axes: B batch, T observation steps, H horizon, A action.

Noise has the width of the actions as the denoiser sees them, `sample_dim`: A, unless a transform widens rotations.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from diffpolicy.data.windows import Batch, Observations, Totals
from diffpolicy.modalities.cloud import thin_cloud
from diffpolicy.modalities.depth import depth_picture
from diffpolicy.modalities.image import fit_frames
from diffpolicy.policy.agent import Agent
from diffpolicy.policy.inputs import checked_observations, new_generator
from diffpolicy.policy.normalizer import Normalizer, Statistics
from diffpolicy.policy.objectives.auxiliary import AuxiliaryHead
from diffpolicy.policy.objectives.locator import PointLocator
from diffpolicy.policy.preprocessor import observation_encoder, transformed_shapes
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.policy.transforms import Transform
from diffpolicy.processes import Process
from diffpolicy.registry import DENOISERS, PROCESSES, TRANSFORMS
from diffpolicy.utils.errors import require


class EncodedObs(NamedTuple):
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

        self._vector_shapes, self.sample_dim = transformed_shapes(spec, self.transforms)
        self._vector_normalizers = {key: Normalizer(shape) for key, shape in self._vector_shapes.items()}
        self._cloud_normalizers = {key: Normalizer(spec.thinned_shape(key)[1:]) for key in spec.clouds}
        # A list, since names may hold dots.
        self.obs_normalizers = nn.ModuleList([*self._vector_normalizers.values(), *self._cloud_normalizers.values()])
        steps = (self.horizon,) if spec.policy.normalize_per_step else ()
        self.action_normalizer = Normalizer((*steps, self.sample_dim))

        self.encoder = observation_encoder(spec, self._vector_shapes)
        self.denoiser: nn.Module = DENOISERS.build(spec.denoiser, self.sample_dim, self.encoder.output_dim)
        self.auxiliary, self.locator = None, None
        if spec.auxiliary.keys:
            labels = {key: spec.labels[key] for key in spec.auxiliary.keys}
            self.auxiliary = AuxiliaryHead(self.encoder.sensed_dim, labels)
        if found := spec.locator:
            self.locator = PointLocator(spec.labels[found.key][0], found.view, found.channels, found.strides)

    @property
    def device(self) -> torch.device:
        return self.action_normalizer.center.device

    @property
    def streams(self) -> bool:
        """Whether an agent can give the cameras' frames to `stream` one by one, and keep none."""
        return self.encoder.streams and not self.locator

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
            given = noise.detach().cpu().float().numpy() if isinstance(noise, Tensor) else noise
            start = torch.from_numpy(np.array(given, dtype=np.float32, order="C"))
            expected = (rows, self.horizon, self.sample_dim)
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
        return self.sample_future(obs, noise, fresh_noise, streamed)[:, : self.n_action_steps]

    def sample_future(
        self,
        obs: Observations,
        noise: Tensor,
        fresh_noise: Callable[[], Tensor],
        streamed: Observations | None = None,
    ) -> Tensor:
        """`forward`, to the end of the horizon."""
        encoded = self.encode_obs(obs, streamed)
        sample = self.process.sample(self.denoiser, encoded.cond, noise, fresh_noise, self.action_normalizer.limit)
        return self.decode_actions(sample, encoded)[:, self.first_action :]

    def draw_noise(self, generators: Sequence[torch.Generator]) -> Tensor:
        """(B,H,A), a row from each generator, scaled by `process.noise_scale`."""
        rows = [torch.randn(self.horizon, self.sample_dim, generator=g) for g in generators]
        return self.process.noise_scale * torch.stack(rows).to(self.device)

    def encode_obs(self, obs: Observations, streamed: Observations | None = None) -> EncodedObs:
        spec = self.spec
        frames = {} if streamed else self.fitted_frames(obs, spec.camera_steps)
        stages = [{key: obs[key].to(self.device) for key in (*spec.vectors, *spec.texts)}]
        if self.locator and spec.locator:
            stages[0][spec.locator.key] = self.locator(frames[spec.locator.camera])
        for transform in self.transforms:
            stages.append(transform.observe(stages[-1]))
        clouds = {key: thin_cloud(obs[key], spec.thinned_shape(key)).to(self.device) for key in spec.clouds}
        return EncodedObs(self.encoder(self._normalized(stages.pop() | clouds) | frames, streamed=streamed), stages)

    def fitted_frames(self, obs: Observations, steps: int) -> Observations:
        """The newest frames of each camera as training saw them: uint8 (B, steps, 3, h, w)."""
        frames = {}
        for key in self.spec.cameras:
            pictures = obs[key][:, -steps:]
            if key in self.spec.depth_ranges and pictures.is_floating_point():  # training batches come drawn
                pictures = depth_picture(pictures, *self.spec.depth_ranges[key])
            frames[key] = fit_frames(pictures, self.spec.image.resize, self.spec.image.letterbox).to(self.device)
        return frames

    def encode_actions(self, actions: Tensor, encoded: EncodedObs) -> Tensor:
        """Actions (B,H,A) in the dataset's units -> as the denoiser sees them."""
        for transform, vectors in zip(self.transforms, encoded.stages, strict=True):
            actions = transform.encode(actions, vectors)
        return self.action_normalizer(actions)

    def decode_actions(self, sample: Tensor, encoded: EncodedObs) -> Tensor:
        """The inverse of `encode_actions`."""
        actions = self.action_normalizer.undo(sample)
        for transform, vectors in zip(self.transforms[::-1], encoded.stages[::-1], strict=True):
            actions = transform.decode(actions, vectors)
        return actions

    @torch.inference_mode()
    def stream(self, obs: Observations, states: Mapping[str, Any]) -> tuple[Observations, dict[str, Any]]:
        """Encode the newest frames alone. Returns the `streamed` argument of `plan`, and the next states."""
        return self.encoder.stream(self.fitted_frames(obs, 1), states)

    def loss(
        self,
        batch: Batch,
        generator: torch.Generator,
        noise_draws: int = 1,
        mask_padding: bool = False,
        dtype: torch.dtype = torch.float32,
        totals: Totals | None = None,
    ) -> Tensor:
        """Each observation is encoded once and denoised at `noise_draws` noise levels.

        The networks compute in `dtype`; transforms and scaling always keep float32. Given the `totals` of a
        larger batch, the losses of its shares add up to its loss.
        """
        rows = len(batch.actions)
        steps = int(batch.action_mask.sum()) if mask_padding else batch.action_mask.numel()
        sighted = batch.sightings.rows.tolist() if batch.sightings else []
        totals = totals or Totals(rows, steps, len(sighted))
        batch = self._transformed(batch.to(self.device), generator)
        with nullcontext() if dtype is torch.float32 else torch.autocast(self.device.type, dtype):
            obs = self._normalized(batch.vectors | batch.clouds) | batch.frames
            sensed = self.encoder.sense(obs, generator if self.training else None)
            actions, cond, action_mask = (
                values.repeat_interleave(noise_draws, dim=0) if noise_draws > 1 else values
                for values in (self.action_normalizer(batch.actions), self.encoder.join(sensed, obs), batch.action_mask)
            )
            loss = self.process.loss(self.denoiser, actions, cond, generator, action_mask if mask_padding else None)
            loss = loss * (steps / totals.actions)
            if self.auxiliary:
                loss = loss + self.auxiliary(sensed, batch.vectors) * (self.spec.auxiliary.weight * rows / totals.rows)
            if self.locator and (seen := batch.sightings):
                draws = torch.rand(rows, 3, generator=generator)[sighted] if self.training else None
                loss = loss + self.locator.errors(seen.frames, seen.points, draws).sum() / totals.sightings
        return loss

    def fit_normalizers(self, batches: Iterable[Batch], generator: torch.Generator) -> None:
        """Fit the scaling to training batches, as they are after the transforms."""
        normalizers = self._vector_normalizers | self._cloud_normalizers
        normalizers |= self.auxiliary.normalizers if self.auxiliary else {}
        statistics_of = partial(Statistics, with_quantiles=self.spec.policy.normalize == "quantile")
        observed = {key: statistics_of(normalizer.center.shape) for key, normalizer in normalizers.items()}
        actions = statistics_of(self.action_normalizer.center.shape)
        for batch in batches:
            batch = self._transformed(batch, generator)
            actions.add(batch.actions)
            for key, statistics in observed.items():
                statistics.add((batch.vectors | batch.clouds)[key])
        for key, statistics in observed.items():
            normalizers[key].fit(statistics, self.spec.policy.normalize)
        self.action_normalizer.fit(actions, self.spec.policy.normalize)
        self.process.check_limit(float(self.action_normalizer.limit))

    def _transformed(self, batch: Batch, generator: torch.Generator) -> Batch:
        for position, transform in enumerate(self.transforms):
            if not any(later.needs_final_obs for later in self.transforms[position:]):
                batch = replace(batch, final_obs={})
            batch = transform.augment(batch, generator)
            batch = replace(
                batch,
                vectors=transform.observe(batch.vectors),
                actions=transform.encode(batch.actions, batch.vectors),
                final_obs=batch.final_obs and transform.observe(batch.final_obs),
            )
        return batch

    def _normalized(self, obs: Observations) -> Observations:
        normalizers = self._vector_normalizers | self._cloud_normalizers
        return obs | {key: normalizer(obs[key]) for key, normalizer in normalizers.items()}
