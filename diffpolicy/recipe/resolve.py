"""Turns the user's settings into the frozen ones that a run saves, and resumes with on any device."""

import json

import torch

from diffpolicy.config.settings import TrainConfig, flatten
from diffpolicy.data.dataset import Dataset
from diffpolicy.recipe.sizes import choose_sizes
from diffpolicy.registry import AUTO, validate
from diffpolicy.utils.console import say


def resolve(config: TrainConfig, dataset: Dataset, device: torch.device) -> TrainConfig:
    settings = config.model_dump(mode="json")
    settings["data"] |= {"obs_keys": dataset.obs_keys, "action_keys": dataset.action_keys}
    given = flatten(settings)
    for key, (value, reason) in choose_sizes(config, dataset, device).items():
        if given.get(key) == AUTO:
            section, name = key.split(".")
            settings[section][name] = value
            if reason:
                say(f"Chose     {key}={json.dumps(value, separators=(',', ':'))}: {reason}")
    return validate(TrainConfig, settings)
