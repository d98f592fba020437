"""Checkpoints in the layouts of the original code and of LeRobot, and what those would compute from them."""

import json
import re

import torch
from diffusers import DDIMScheduler, DDPMScheduler
from safetensors.torch import save_file
from torch import nn

from diffpolicy.cli.main import main
from diffpolicy.models import ConditionalUnet1D
from diffpolicy.models.encoders.camera import group_norm
from diffpolicy.models.encoders.resnet import ResNet
from diffpolicy.policy.io.storage import load_policy

UNET = {"diffusion_step_embed_dim": 8, "down_dims": [8, 16], "kernel_size": 3, "n_groups": 4}
SCHEDULE = {"num_train_timesteps": 20, "beta_schedule": "linear", "beta_start": 0.001, "beta_end": 0.2}
STEPS = {"horizon": 8, "n_obs_steps": 2, "n_action_steps": 4}
INFERENCE_STEPS = 3


def imported(path, *options):
    assert main(["import", str(path), "--output", "imported", *options]) == 0
    return load_policy("imported", "cpu")


def prefixed(prefix, weights):
    return {prefix + name: value for name, value in weights.items()}


def new_unet(width, cond, scales=True):
    """The network, and its weights as the original stores them."""
    unet = ConditionalUnet1D(width, cond, **UNET).requires_grad_(False)
    weights = unet.state_dict()
    for name, value in weights.items():
        if ".cond_encoder." in name and not scales:
            value[: len(value) // 2] = name.endswith("bias")
            weights[name] = value[len(value) // 2 :]
    return unet, weights


def new_backbone(batch_norm=False):
    backbone = ResNet("resnet18", nn.BatchNorm2d if batch_norm else group_norm).requires_grad_(False)
    if batch_norm:
        backbone(torch.randn(2, 3, 33, 33))  # moves the statistics
    return backbone.eval()


class Keypoints(nn.Module):
    def __init__(self, batch_norm=False, temperature=1.0):
        super().__init__()
        self.backbone = nn.Sequential(*new_backbone(batch_norm).children())
        self.heat, self.out, self.temperature = nn.Conv2d(512, 3, 1), nn.Linear(6, 6), temperature
        self.requires_grad_(False).out.weight.mul_(5)

    def forward(self, images):
        heat = self.heat(self.backbone(images.flatten(0, 1))) / self.temperature
        attention = heat.flatten(2).softmax(-1).view_as(heat)
        x, y = (attention.sum(other) @ torch.linspace(-1, 1, heat.shape[axis]) for axis, other in [(3, 2), (2, 3)])
        return self.out(torch.stack([x, y], -1).flatten(1)).relu().unflatten(0, images.shape[:2])

    def weights(self, backbone, out):
        parts = {backbone: self.backbone, "pool.nets.": self.heat, out: self.out}
        return {prefix + name: value for prefix, part in parts.items() for name, value in part.state_dict().items()}


def frames(height, width):
    return torch.randint(256, (2, 2, height, width, 3), dtype=torch.uint8)


def unit(frames):
    return frames.movedim(-1, 2) / 255


def denoised(predict, noise, sampler="DDIM", generator=None, **settings):
    scheduler = {"DDIM": DDIMScheduler, "DDPM": DDPMScheduler}[sampler](**SCHEDULE, **settings)
    scheduler.set_timesteps(INFERENCE_STEPS)
    for step in scheduler.timesteps:
        noise = scheduler.step(predict(noise, step), step, noise, generator=generator).prev_sample
    return noise


def original_config(kind, **settings):
    scheduler = {"_target_": "diffusers.schedulers.scheduling_ddim.DDIMScheduler", **SCHEDULE}
    policy = {"_target_": f"diffusion_policy.policy.some_module.{kind}", "noise_scheduler": scheduler}
    return {"policy": policy | STEPS | {"num_inference_steps": INFERENCE_STEPS} | settings}


def low_dim_config(obs_dim=5, action_dim=3, **settings):
    own = {"obs_dim": obs_dim, "action_dim": action_dim, "obs_as_global_cond": True, "oa_step_convention": True}
    return original_config("DiffusionUnetLowdimPolicy", model=dict(UNET), **own | settings)


class LinearNormalizer(dict):
    """A random scale and offset for each key's width. Cameras, of width None, go from [0, 1] to [-1, 1]."""

    def __init__(self, **widths):
        camera = torch.tensor([2.0]), torch.tensor([-1.0])
        super().__init__({key: (torch.rand(n) + 0.5, torch.randn(n)) if n else camera for key, n in widths.items()})

    def normalize(self, key, values):
        return values * self[key][0] + self[key][1]

    def actions(self, sample):
        return (sample - self["action"][1]) / self["action"][0]

    def weights(self):
        weights = {"_dummy_variable": torch.empty(0), "mask_generator._dummy_variable": torch.empty(0)}
        for key, (scale, offset) in self.items():
            parts = {"scale": scale, "offset": offset, "input_stats.min": -offset}
            weights |= prefixed(f"normalizer.params_dict.{key}.", parts)
        return weights


def write_ckpt(config, pickles=None, **state_dicts):
    torch.save(
        {"cfg": config, "state_dicts": state_dicts, "pickles": pickles or {"epoch": b"\x80\x04K\x03."}}, "a.ckpt"
    )
    return "a.ckpt"


def lerobot_unet(weights):
    def renamed(name):
        return re.sub(r"\.blocks\.(\d)\.", lambda m: f".conv{int(m[1]) + 1}.", name).replace(".2.conv.", ".2.")

    return {f"diffusion.unet.{renamed(name)}": value for name, value in weights.items()}


def write_lerobot(folder, features, weights, statistics, modes, processors=True, steps=(), **settings):
    """`features` are {key: (type, shape)} and include the action; `statistics` are {key: {name: tensor}}."""
    folder.mkdir(parents=True)
    described = {key: {"type": kind, "shape": shape} for key, (kind, shape) in features.items()}
    config = {"type": "diffusion", "output_features": {"action": described.pop("action")}, "input_features": described}
    config |= {"normalization_mapping": modes, "noise_scheduler_type": "DDIM", "num_inference_steps": INFERENCE_STEPS}
    config |= {"prediction_type": "epsilon", "clip_sample": True, "vision_backbone": "resnet18"}
    (folder / "config.json").write_text(json.dumps(config | UNET | SCHEDULE | STEPS | settings))
    flat = {f"{key}.{name}": value for key, named in statistics.items() for name, value in named.items()}
    if processors:
        for stage, scaler, first in [("pre", "normalizer", steps), ("post", "unnormalizer", [])]:
            state = f"policy_{stage}processor_step_3_{scaler}_processor.safetensors"
            save_file(flat, folder / state)
            step = {"registry_name": f"{scaler}_processor", "config": {"norm_map": modes}, "state_file": state}
            listed = [*first, {"registry_name": "device_processor", "config": {"device": "cuda"}}, step]
            (folder / f"policy_{stage}processor.json").write_text(json.dumps({"steps": listed}))
    else:
        for key, named in statistics.items():
            for owner in ["normalize_targets", "unnormalize_outputs"] if key == "action" else ["normalize_inputs"]:
                weights = weights | prefixed(f"{owner}.buffer_{key.replace('.', '_')}.", named)
    save_file({name: value.clone() for name, value in weights.items()}, folder / "model.safetensors")
    return folder
