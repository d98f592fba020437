"""The one policy class: encode, sample, decode. Axes: B batch, T observation steps, H horizon, A action.

Noise has the width of the actions as the denoiser sees them, `sample_dim`: A, unless a transform widens rotations.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from diffpolicy.core import masked_mean
from diffpolicy.data.windows import PREVIOUS_ACTION, Batch, Observations
from diffpolicy.models import fuse
from diffpolicy.models.encoders.camera import StreamingEncoder
from diffpolicy.models.encoders.observation import ObservationEncoder
from diffpolicy.policy.agent import Agent
from diffpolicy.policy.chunking import commitments
from diffpolicy.policy.compiled import WARM_UPS, CompiledChunks
from diffpolicy.policy.inputs import checked_commands, checked_noise, checked_observations
from diffpolicy.policy.limits import ChunkLimits
from diffpolicy.policy.objectives import Objective
from diffpolicy.policy.preprocessor import EncodedObs, Preprocessor
from diffpolicy.policy.sampler import Inpainting, Sampler
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.policy.waypoints import Interpolation
from diffpolicy.processes import Process
from diffpolicy.registry import DENOISERS, PROCESSES, SAMPLERS
from diffpolicy.utils.errors import memory_errors_as_user_errors
from diffpolicy.utils.random import BatchRandom, new_generator
from diffpolicy.utils.transfers import upload
from diffpolicy_client.controller import ChunkRequest, Controller
from diffpolicy_client.origins import absolute, relative
from diffpolicy_client.protocol import ACTION

MIXUP_SHARE = 0.5  # at most; the partner's own row covers the other half of the way


class Policy(nn.Module):
    """Maps a history of observations to a chunk of actions, both in the dataset's own units."""

    def __init__(self, spec: PolicySpec) -> None:
        super().__init__()
        self.spec = spec
        self.horizon = spec.policy.horizon
        self.n_obs_steps = spec.policy.n_obs_steps
        self.n_action_steps = spec.policy.n_action_steps
        self.first_action = spec.policy.first_action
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
        gating = next((key for key, each in spec.observations.items() if each.get("gates")), "")
        self.encoder = ObservationEncoder(encoders, spec.policy.obs_mlp, gating)
        streaming = [key for key, encoder in encoders.items() if isinstance(encoder, StreamingEncoder)]
        # Streaming encodes every frame, which pays only where a history would be encoded again.
        self.streamed_keys = [key for key in streaming if spec.policy.waypoint_stride == 1 < spec.modalities[key].steps]
        self.denoiser: nn.Module = fuse(DENOISERS.build(spec.denoiser, self.sample_dim, self.encoder.output_dim))
        self.interpolation = Interpolation(spec, spec.controlled_robot)
        self.limits = ChunkLimits(spec.controlled_robot)
        for name, objective in self.objectives.items():
            objective.build(spec, {key: encoder.features for key, encoder in encoders.items()})
            preprocessor.fitted |= objective.normalizers
            self.add_module(name, objective)
        if spec.sampler:
            self.add_module(spec.sampler["name"], self.new_sampler())

    def new_sampler(self) -> Any:
        shapes = [(each.steps, each.features) for each in self.encoder.by_key.values()]
        return SAMPLERS.build(self.spec.sampler or {}, self.spec, shapes, self.sample_dim)

    @property
    def sampler(self) -> Sampler | None:
        return getattr(self, self.spec.sampler["name"]) if self.spec.sampler else None

    def state_dict_without_sampler(self) -> dict[str, Tensor]:
        name = self.spec.sampler and self.spec.sampler["name"]
        return {key: values for key, values in self.state_dict().items() if key.partition(".")[0] != name}

    @property
    def device(self) -> torch.device:
        return self.action_normalizer.center.device

    @property
    def fps(self) -> float | None:
        """The rate to run it at, stride included. None if the data did not say."""
        return self.spec.fps

    def set_dataset_stats(self, **found: Any) -> None:
        """Change what the spec says of the training data."""
        self.spec = self.spec.replace(**found)
        self.interpolation = Interpolation(self.spec, self.spec.controlled_robot).to(self.device)
        self.limits = ChunkLimits(self.spec.controlled_robot).to(self.device)

    def predict(
        self, obs: Mapping[str, ArrayLike], seed: int | None = None, noise: ArrayLike | None = None
    ) -> np.ndarray:
        """{key: (B, n_obs_steps, ...)} -> actions (B, n_action_steps, A), the first for the newest observation.

        Images are uint8, height x width x channel. The starting noise is `noise` (B, horizon, A) as given,
        or else is drawn from `seed`, or at random without one.
        `previous_action` (B, n_obs_steps, A) may give the command sent just before each observation, to go on from.
        """
        tensors = checked_observations(obs, self.spec, history=True)
        rows, previous = len(next(iter(tensors.values()))), obs.get(PREVIOUS_ACTION)
        start = None if noise is None else checked_noise(noise, (rows, self.horizon, self.sample_dim))
        requests = [ChunkRequest(self.n_action_steps)] * rows
        chunks = self.plan(self.seen_steps(tensors), [new_generator(seed)] * rows, requests, start)
        if previous is not None and self.spec.takes_commands:
            previous = relative(ACTION, previous, self.spec.metadata)
            for row, commands in enumerate(checked_commands(previous, (rows, self.n_obs_steps, self.spec.action_dim))):
                controller = Controller(self.spec.metadata)
                controller.observe({key: values[row, -1].numpy() for key, values in tensors.items()})
                controller.last_command = commands[-1]
                chunks[row] = controller.commands(chunks[row])
        return absolute(ACTION, np.stack(chunks), self.spec.metadata)

    def agent(self, seed: int | None = None, strict: bool = False) -> Agent:
        """An agent takes one observation at a time, and keeps the history. If `strict`, its alerts are refusals."""
        return Agent(self, seed, strict)

    @torch.inference_mode()
    def compile(self) -> None:
        """Compile a chunk for one robot, and warm it up, so that nothing compiles while the robot moves."""
        vars(self)["chunks"] = compiled = CompiledChunks(self)
        random, leading = np.random.default_rng(0), (1, self.n_obs_steps)
        obs = {key: torch.from_numpy(kind.example(random, leading)) for key, kind in self.spec.modalities.items()}
        whole, rest = self.seen_steps(obs), ([new_generator(0)], [ChunkRequest(1)])
        streamed, _ = self.stream({key: obs.pop(key)[:, -1:] for key in self.streamed_keys}, {})
        for _ in range(WARM_UPS):  # as `predict` plans, and as an agent does
            self.plan(whole, *rest)
            self.plan(self.seen_steps(obs), *rest, streamed=streamed)
        compiled.is_warm = True

    def seen_steps(self, obs: Observations) -> Observations:
        """(B, n_obs_steps, ...) -> (B,T,...)."""
        return {key: values[:, :: self.spec.policy.waypoint_stride] for key, values in obs.items()}

    @torch.inference_mode()
    @memory_errors_as_user_errors("Predict for fewer rows at a time (eval.n_envs), or use device=cpu.")
    def plan(
        self,
        obs: Observations,
        generators: Sequence[torch.Generator],
        requests: Sequence[ChunkRequest],
        noise: Tensor | None = None,
        streamed: Observations | None = None,
        nudges: Sequence[Callable[[Tensor], Tensor] | None] = (),
    ) -> list[np.ndarray]:
        """Checked observations (B,T,...) -> each row's chunk, as long as its request says.

        Row i takes its noise from `generators[i]`, whatever shares its batch, and explores if it has `nudges[i]`.
        """
        is_committed = any(request.committed is not None for request in requests)
        committed = commitments(requests, self.spec, self.sample_dim) if is_committed else ()
        fresh, steps = partial(self.draw_noise, generators), max(request.steps for request in requests)
        start = self._starting_noise(generators) if noise is None else noise
        chunks = self.chunks(self.preprocessor.prepare(obs), streamed or {}, start, fresh, committed, steps, nudges)
        return [chunk[: request.steps] for chunk, request in zip(chunks.cpu().numpy(), requests, strict=True)]

    def chunks(
        self,
        obs: Observations,
        streamed: Observations,
        noise: Tensor,
        fresh_noise: Callable[[], Tensor],
        committed: Sequence[Tensor],
        steps: int | None,
        nudges: Sequence[Callable[[Tensor], Tensor] | None] = (),
    ) -> Tensor:
        """Prepared observations, and `commitments` if any -> actions (B, steps, A). It compiles as one graph."""
        encoded, inpainting = self.encode_obs(obs, streamed), None
        if any(nudges):
            rows = zip(nudges, self.encoder.join(encoded.features), strict=True)
            encoded = encoded._replace(cond=self.encoder.mlp(torch.stack([n(row) if n else row for n, row in rows])))
        if committed:
            actions, mask = (upload(each, self.device) for each in committed)
            # The last chunk was planned in the frame of an older observation.
            target = self.preprocessor.encode_actions(actions, encoded.stages)
            inpainting = Inpainting(target.where(mask > 0, 0.0), mask)
        return self.decode(self.sample(encoded, upload(noise, self.device), fresh_noise, inpainting), encoded, steps)

    def encode_obs(self, obs: Observations, streamed: Observations | None = None) -> EncodedObs:
        """From prepared observations. The features in `streamed` stand for their cameras."""
        obs = {key: upload(values, self.device) for key, values in obs.items()}
        vectors = {key: obs.pop(key) for key, kind in self.spec.modalities.items() if kind.group == "vectors"}
        for objective in self.objectives.values():
            vectors |= objective.observe(obs)
        stages = self.preprocessor.transform(vectors)
        found = self.encoder.encode(self.preprocessor.normalize(obs | stages[-1])) | (streamed or {})
        features = {key: found[key] for key in self.encoder.by_key}
        return EncodedObs(self.encoder(features), stages, features)

    def sample(
        self,
        encoded: EncodedObs,
        noise: Tensor,
        fresh_noise: Callable[[], Tensor],
        inpainting: Inpainting | None = None,
    ) -> Tensor:
        """Normalised waypoints (B,H,W)."""
        if sampler := self.sampler:
            return sampler(self.denoise, self.preprocessor, encoded, noise, fresh_noise, inpainting)
        return self.denoise(encoded.cond, noise, fresh_noise, inpainting)

    def denoise(
        self, cond: Tensor, noise: Tensor, fresh_noise: Callable[[], Tensor], inpainting: Inpainting | None
    ) -> Tensor:
        arguments = self.denoiser, cond, noise, fresh_noise, self.action_normalizer.limit
        return self.process.inpaint(*arguments, *inpainting) if inpainting else self.process.sample(*arguments)

    def decode(self, sample: Tensor, encoded: EncodedObs, steps: int | None) -> Tensor:
        """The denoiser's sample -> actions (B, steps, A) at the recorded rate, from the newest observation on."""
        waypoints = self.preprocessor.decode_actions(sample, encoded.stages)
        return self.limits(self.interpolation(waypoints)[:, :steps], encoded.stages[0])

    def draw_noise(self, generators: Sequence[torch.Generator]) -> Tensor:
        """(B,H,A), a row from each generator, scaled as the process asks."""
        return upload(self._starting_noise(generators), self.device)

    def _starting_noise(self, generators: Sequence[torch.Generator]) -> Tensor:
        rows = torch.stack([torch.randn(self.horizon, self.sample_dim, generator=each) for each in generators])
        return self.process.start_scale * rows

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
        mixup: bool = False,
    ) -> Tensor:
        """The share of a transformed batch's loss that falls on `rows`, so that micro-batches' losses add up.

        Everything random is drawn for the whole batch, so each micro-batch needs `generator` in the same state.
        Each observation is encoded once and denoised at `noise_draws` noise levels. The networks compute in `dtype`.
        With `mixup`, rows 2n and 2n + 1 are neighbours, and each draw blends their features and their actions.
        """
        start, stop, _ = rows.indices(len(batch.actions))
        device = self.device
        random = BatchRandom(generator, len(batch.actions), rows, device) if self.training else None
        obs, encoded = ({k: upload(v[rows], device) for k, v in each.items()} for each in (batch.obs, batch.features))
        shifted, inputs = self.augmented(obs, random)
        actions, batch = self.action_normalizer(upload(batch.actions, device)), replace(batch, shifted=shifted)
        counted = batch.action_mask if mask_padding else torch.ones_like(batch.action_mask)

        def repeat(values: Tensor) -> Tensor:
            return values.repeat_interleave(noise_draws, dim=0) if noise_draws > 1 else values

        if mixup:
            shares = upload(MIXUP_SHARE * torch.rand(len(actions), noise_draws, generator=generator), device)
            targets, counted, shares = _blended(actions, shares), counted & _partners(counted), shares[rows]
        else:
            targets, shares = repeat(actions), None
        noised = self.process.noised(targets, generator, slice(start * noise_draws, stop * noise_draws))
        mask = upload(repeat(counted[rows]), device) if mask_padding else None
        with nullcontext() if dtype is torch.float32 else torch.autocast(device.type, dtype):
            loss, features = self.denoising_loss(inputs, shares, noised, mask, encoded)
            loss = loss * (counted[rows].sum() / counted.sum())
            for objective in () if encoded else self.objectives.values():  # they teach the encoders
                loss = loss + objective.loss(batch, rows, features, random)
        return loss

    def augmented(self, obs: Observations, random: BatchRandom | None) -> tuple[Observations, Observations]:
        """The observations with their frames shifted and cropped, and the encoders' inputs."""
        shifted = self.preprocessor.reframe(obs, random)
        return shifted, self.preprocessor.normalize(shifted, random)

    def denoising_loss(
        self,
        inputs: Observations,
        shares_BD: Tensor | None,
        noised: Sequence[Tensor],
        mask: Tensor | None,
        encoded: Observations | None = None,
    ) -> tuple[Tensor, Observations]:
        """The mean squared error over the steps that `mask` (BD,H) keeps, with D draws a row, and each key's features.

        All the networks of a training step run here, and nothing random does, so that it compiles as one graph.
        """
        heat_maps = [key for objective in self.objectives.values() for key in objective.heat_maps]
        (noisy, timestep, target), features = noised, self.encoder.encode(inputs, heat_maps) | (encoded or {})
        if shares_BD is None:
            cond = self.encoder(features)
            cond = cond.repeat_interleave(len(noisy) // len(cond), dim=0) if len(noisy) > len(cond) else cond
        else:
            cond = self.encoder.mlp(_blended(self.encoder.join(features), shares_BD))
        errors = self.weighted_errors(self.denoiser(noisy, timestep, cond), target)
        return errors.mean() if mask is None else masked_mean(errors, mask), features

    def weighted_errors(self, prediction: Tensor, target: Tensor) -> Tensor:
        """Squared, (B,H,W). The weights fall by equal factors from the first waypoint to the last."""
        weights = self.spec.policy.far_weight ** torch.linspace(0, 1, target.shape[1], device=target.device)
        return (prediction - target).square() * (weights / weights.mean())[:, None]


def _partners(values: Tensor) -> Tensor:
    """Swaps rows 2n and 2n + 1. The last of an odd number is its own partner."""
    return values[(torch.arange(len(values), device=values.device) ^ 1).clamp(max=len(values) - 1)]


def _blended(values: Tensor, shares_BD: Tensor) -> Tensor:
    """(B,...) -> (BD,...): each row D times, moved towards its partner by those shares of the way."""
    shares = shares_BD.view(*shares_BD.shape, *[1] * (values.ndim - 1))
    return (values[:, None] + shares * (_partners(values) - values)[:, None]).flatten(0, 1)
