"""Turns the user's settings into the frozen ones that a run saves, and resumes with on any device."""

import json
from typing import Any

import torch

from diffpolicy.config.settings import TrainConfig
from diffpolicy.data.dataset import Dataset
from diffpolicy.data.source import episode_numbers
from diffpolicy.recipe import (
    colours,
    denoiser,
    encoder,
    fine_tuning,
    object_frame,
    recovery,
    sizes,
    timing,
    transforms,
)
from diffpolicy.recipe.context import Context, Rule
from diffpolicy.recipe.pairing import check_relative_actions
from diffpolicy.registry import AUTO, validate
from diffpolicy.utils.console import log
from diffpolicy.utils.errors import require

MAX_SHOWN_LENGTH = 40
RULES: dict[str, Rule] = {
    "encoder.name": encoder.name,
    "image.resize": sizes.resize,
    "image.shift": sizes.shift,
    "objectives.colours": colours.colour_centroids,
    "policy.waypoint_stride": timing.waypoint_stride,
    "transforms.state_noise": recovery.state_noise,
    "transforms.object": object_frame.object_frame,
    "transforms.targets": transforms.relative_targets,
    "transforms.angles": transforms.angles,
    "transforms.rotations": transforms.rotations,
    "continuity.steps": timing.join_steps,
    "continuity.smoothing": timing.smoothing,
    "policy.n_obs_steps": timing.n_obs_steps,
    "policy.horizon": timing.horizon,
    "policy.n_action_steps": timing.n_action_steps,
    "policy.far_weight": timing.far_weight,
    "denoiser.name": denoiser.name,
    "denoiser.horizon": lambda context: (context["policy.horizon"], ""),
    "denoiser.down_dims": denoiser.down_dims,
    "denoiser.width": denoiser.width,
    "process.prediction_type": denoiser.prediction_type,
    "optimizer.lr": denoiser.lr,
    "optimizer.muon_lr": denoiser.muon_lr,
    "train.batch_size": sizes.batch_size,
    "train.noise_draws": sizes.noise_draws,
    "train.mixup": recovery.mixup,
    "train.frozen_share": sizes.frozen_share,
    "train.ignore_distractors": recovery.ignore_distractors,
    "train.steps": fine_tuning.steps,
    "eval.every": lambda context: (sizes.between_validations(context["train.steps"]), ""),
}
"""Each may read the settings above it."""


def resolve(config: TrainConfig, dataset: Dataset, device: torch.device) -> TrainConfig:
    settings, numbers = config.model_dump(mode="json"), episode_numbers(dataset.source)
    settings["data"] |= {
        "obs_keys": dataset.obs_keys,
        "action_keys": dataset.action_keys,
        "val_episodes": [numbers[episode] for episode in dataset.validation],
    }
    if config.data.val_fraction == AUTO:
        settings["data"]["val_fraction"] = round(len(dataset.validation) / len(numbers), 4)
    context = Context(settings, dataset, device)
    for line in dataset.profile.robot.describe():
        log.info(f"Actions   {line}")
    if context.has_own_transforms:
        # The user's own count on the columns being as they were recorded.
        settings["transforms"] = {
            label: None if each == AUTO else each for label, each in settings["transforms"].items()
        }
    check_relative_actions(config, dataset)
    for key, rule in RULES.items():
        if context[key] == AUTO:
            value, reason = rule(context)
            context[key] = value
            if reason:
                log.info(f"Chose     {key}={_shown(value)}: {reason}")
    require(
        not context["train.frozen_share"] or sizes.can_freeze(context),
        "train.frozen_share needs a camera, and no locator, transform or objective of your own. Set it to 0.",
    )
    settings["transforms"] = _flattened(settings["transforms"])
    return validate(TrainConfig, settings)


def with_steps(config: TrainConfig, given: TrainConfig, steps: int) -> TrainConfig:
    """The resolved `config` at another length, with what follows from that unless it was `given`."""
    settings = config.model_dump(mode="json")
    settings["train"]["steps"] = steps
    if given.eval.every == AUTO:
        settings["eval"]["every"] = sizes.between_validations(steps)
    return validate(TrainConfig, settings)


def _shown(value: Any) -> str:
    """A long value is left to the run's config.yaml."""
    text = json.dumps(value, separators=(",", ":"))
    return text if len(text) <= MAX_SHOWN_LENGTH else text[0] + "..." + text[-1]


def _flattened(chosen: dict[str, Any]) -> dict[str, Any]:
    """A rule may give a list of transforms for its label."""
    flat = {}
    for label, value in chosen.items():
        require(value != AUTO, f"transforms.{label} cannot be auto. Give a transform, or null.")
        for number, transform in enumerate(value if isinstance(value, list) else [value], start=1):
            flat[label if number == 1 else f"{label}_{number}"] = transform
    return flat
