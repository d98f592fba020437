"""What a fine-tuned policy cannot inherit from its source, because the robot or its sensors have changed."""

import json
import math
from typing import Any

import torch

from diffpolicy.config.design import AUTO_TRANSFORMS
from diffpolicy.config.settings import TrainConfig
from diffpolicy.data.dataset import Dataset
from diffpolicy.data.source import joined_width
from diffpolicy.policy.fine_tuning import Match, match_keys
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.recipe import colours, sizes
from diffpolicy.recipe.context import Choice, Context
from diffpolicy.registry import AUTO, validate

STEP_SHARE = 0.3  # of a new policy's
TIMING = (
    *("policy.waypoint_stride", "policy.n_obs_steps", "policy.horizon", "policy.n_action_steps", "denoiser.horizon"),
    *("policy.far_weight", "continuity.steps", "continuity.smoothing"),
)


def steps(context: Context) -> Choice:
    count, reason = sizes.steps(context)
    if not context.settings["init_from"]:
        return count, reason
    return round(STEP_SHARE * count), reason and "fine-tuning takes fewer than a new policy"


def adapted(config: TrainConfig, source: PolicySpec, dataset: Dataset, device: torch.device) -> TrainConfig:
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
    return validate(TrainConfig, settings)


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
