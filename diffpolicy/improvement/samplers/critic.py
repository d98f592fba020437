"""The part of an improved policy that chooses among candidate chunks.

Axes: B batch, C candidates, H horizon, N executed waypoints, A action, W a sample's columns, S state, Z inputs.
"""

import math
from collections.abc import Callable, Mapping
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

from diffpolicy.config.design import Steps
from diffpolicy.policy.preprocessor import EncodedObs, Preprocessor
from diffpolicy.policy.sampler import Denoise, Inpainting, Sampler
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.registry import SAMPLERS

WIDTH, FREQUENCIES = 128, 4
Count = Annotated[int, Field(ge=1, le=256)]


def mlp(inputs: int) -> nn.Sequential:
    layers = ((nn.Linear(size, WIDTH), nn.LayerNorm(WIDTH), nn.SiLU()) for size in (inputs, WIDTH, WIDTH))
    return nn.Sequential(*(module for layer in layers for module in layer))


def state_of(features: Mapping[str, Tensor]) -> Tensor:
    """Each key's encoded features (B,T,F) -> (B,S): the newest ones, then their last changes."""
    changes = [each[:, -1] - each[:, -2] for each in features.values() if each.shape[1] > 1]
    return torch.cat([*(each[:, -1] for each in features.values()), *changes], dim=-1)


def repeated(values: Tensor, times: int) -> Tensor:
    """`repeat_interleave` along the batch, in a form that exports."""
    return values[:, None].expand(-1, times, *values.shape[1:]).flatten(0, 1)


@SAMPLERS.register("critic")
class Critic(Sampler):
    """Predicts a chunk's advantage: how much nearer to success it leads than the policy's usual chunk would.

    `improvement.learner` fits the weights and the statistics. Every candidate follows from one draw of noise, so an
    improved policy takes the same inputs as any other.
    """

    center: Tensor
    scale: Tensor
    usual_weight: Tensor
    usual_bias: Tensor
    residual_scale: Tensor
    offset_size: Tensor
    bend_weights: Tensor
    smoothness: Tensor
    free_bends: Tensor
    blend: Tensor
    partners: Tensor
    shuffles: Tensor
    signs: Tensor
    directions: Tensor
    cosines: Tensor
    places: Tensor

    def __init__(
        self,
        spec: PolicySpec,
        feature_shapes: list[tuple[int, int]],
        sample_dim: int,
        samples: Count,
        variants: Count,  # of each sample, itself included
        steps: Steps,  # the waypoints of a chunk that it judges
        plain_noise_scale: NonNegativeFloat,  # what suits the policy without it
    ) -> None:
        super().__init__()
        self.samples, self.variants, self.steps = samples, variants, steps
        horizon, first = spec.policy.horizon, spec.policy.first_action
        self.executed = slice(first, first + self.steps)
        self.newest = sum(width for _, width in feature_shapes)
        inputs = 2 * self.newest + sum(width for steps, width in feature_shapes if steps > 1)
        frequencies, draws = min(FREQUENCIES, self.steps), horizon * sample_dim
        lengths = torch.linspace(0, 1, self.variants).square().repeat(self.samples).repeat_interleave(sample_dim)
        stored = {
            "center": torch.zeros(inputs),
            "scale": torch.ones(inputs),
            "usual_weight": torch.zeros(inputs, frequencies * sample_dim),
            "usual_bias": torch.zeros(frequencies * sample_dim),
            "residual_scale": torch.ones(frequencies * sample_dim),
            "offset_size": torch.zeros(horizon, sample_dim),
            "bend_weights": torch.zeros(spec.action_dim),
            "smoothness": torch.zeros(()),
            "free_bends": torch.zeros(()),
            "blend": torch.zeros(()),
            "shuffles": torch.rand(self.samples, draws).argsort().flatten(),
            "signs": torch.randn(self.samples * draws).sign(),
            "directions": torch.randn(draws, len(lengths)) * lengths / math.sqrt(draws),
        }
        for name, values in stored.items():
            self.register_buffer(name, values)
        phases = torch.arange(frequencies)[:, None] * (torch.arange(self.steps) + 0.5) * math.pi / self.steps
        self.register_buffer("cosines", phases.cos(), persistent=False)
        self.register_buffer("places", (torch.arange(horizon) - first).clamp(0, self.steps - 1), persistent=False)
        partners = (torch.arange(self.samples)[:, None] + torch.arange(self.variants)) % self.samples
        self.register_buffer("partners", partners.flatten(), persistent=False)
        self.trunk, self.head = mlp(inputs + (frequencies + 2) * sample_dim), nn.Linear(WIDTH, 1)

    def forward(
        self,
        denoise: Denoise,
        preprocessor: Preprocessor,
        encoded: EncodedObs,
        noise: Tensor,
        fresh_noise: Callable[[], Tensor],
        inpainting: Inpainting | None,
    ) -> Tensor:
        cond, candidates = repeated(encoded.cond, self.samples), self.samples * self.variants
        each_inpainting = Inpainting(*(repeated(each, self.samples) for each in inpainting)) if inpainting else None
        samples = denoise(cond, self.spread(noise), lambda: self.spread(fresh_noise()), each_inpainting)
        samples = self.vary(samples, noise, 1 - inpainting.mask if inpainting else None)

        stages = [{key: repeated(values, candidates) for key, values in stage.items()} for stage in encoded.stages]
        waypoints = preprocessor.decode_actions(samples, stages)[:, self.executed]
        chunks = preprocessor.encode_actions(waypoints[:, self.places], stages)[:, self.executed]
        best = self.advantages(state_of(encoded.features), chunks, waypoints).argmax(dim=1)
        samples = samples.reshape(-1, candidates, *samples.shape[1:])
        return samples.gather(1, best[:, None, None, None].expand(-1, 1, *samples.shape[2:]))[:, 0]

    def spread(self, noise: Tensor) -> Tensor:
        """(B,H,W) -> (B * samples,H,W), each as normal as the original and all but independent of the others."""
        return (noise.flatten(1)[:, self.shuffles] * self.signs).reshape(-1, *noise.shape[1:])

    def vary(self, samples: Tensor, noise: Tensor, free: Tensor | None) -> Tensor:
        """(B * samples,H,W) -> (B * C,H,W): each as it is, then blended with others and offset where it is `free`.

        Blends are smoother than samples, and cost no denoising. Offsets let the policy leave what it was shown.
        """
        if self.variants == 1:
            return samples
        others = samples.reshape(-1, self.samples, *samples.shape[1:])[:, self.partners].flatten(0, 1)
        offsets = (noise.flatten(1) @ self.directions).reshape(-1, 1, noise.shape[2]) * self.offset_size
        offsets = offsets if free is None else offsets * repeated(free, self.samples * self.variants)
        return repeated(samples, self.variants).lerp(others, self.blend) + offsets

    def inputs(self, state: Tensor) -> Tensor:
        """(B,S) -> (B,Z). Changes, and distances from a successful ending, are magnified near zero."""
        scaled = (torch.cat([state, state[:, : self.newest]], dim=-1) - self.center) / self.scale
        return torch.cat([scaled[:, : self.newest], scaled[:, self.newest :].asinh() / 2], dim=-1)

    def spectrum(self, chunk: Tensor) -> Tensor:
        """(B,N,W) -> its slowest cosines."""
        return (self.cosines @ chunk).flatten(1)

    def with_chunk(self, inputs: Tensor, chunk: Tensor) -> Tensor:
        """What the trunk takes. Candidates differ little, so it also sees how each differs from the usual chunk."""
        residual = (self.spectrum(chunk) - inputs @ self.usual_weight - self.usual_bias) / self.residual_scale
        return torch.cat([inputs, residual.asinh(), chunk[:, (self.steps - 1) // 2], chunk[:, -1]], dim=-1)

    def advantages(self, state: Tensor, chunks: Tensor, waypoints: Tensor) -> Tensor:
        """(B,C): the advantage of each of `chunks` (B * C,N,W), less a cost for the bends in its `waypoints`."""
        candidates = self.samples * self.variants
        advantage = self.head(self.trunk(self.with_chunk(repeated(self.inputs(state), candidates), chunks)))
        bends = (waypoints[:, 2:] - 2 * waypoints[:, 1:-1] + waypoints[:, :-2]).abs()
        cost = self.smoothness * (bends.sum(1) @ self.bend_weights - self.free_bends).relu()
        return (advantage[:, 0] - cost).reshape(-1, candidates)
