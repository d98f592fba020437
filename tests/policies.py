"""Tiny policies made straight from a spec, for tests that need no dataset."""

import torch

from diffpolicy.policy import Policy
from diffpolicy.policy.normalizer import Normalizer
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.registry import validate

POLICY = {
    "horizon": 6,
    "n_obs_steps": 2,
    "n_action_steps": 3,
    "waypoint_stride": 1,
    "far_weight": 1.0,
    "normalize": "min_max",
    "normalize_per_step": False,
    "obs_mlp": [],
}
IMAGE = {"resize": None, "letterbox": False, "crop": None, "shift": 0, "history": None, "colour_jitter": 0.0}
UNET = {"name": "unet", "diffusion_step_embed_dim": 8, "down_dims": [8], "kernel_size": 3, "n_groups": 2}
MLP = {"name": "mlp", "horizon": 6, "diffusion_step_embed_dim": 8, "width": 16, "depth": 1}
CNN = {"name": "small_cnn", "channels": [4], "strides": [2], "keypoints": 4}
FLOW = {"name": "flow", "inference_steps": 4, "noise_scale": 1.0}
DDIM = FLOW | {
    "name": "diffusion",
    "num_train_timesteps": 100,
    "beta_schedule": "squaredcos_cap_v2",
    "prediction_type": "v_prediction",
    "clip_sample": True,
    "clip_sample_range": None,
    "sampler": "ddim",
}


def observations(vectors=(), cameras=(), depth_ranges=(), clouds=(), texts=()):
    """A spec's section of that name, from each kind's shapes."""
    by_kind = {"vector": vectors, "image": cameras, "point_cloud": clouds}
    found = {key: {"name": kind, "shape": shapes[key]} for kind, shapes in by_kind.items() for key in shapes}
    for key in depth_ranges:
        found[key] |= {"name": "depth", "near_far": depth_ranges[key]}
    return found | {key: {"name": "text", **texts[key]} for key in texts}


def tiny_policy(**sections):
    """Its scaling is far from the identity and no layer is at zero, so that every part shows in the actions."""
    config = {"policy": POLICY, "image": IMAGE, "denoiser": MLP, "encoder": CNN, "process": FLOW, "transforms": {}}
    config |= {"continuity": {"steps": 0, "smoothing": 0}, "objectives": {}}
    config |= {"env": None, "vectors": {"joints": [4]}, "action_dim": 2} | sections
    kinds = {name: config.pop(name, {}) for name in ("vectors", "cameras", "depth_ranges", "clouds", "texts")}
    config["observations"] = observations(**kinds) | config.get("observations", {})
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        policy = Policy(validate(PolicySpec, config)).eval().requires_grad_(False)
        for parameter in policy.parameters():
            if not parameter.any():
                parameter.normal_(std=0.1)
        for module in policy.modules():
            if isinstance(module, Normalizer):
                module.center.uniform_(-2, 2)
                module.spread.uniform_(2, 3)
    return policy
