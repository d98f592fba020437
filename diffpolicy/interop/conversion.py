"""What the two trainers' policies have in common, and how it becomes one of ours."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from pydantic import PositiveInt
from torch import Tensor

from diffpolicy.envs.pusht.env import PushT
from diffpolicy.interop.state_dicts import Weights
from diffpolicy.models.weights import first_misfit, load_finite, with_batch_counts
from diffpolicy.policy import Policy
from diffpolicy.policy.size_limit import SizeLimit
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.registry import Component, validate
from diffpolicy.utils.errors import UserError, require

Size = tuple[PositiveInt, PositiveInt]
UNKNOWN_LIMIT = 1000.0
MAX_TRIAL_SIZE = 2**29  # numbers in one observation history; eight 4K cameras over two steps stay below it


class NormStats(NamedTuple):
    """normalised = (value - center) / spread, as `Normalizer` takes them."""

    center: Tensor
    spread: Tensor


class Vector(NamedTuple):
    shape: tuple[int, ...]
    norm: NormStats
    limit: float
    """The largest normalised magnitude in the training data, against which fine-tuning checks new data."""

    @classmethod
    def of(cls, shape: tuple[int, ...], norm: NormStats, statistics: Weights) -> "Vector":
        ends = [statistics[name].flatten() for name in ("min", "max") if name in statistics]
        if len(ends) < 2 or any(end.shape != norm.center.shape for end in ends):
            return cls(shape, norm, UNKNOWN_LIMIT)
        reach = ((torch.stack(ends) - norm.center) / norm.spread).abs()
        return cls(shape, norm, float(reach.nan_to_num(0, 0).max()))


class Camera(NamedTuple):
    size: Size
    norm: NormStats
    """Of each colour, from 0 to 1."""
    weights: Weights
    """Under `ResNetEncoder`'s names. Cameras that share an encoder hold the same dict."""


@dataclass
class ForeignPolicy:
    origin: str
    inputs: dict[str, Vector | Camera]
    """In the order that their features are joined within a step."""
    action: Vector
    unet: Weights
    """Under the original's names."""
    n_groups: int
    horizon: int
    n_obs_steps: int
    n_action_steps: int
    process: Component
    clip_range: float = 1.0
    action_delay: int = 0
    inpainted: str | None = None
    """The observation that is denoised beside the actions, if it conditions that way and not through FiLM."""
    resize: Size | None = None
    antialias: bool = True
    crop: Size | None = None
    pusht_steps: int | None = None
    """The length of an episode, if the policy may be for Push-T."""
    warnings: list[str] = field(default_factory=list)

    @property
    def cameras(self) -> dict[str, Camera]:
        return {key: value for key, value in self.inputs.items() if isinstance(value, Camera)}

    @property
    def vectors(self) -> dict[str, Vector]:
        return {key: value for key, value in self.inputs.items() if isinstance(value, Vector)}


def convert(foreign: ForeignPolicy) -> Policy:
    spec = _spec(foreign)
    cameras = list(foreign.cameras.values())[: 1 if spec.image.shared_encoder else None]
    parts = {"denoiser.unet." if foreign.inpainted else "denoiser.": foreign.unet}
    for number, camera in enumerate(cameras):
        pixels = {"pixels.mean": camera.norm.center, "pixels.std": camera.norm.spread}
        parts[f"encoder.camera_encoders.{number}."] = camera.weights | (pixels if spec.encoder["standardize"] else {})
    weights = {prefix + name: value for prefix, part in parts.items() for name, value in part.items()}
    with torch.random.fork_rng(devices=[]), SizeLimit.beside(weights):
        policy = Policy(spec)

    _convert_films(weights, policy, torch.arange(0) if foreign.inpainted else _feature_order(foreign, policy))
    vectors = {f"obs_normalizers.{n}": foreign.vectors[key] for n, key in enumerate(policy.preprocessor.normalizers)}
    for name, vector in (vectors | {"action_normalizer": _sample(foreign)}).items():
        weights |= {f"{name}.{part}": values.reshape(vector.shape) for part, values in vector.norm._asdict().items()}
        weights[f"{name}.limit"] = torch.tensor(vector.limit)
    weights = with_batch_counts(weights, policy)
    if misfit := first_misfit(weights, policy):
        raise UserError(f"Its network is not supported: {misfit}.")
    load_finite(weights, policy, "its weights")
    _dry_run(policy.eval().requires_grad_(False))
    return policy


def _sample(foreign: ForeignPolicy) -> Vector:
    """One step of what is denoised. Its limit is where sampling clips."""
    parts = [foreign.action, *([foreign.vectors[foreign.inpainted]] if foreign.inpainted else [])]
    center, spread = (torch.cat(values) for values in zip(*(part.norm for part in parts), strict=True))
    limit = foreign.clip_range if foreign.process["clip_sample"] else max(part.limit for part in parts)
    return Vector(tuple(center.shape), NormStats(center, spread), limit)


def _spec(foreign: ForeignPolicy) -> PolicySpec:
    require(foreign.inputs, "It has no observations.")
    require(len(foreign.action.shape) == 1, f"Actions of shape {list(foreign.action.shape)} are not supported.")
    cameras = list(foreign.cameras.values())
    image, view = _image_settings(foreign)
    shared = len(cameras) > 1 and all(
        camera.weights is cameras[0].weights and all(map(torch.equal, camera.norm, cameras[0].norm))
        for camera in cameras
    )
    design: dict[str, Any] = {
        "policy": {
            "horizon": foreign.horizon,
            "n_obs_steps": foreign.n_obs_steps,
            "n_action_steps": foreign.n_action_steps,
            "waypoint_stride": 1,
            "far_weight": 1.0,
            "action_delay": foreign.action_delay,
            "normalize": "min_max",
            "normalize_per_step": False,
            "obs_mlp": [],
        },
        "image": {
            "resize": None,
            "letterbox": False,
            "shift": 0,
            "colour_jitter": 0.0,
            "history": None,
            "shared_encoder": shared,
            **image,
        },
        "denoiser": _unet_settings(foreign.unet) | {"n_groups": foreign.n_groups},
        "encoder": _encoder_settings(cameras) | view,
        # The clipping range goes into the action normaliser, where fine-tuning can widen it.
        "process": {"name": "diffusion", "clip_sample_range": None, "noise_scale": 1.0, "timestep_spacing": "leading"}
        | {"keep_modes": False}
        | foreign.process,
        "transforms": {},
        "objectives": {},
        "continuity": {"steps": 0, "smoothing": 0.0},
        "observations": {key: {"name": "vector", "shape": vector.shape} for key, vector in foreign.vectors.items()}
        | {key: {"name": "image", "shape": (*camera.size, 3)} for key, camera in foreign.cameras.items()},
        "action_dim": foreign.action.shape[0],
        "env": None,
    }
    if key := foreign.inpainted:
        design["denoiser"] |= {"name": "inpainting_unet", "observed": math.prod(foreign.vectors[key].shape)}
        design["transforms"] = {"inpainting": {"name": "append_observation", "key": key}}
    spec = validate(PolicySpec, design)
    fits_pusht = spec.action_dim == PushT.action_dim and spec.obs_shapes.items() <= PushT.obs_shapes.items()
    if fits_pusht and foreign.pusht_steps:
        return validate(PolicySpec, spec.model_dump() | {"env": {"name": "pusht", "max_steps": foreign.pusht_steps}})
    return spec


def _unet_settings(unet: Weights) -> Component:
    """Read from the weights, since the original's configs hold some of these only as expressions."""
    widths: list[int] = []
    while (name := f"down_modules.{len(widths)}.0.blocks.0.block.0.weight") in unet and unet[name].ndim == 3:
        widths.append(len(unet[name]))
    embedding = unet.get("diffusion_step_encoder.1.weight", torch.empty(0))
    require(widths and embedding.ndim == 2, "It does not hold the weights of Diffusion Policy's UNet.")
    return {
        "name": "unet",
        "down_dims": widths,
        "kernel_size": unet["down_modules.0.0.blocks.0.block.0.weight"].shape[-1],
        "diffusion_step_embed_dim": embedding.shape[1],
    }


def _encoder_settings(cameras: list[Camera]) -> Component:
    if not cameras:
        return {"name": "resnet18", "keypoints": 32, "norm": "group"}
    weights = cameras[0].weights
    require("backbone.conv1.weight" in weights, "Its camera encoder is no ResNet, which is not supported.")
    deep, narrowing = "backbone.layer3.5.conv1.weight" in weights, "backbone.layer1.0.conv3.weight" in weights
    return {
        "name": "resnet50" if narrowing else "resnet34" if deep else "resnet18",
        "keypoints": weights["pool.heat.bias"].numel() if "pool.heat.bias" in weights else None,
        "norm": "frozen" if "backbone.bn1.running_mean" in weights else "group",
        "standardize": not all((part == 0.5).all() for camera in cameras for part in camera.norm),
    }


def _image_settings(foreign: ForeignPolicy) -> tuple[dict[str, Any], dict[str, Any]]:
    """Settings for `image` and for the encoder, which takes over where torchvision's pixels would differ from ours."""
    sizes, crop = [camera.size for camera in foreign.cameras.values()], foreign.crop
    if foreign.resize and any(size != foreign.resize for size in sizes):
        return {"crop": None}, {"resize": foreign.resize, "antialias": foreign.antialias, "center_crop": crop}
    margins = [side - kept for size in sizes for side, kept in zip(size, crop or size, strict=True)]
    if any(round(margin / 2) != margin // 2 for margin in margins) and min(margins) >= 0:
        return {"crop": None}, {"center_crop": crop}
    return {"crop": crop if sizes else None}, {}


def _feature_order(foreign: ForeignPolicy, policy: Policy) -> Tensor:
    """For each column of our condition, its place in theirs."""
    encoders = policy.encoder.by_key
    widths = [encoders[key].features for key in foreign.inputs]
    places = torch.arange(foreign.n_obs_steps * sum(widths)).view(foreign.n_obs_steps, -1)
    columns = dict(zip(foreign.inputs, places.split(widths, dim=1), strict=True))
    return torch.cat([columns[key] for key in encoders], dim=1).flatten()


def _convert_films(weights: Weights, policy: Policy, order: Tensor) -> None:
    """Put each FiLM layer's columns in our order, and give one that only shifts a scale of 1."""
    step_width = policy.spec.denoiser["diffusion_step_embed_dim"]
    columns = torch.cat([torch.arange(step_width), step_width + order])
    for name, own in policy.state_dict().items():
        bias_name = name.removesuffix("weight") + "bias"
        if not (name.endswith(".cond_encoder.1.weight") and name in weights and bias_name in weights):
            continue
        weight, bias = weights[name], weights[bias_name]
        require(
            weight.shape[1:] == columns.shape,
            f"Its UNet takes a condition of {math.prod(weight.shape[1:]) - step_width} numbers, but the observations "
            f"in its config make {len(order)}. The config and the weights may come from different runs.",
        )
        weights[name] = weight = weight[:, columns]
        if bias.shape == (len(own) // 2,):
            weights[name] = torch.cat([torch.zeros_like(weight), weight])
            weights[bias_name] = torch.cat([torch.ones_like(bias), bias])


def _dry_run(policy: Policy) -> None:
    """Encode one blank observation, for what only shows when images flow through the encoder."""
    shapes = {key: (1, policy.n_obs_steps, *shape) for key, shape in policy.spec.obs_shapes.items()}
    require(sum(map(math.prod, shapes.values())) <= MAX_TRIAL_SIZE, f"Its observations are too large: {shapes}.")
    policy.encode_obs(
        policy.preprocessor.prepare({key: torch.zeros(shape, dtype=torch.uint8) for key, shape in shapes.items()})
    )
