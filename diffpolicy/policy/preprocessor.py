"""Works out the sizes of a policy's parts from its spec."""

import math
from collections.abc import Mapping, Sequence

import torch

from diffpolicy.models.encoders.observation import ObservationEncoder
from diffpolicy.models.encoders.point_cloud import PointCloudEncoder
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.policy.transforms import Transform
from diffpolicy.registry import ENCODERS
from diffpolicy.utils.errors import require


def transformed_shapes(spec: PolicySpec, transforms: Sequence[Transform]) -> tuple[dict[str, tuple[int, ...]], int]:
    """The shapes of the observed vectors, and the width of the actions, after the transforms."""
    example = {key: torch.zeros(1, spec.policy.n_obs_steps, *s) for key, s in (spec.vectors | spec.labels).items()}
    labels = {key: example.pop(key) for key in spec.auxiliary.keys}
    actions = torch.zeros(1, spec.policy.horizon, spec.action_dim)
    for transform in transforms:
        transform.check(example | labels, actions.shape[-1])
        try:
            actions, example = transform.encode(actions, example), transform.observe(example)
        except KeyError as missing:
            name = type(transform).__name__
            require(missing.args[0] not in labels, f"The transform {name} reads {missing}, which only training has.")
            raise
    return {key: tuple(values.shape[2:]) for key, values in sorted(example.items())}, actions.shape[-1]


def observation_encoder(spec: PolicySpec, vector_shapes: Mapping[str, tuple[int, ...]]) -> ObservationEncoder:
    cameras, cloud = spec.encoded_cameras, spec.cloud
    distinct = min(1, len(cameras)) if spec.image.shared_encoder else len(cameras)
    encoders = [ENCODERS.build(spec.encoder, spec.camera_steps) for _ in range(distinct)]
    return ObservationEncoder(
        {key: math.prod(shape) for key, shape in vector_shapes.items()},
        {key: encoders[number % distinct] for number, key in enumerate(cameras)},
        spec.policy.n_obs_steps,
        spec.policy.obs_mlp,
        spec.image.crop,
        spec.image.shift,
        colour_jitter=spec.image.colour_jitter,
        depth_keys=set(spec.depth_ranges),
        clouds={
            key: PointCloudEncoder(spec.thinned_shape(key)[1], cloud.channels, cloud.features) for key in spec.clouds
        },
        text_sizes={key: text.size for key, text in spec.texts.items()},
    )
