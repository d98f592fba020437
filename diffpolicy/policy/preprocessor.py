"""Between the dataset's units and the networks', in training and inference. Axes: B batch, H horizon, A action."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from diffpolicy.data.windows import Batch, Observations
from diffpolicy.modalities import Modality
from diffpolicy.modalities.image import Image
from diffpolicy.modalities.vector import Vector
from diffpolicy.policy.normalizer import Normalizer, Statistics
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.policy.transforms import Transform
from diffpolicy.registry import TRANSFORMS
from diffpolicy.utils.errors import require
from diffpolicy.utils.random import BatchRandom

Stages = list[Observations]
"""The vectors as they reach each transform, and then as they leave the last."""


class EncodedObs(NamedTuple):
    cond: Tensor
    stages: Stages
    features: Observations
    """Each key's, before they are joined into `cond`."""


class Preprocessor:
    """prepare -> transform -> normalise. Of the labels, the policy observes the `provided` ones."""

    def __init__(self, spec: PolicySpec, provided: Sequence[str], consumed: Sequence[str]) -> None:
        self.spec = spec
        self.transforms: list[Transform] = [TRANSFORMS.build(each) for each in spec.transforms.values() if each]
        shapes, self.sample_dim = self._transformed_shapes(provided)
        vectors = {key: Vector(key, spec, shape) for key, shape in shapes.items()}
        rest = {key: kind for key, kind in spec.modalities.items() if key not in (*spec.vectors, *consumed)}
        self.inputs: dict[str, Modality] = {k: m for k, m in rest.items() if m.group != "vectors"} | vectors | rest
        """What the encoder takes, in its order."""
        self.normalizers = {
            key: Normalizer(kind.normalizer_shape)
            for key, kind in (vectors | rest).items()
            if kind.normalizer_shape is not None
        }
        self.fitted = dict(self.normalizers)
        """Those, and any that objectives add for their labels."""
        steps = (spec.policy.horizon,) if spec.policy.normalize_per_step else ()
        self.action_normalizer = Normalizer((*steps, self.sample_dim))

    def prepare(self, obs: Observations) -> Observations:
        """A robot's observations (B,T,...) as a dataset's batches hold them."""
        kinds = self.spec.modalities
        return obs | {key: kinds[key].prepare(obs[key][:, -kinds[key].steps :]) for key in kinds if key in obs}

    def transform(self, vectors: Observations) -> Stages:
        stages = [vectors]
        for transform in self.transforms:
            stages.append(transform.observe(stages[-1]))
        return stages

    def transform_batch(self, batch: Batch, generator: torch.Generator) -> Batch:
        """`transform` and `encode_actions` less the normalisation, with each transform's augmentation in between."""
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

    def reframe(self, obs: Observations, random: BatchRandom | None) -> Observations:
        """Shift and crop the cameras' frames. Without `random`, `normalize` would do as much."""
        return obs | {
            key: kind.reframe(obs[key], random)
            for key, kind in self.inputs.items()
            if isinstance(kind, Image) and key in obs
        }

    def normalize(self, obs: Observations, random: BatchRandom | None = None) -> Observations:
        """Transformed observations -> the encoders' inputs, augmented if `random` is given."""
        obs = obs | {key: normalizer(obs[key]) for key, normalizer in self.normalizers.items() if key in obs}
        return {key: kind.to_input(obs[key], random) for key, kind in self.inputs.items() if key in obs}

    def encode_actions(self, actions: Tensor, stages: Stages) -> Tensor:
        """Actions (B,H,A) in the dataset's units -> as the denoiser sees them."""
        for transform, vectors in zip(self.transforms, stages, strict=False):
            actions = transform.encode(actions, vectors)
        return self.action_normalizer(actions)

    def decode_actions(self, sample: Tensor, stages: Stages) -> Tensor:
        """The inverse of `encode_actions`."""
        actions = self.action_normalizer.undo(sample)
        for transform, vectors in reversed(list(zip(self.transforms, stages, strict=False))):
            actions = transform.decode(actions, vectors)
        return actions

    def fit(self, batches: Iterable[Batch], generator: torch.Generator) -> None:
        """Fit the normalisers to training batches, as they are after the transforms."""
        mode, normalizers = self.spec.policy.normalize, [*self.fitted.values(), self.action_normalizer]
        statistics = [Statistics(normalizer.center.shape, mode == "quantile") for normalizer in normalizers]
        for batch in batches:
            batch = self.transform_batch(batch, generator)
            for each, values in zip(statistics, [*(batch.obs[k] for k in self.fitted), batch.actions], strict=True):
                each.add(values)
        for normalizer, each in zip(normalizers, statistics, strict=True):
            normalizer.fit(each, mode)
        for normalizer in self.normalizers.values():
            normalizer.ignore_constants()

    def _transformed_shapes(self, provided: Sequence[str]) -> tuple[dict[str, tuple[int, ...]], int]:
        """The shapes of the observed vectors, and the width of the actions, after the transforms."""
        spec = self.spec
        example = {
            key: torch.zeros(1, spec.policy.history_steps, *s) for key, s in (spec.vectors | spec.labels).items()
        }
        labels = {key: example.pop(key) for key in spec.labels if key not in provided}
        actions = torch.zeros(1, spec.policy.horizon, spec.action_dim)
        for transform in self.transforms:
            transform.check(example | labels, actions.shape[-1])
            try:
                actions, example = transform.encode(actions, example), transform.observe(example)
            except KeyError as key:
                name = type(transform).__name__
                require(key.args[0] not in labels, f"The transform {name} reads {key}, which only training has.")
                raise
        return {key: tuple(values.shape[2:]) for key, values in sorted(example.items())}, actions.shape[-1]
