"""Runs in LeRobot's own environment, and does one piece of work for each line that it reads."""

import json
import sys

import torch
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.policies.diffusion.configuration_diffusion import DiffusionConfig
from lerobot.policies.diffusion.modeling_diffusion import DiffusionPolicy
from safetensors.torch import load_file

RENAMES = {"blocks.0": "conv1", "blocks.1": "conv2", ".2.conv.": ".2."}


def main() -> None:
    job = json.loads(sys.argv[1])
    torch.set_num_threads(job["threads"])
    rows, device = job["batch_size"], job["device"]
    inputs = {"observation.state": PolicyFeature(FeatureType.STATE, (2,))}
    if job["work"] == "image_step":
        inputs["observation.image"] = PolicyFeature(FeatureType.VISUAL, (3, 96, 96))
    else:
        inputs["observation.environment_state"] = PolicyFeature(FeatureType.ENV, (job["cond_dim"] // 2 - 2,))
    config = DiffusionConfig(
        input_features=inputs,
        output_features={"action": PolicyFeature(FeatureType.ACTION, (2,))},
        device=device,
        crop_shape=(84, 84),
        noise_scheduler_type="DDIM",
        num_inference_steps=job["steps"],
        horizon=16,
        n_action_steps=8,
        pretrained_backbone_weights=None,
        use_group_norm=True,
        **{name: job[name] for name in ("down_dims", "kernel_size", "diffusion_step_embed_dim")},
    )
    policy = DiffusionPolicy(config).to(device)
    weights = load_file(job["weights"])
    for ours, theirs in RENAMES.items():
        weights = {name.replace(ours, theirs): values for name, values in weights.items()}
    policy.diffusion.unet.load_state_dict(weights)
    optimizer = config.get_optimizer_preset().build(policy.parameters())
    batch = {key: torch.rand(rows, 2, *feature.shape, device=device) for key, feature in inputs.items()}
    batch["action"] = torch.rand(rows, 16, 2, device=device)
    batch["action_is_pad"] = torch.zeros(rows, 16, dtype=torch.bool, device=device)

    for _ in sys.stdin:
        if job["work"] == "chunk":
            with torch.inference_mode():
                policy.diffusion.generate_actions(batch).cpu()
        else:
            optimizer.zero_grad()
            policy(batch)[0].backward()
            if job["work"] == "image_step":
                optimizer.step()
            next(policy.parameters()).sum().item()  # waits for a GPU
        print("done", flush=True)


if __name__ == "__main__":
    main()
