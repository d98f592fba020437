"""What a fine-tuned policy cannot inherit from its source, because the robot, its sensors or its task changed."""

import json
import math
from typing import Any

import torch

from diffpolicy.config.design import AUTO_TRANSFORMS
from diffpolicy.config.settings import TrainConfig
from diffpolicy.data.dataset import Dataset
from diffpolicy.data.source import joined_width
from diffpolicy.modalities.text import Text, has_new_task
from diffpolicy.policy.fine_tuning import Match, match_keys
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.recipe import colours, denoiser, sizes
from diffpolicy.recipe.context import Choice, Context
from diffpolicy.registry import AUTO, validate
from diffpolicy.utils.console import log

STEP_SHARE = 0.3  # of a new policy's
RATE_SHARE = 0.1  # rates that suit a fresh network make a trained one forget
TIMING = (
    *("policy.waypoint_stride", "policy.n_obs_steps", "policy.horizon", "policy.n_action_steps", "denoiser.horizon"),
    *("policy.far_weight", "continuity.steps", "continuity.smoothing"),
)


def steps(context: Context) -> Choice:
    count, reason = sizes.steps(context)
    if not context.settings["init_from"]:
        return count, reason
    return round(STEP_SHARE * count), reason and "fine-tuning takes fewer than a new policy"


def adapted(
    config: TrainConfig, source: PolicySpec, dataset: Dataset, device: torch.device, has_old_data: bool
) -> TrainConfig:
    """`config` has the source's design. What does not suit this data becomes `auto`, unless the user changed it."""
    infos = {key: dataset.source.keys[key] for key in dataset.obs_keys}
    observed = {key: (info.kind, info.modality.shape_of(info)) for key, info in infos.items()}
    match = match_keys(observed, joined_width(dataset.source, dataset.action_keys), source)
    settings, before = config.model_dump(mode="json"), source.model_dump(mode="json")
    context, inherited = Context(settings, dataset, device), Context(before, dataset, device)
    settings["data"]["kinds"] = {key: kind for key, kind in config.data.kinds.items() if key in dataset.source.keys}

    free = [] if source.cameras else ["image.resize", "image.shift", "objectives.colours"]
    if not match.is_same_robot:
        free += TIMING
        if context["policy.n_obs_steps"] == source.policy.n_obs_steps:  # the weights depend on how many it sees
            context["policy.encoded_steps"] = context["policy.encoded_steps"] or source.policy.history_steps
    for key in free:
        section, name = key.split(".")
        if name in settings[section] and context[key] == inherited[key]:
            context[key] = AUTO
    lost = [key for key in source.vectors if match.keys.get(key) != key]
    names_lost = any(json.dumps(key) in json.dumps(before["transforms"]) for key in lost)
    if settings["transforms"] == before["transforms"] and (names_lost or not match.is_same_robot):
        settings["transforms"] = AUTO_TRANSFORMS
    _adapt_cameras(context, inherited["objectives.colours"], source, match)
    if not has_old_data:
        _adapt_training(context, inherited, _has_new_task(dataset, source, match))
    return validate(TrainConfig, settings)


def _has_new_task(dataset: Dataset, source: PolicySpec, match: Match) -> bool:
    return any(
        has_new_task(source.observations[old], dataset.source, key, dataset.training)
        for key, old in match.keys.items()
        if isinstance(source.modalities[old], Text)
    )


def _adapt_training(context: Context, inherited: Context, is_new_task: bool) -> None:
    """Low rates keep more of what the source knew, but a new task is not learnt at them."""
    if is_new_task:
        if context["image.shift"] == inherited["image.shift"]:  # which suited more episodes
            context["image.shift"] = min(context["image.shift"], sizes.shift(context)[0])
        log.info("Task      a new one, which displaces the old ones. To keep them, add their data to data.more_paths")
        return
    for key, rule in {"optimizer.lr": denoiser.lr, "optimizer.muon_lr": denoiser.muon_lr}.items():
        if context[key] == AUTO:
            context[key] = float(f"{rule(context)[0] * RATE_SHARE:.6g}")


def _adapt_cameras(context: Context, objective: dict[str, Any] | None, source: PolicySpec, match: Match) -> None:
    """Frames are brought to the size that the encoders know, and each keypoint stays with its colour."""
    known = [shape[:2] for shape in source.cameras.values()]
    has_other_size = any(info.image_shape[:2] not in known for info in context.observed("frames"))
    if known and has_other_size and not context["image.resize"]:
        context["image.resize"] = max(known, key=math.prod)
    cameras = [key for key in context.dataset.obs_keys if context.dataset.source.keys[key].kind == "image"]
    if objective and context["objectives.colours"] == objective and set(cameras) != set(source.frame_sizes):
        palettes = (colours.colour_centroids(context)[0] or {}).get("palettes", {})
        palettes |= {key: objective["palettes"][old] for key, old in match.keys.items() if old in objective["palettes"]}
        context["objectives.colours"] = objective | {"palettes": palettes} if palettes else None
