"""Takes another trainer's state dict apart."""

import re

from torch import Tensor

from diffpolicy.utils.errors import require

Weights = dict[str, Tensor]
BACKBONE_LAYERS = {"0": "conv1", "1": "bn1", "4": "layer1", "5": "layer2", "6": "layer3", "7": "layer4"}


def take(weights: Weights, prefix: str) -> Weights:
    """Remove the weights under `prefix`, and return them without it."""
    return {name.removeprefix(prefix): weights.pop(name) for name in list(weights) if name.startswith(prefix)}


def without_wrappers(weights: Weights) -> Weights:
    """Less the names that `torch.compile` and data parallelism insert."""
    return {re.sub(r"(?<![^.])_orig_mod\.", "", name).removeprefix("module."): value for name, value in weights.items()}


def named_backbone(numbered: Weights) -> Weights:
    """A ResNet whose children were put in a Sequential, under their names again."""
    split = ((*name.partition("."), value) for name, value in numbered.items())
    return {f"backbone.{BACKBONE_LAYERS.get(first, first)}.{rest}": value for first, _, rest, value in split}


def refuse_leftovers(weights: Weights) -> None:
    require(not weights, f"It has weights that no supported policy has, such as {next(iter(weights), '')!r:.200}.")
