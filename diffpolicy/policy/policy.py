"""The one policy class. Axes: B batch, T observation steps, H horizon, A action.

Noise has the width of the actions as the denoiser sees them, `sample_dim`: A, unless a transform widens rotations.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from diffpolicy.data.windows import PREVIOUS_ACTION, Batch, Observations
from diffpolicy.models import fuse
from diffpolicy.models.encoders.camera import StreamingEncoder
from diffpolicy.models.encoders.observation import ObservationEncoder
from diffpolicy.policy.agent import Agent
from diffpolicy.policy.best_of import best_sample
from diffpolicy.policy.bounds import Bounds
from diffpolicy.policy.continuity import Continuity
from diffpolicy.policy.critic import Critic
from diffpolicy.policy.inputs import checked_noise, checked_observations
from diffpolicy.policy.objectives import Objective
from diffpolicy.policy.postprocessing import postprocess
from diffpolicy.policy.preprocessor import EncodedObs, Preprocessor
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.policy.speed_up import SpeedUp
from diffpolicy.processes import Process
from diffpolicy.registry import DENOISERS, PROCESSES
from diffpolicy.utils.errors import memory_errors_as_user_errors
from diffpolicy.utils.random import BatchRandom, new_generator
from diffpolicy.utils.transfers import upload

OUT_OF_MEMORY_FIX = "Predict for fewer rows at a time (eval.n_envs), or use device=cpu."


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
        self.objectives: dict[str, Objective] = spec.new_objectives()
        self.consumed = [key for objective in self.objectives.values() for key in objective.consumes]
        provided = [key for objective in self.objectives.values() for key in objective.provides]

        self.preprocessor = preprocessor = Preprocessor(spec, provided, self.consumed)
        self.obs_normalizers = nn.ModuleList(preprocessor.normalizers.values())  # a list, since keys may hold dots
        self.action_normalizer, self.sample_dim = preprocessor.action_normalizer, preprocessor.sample_dim

        distinct = {kind.encoder_id: kind for kind in preprocessor.inputs.values()}
        built = {encoder_id: kind.new_encoder() for encoder_id, kind in distinct.items()}
        encoders: dict[str, Any] = {key: built[kind.encoder_id] for key, kind in preprocessor.inputs.items()}
        self.encoder = ObservationEncoder(encoders, spec.policy.obs_mlp)
        self.streamed_keys = [key for key, encoder in encoders.items() if isinstance(encoder, StreamingEncoder)]
        self.denoiser: nn.Module = fuse(DENOISERS.build(spec.denoiser, self.sample_dim, self.encoder.output_dim))
        self.continuity = Continuity(spec, self.horizon - self.first_action) if spec.continuity.is_on else None
        self.speed_up = SpeedUp(spec) if spec.policy.min_speed else None
        self.bounds = Bounds(spec) if spec.is_bounded else None
        for name, objective in self.objectives.items():
            objective.build(spec, {key: encoder.features for key, encoder in encoders.items()})
            preprocessor.fitted |= objective.normalizers
            self.add_module(name, objective)
        self.critic = self.new_critic() if spec.critic else None

    def new_critic(self) -> Critic:
        return Critic(self.spec, [(e.steps, e.features) for e in self.encoder.by_key.values()], self.sample_dim)

    def plain_state_dict(self) -> dict[str, Tensor]:
        return {key: values for key, values in self.state_dict().items() if not key.startswith("critic.")}

    @property
    def device(self) -> torch.device:
        return self.action_normalizer.center.device

    @property
    def fps(self) -> float | None:
        """The rate to run it at, stride included. None if the data did not say."""
        return self.spec.fps

    def remember(self, **found: Any) -> None:
        """Change what the spec says of the training data."""
        self.spec = self.spec.replace(**found)
        self.bounds = Bounds(self.spec).to(self.device) if self.spec.is_bounded else None

    def predict(
        self, obs: Mapping[str, ArrayLike], seed: int | None = None, noise: ArrayLike | None = None
    ) -> np.ndarray:
        """{key: (B, n_obs_steps, ...)} -> actions (B, n_action_steps, A), the first for the newest observation.

        Images are uint8, height x width x channel. The starting noise is `noise` (B, horizon, A) as given,
        or else is drawn from `seed` (at random without one) and scaled by `process.noise_scale`.
        `previous_action` (B, n_obs_steps, A) may give the command sent just before each observation, to go on from.
        """
        tensors = checked_observations(obs, self.spec, history=True)
        rows = len(next(iter(tensors.values())))
        start = None if noise is None else checked_noise(noise, (rows, self.horizon, self.sample_dim))
        return self.plan(tensors, [new_generator(seed)] * rows, start)

    def agent(self, seed: int | None = None, strict: bool = False) -> Agent:
        """An agent takes one observation at a time, and keeps the history. If `strict`, its alerts are refusals."""
        return Agent(self, seed, strict)

    @torch.inference_mode()
    def plan(
        self,
        obs: Observations,
        generators: Sequence[torch.Generator],
        noise: Tensor | None = None,
        streamed: Observations | None = None,
    ) -> np.ndarray:
        """`predict` for checked tensors. Row i takes its noise from `generators[i]`, whatever shares its batch."""
        fresh = partial(self.draw_noise, generators)
        with memory_errors_as_user_errors(OUT_OF_MEMORY_FIX):
            return self(obs, fresh() if noise is None else upload(noise, self.device), fresh, streamed).cpu().numpy()

    def forward(
        self,
        obs: Observations,
        noise: Tensor,
        fresh_noise: Callable[[], Tensor],
        streamed: Observations | None = None,
    ) -> Tensor:
        """Raw observations and noise (B,H,A) -> actions (B, n_action_steps, A), in tensor code alone."""
        encoded = self.encode_obs(self.preprocessor.prepare(obs), streamed)
        return self.sample_actions(encoded, noise, fresh_noise)[:, : self.n_action_steps]

    def encode_obs(self, obs: Observations, streamed: Observations | None = None) -> EncodedObs:
        """From prepared observations. The features in `streamed` stand for their cameras."""
        obs = {key: upload(values, self.device) for key, values in obs.items()}
        vectors = {key: obs.pop(key) for key, kind in self.spec.modalities.items() if kind.group == "vectors"}
        for objective in self.objectives.values():
            vectors |= objective.observe(obs)
        stages = self.preprocessor.transform(vectors)
        found = self.encoder.encode(self.preprocessor.normalize(obs | stages[-1])) | (streamed or {})
        features = {key: found[key] for key in self.encoder.by_key}
        previous = obs.get(PREVIOUS_ACTION) if self.spec.takes_commands else None
        return EncodedObs(self.encoder(features), stages, previous, features)

    def sample_actions(self, encoded: EncodedObs, noise: Tensor, fresh_noise: Callable[[], Tensor]) -> Tensor:
        """From the newest observation to the end of the horizon."""
        return self.decode_actions(self.sample(encoded, noise, fresh_noise), encoded)

    def sample(self, encoded: EncodedObs, noise: Tensor, fresh_noise: Callable[[], Tensor], *held: Tensor) -> Tensor:
        """The denoiser's sample; with a critic, the best of several. `held` is what `Process.inpaint` holds it to."""
        if self.critic:
            return best_sample(self, encoded, noise, fresh_noise, *held)
        return self.denoise(encoded.cond, noise, fresh_noise, *held)

    def denoise(self, cond: Tensor, noise: Tensor, fresh_noise: Callable[[], Tensor], *held: Tensor) -> Tensor:
        method: Callable[..., Tensor] = self.process.inpaint if held else self.process.sample
        return method(self.denoiser, cond, noise, fresh_noise, self.action_normalizer.limit, *held)

    def decode_actions(self, sample: Tensor, encoded: EncodedObs, committed: Tensor | None = None) -> Tensor:
        """The denoiser's sample -> actions from the newest observation on, which continue any `committed` (B,N,A)."""
        return postprocess(self, self.preprocessor.decode_actions(sample, encoded.stages), encoded, committed)

    def draw_noise(self, generators: Sequence[torch.Generator]) -> Tensor:
        """(B,H,A), a row from each generator, scaled by `process.noise_scale`."""
        rows = torch.stack([torch.randn(self.horizon, self.sample_dim, generator=each) for each in generators])
        return upload(self.process.noise_scale * rows, self.device)

    @torch.inference_mode()
    def stream(self, frames: Observations, states: Mapping[str, Any]) -> tuple[Observations, dict[str, Any]]:
        """Encode the newest frames (B,1,...) alone. Returns the `streamed` argument of `plan`, and the next states."""
        prepared = {key: upload(values, self.device) for key, values in self.preprocessor.prepare(frames).items()}
        features, next_states = {}, {}
        for key, pixels in self.preprocessor.normalize(prepared).items():
            features[key], next_states[key] = self.encoder.by_key[key].stream(pixels, states.get(key))
        return features, next_states

    def compute_loss(
        self,
        batch: Batch,
        generator: torch.Generator,
        rows: slice = slice(None),
        noise_draws: int = 1,
        mask_padding: bool = False,
        dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        """The share of a transformed batch's loss that falls on `rows`, so that micro-batches' losses add up.

        Everything random is drawn for the whole batch, so each micro-batch needs `generator` in the same state.
        Each observation is encoded once and denoised at `noise_draws` noise levels. The networks compute in `dtype`.
        """
        start, stop, _ = rows.indices(len(batch.actions))
        random = BatchRandom(generator, len(batch.actions), rows, batch.actions.device) if self.training else None
        inputs = self.preprocessor.normalize({k: v[rows].to(self.device) for k, v in batch.obs.items()}, random)
        actions = self.action_normalizer(batch.actions.to(self.device))
        counted = batch.action_mask if mask_padding else torch.ones_like(batch.action_mask)

        def repeat(values: Tensor) -> Tensor:
            return values.repeat_interleave(noise_draws, dim=0) if noise_draws > 1 else values

        with nullcontext() if dtype is torch.float32 else torch.autocast(self.device.type, dtype):
            features = self.encoder.encode(inputs)
            cond, mask = repeat(self.encoder(features)), repeat(counted).to(self.device) if mask_padding else None
            repeated_rows = slice(start * noise_draws, stop * noise_draws)
            loss = self.process.loss(self.denoiser, repeat(actions), cond, generator, mask, repeated_rows)
            loss = loss * (counted[rows].sum() / counted.sum())
            for objective in self.objectives.values():
                loss = loss + objective.loss(batch, rows, features, random)
        return loss
