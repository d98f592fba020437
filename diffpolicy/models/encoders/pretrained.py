"""Pretrained backbones: their files, and the pixel normalisation that they expect.

A backbone's `name` is a folder that holds `model.safetensors`, a safetensors file, or `owner/name` on the Hub.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from diffpolicy.models.weights import first_misfit, load_finite, with_batch_counts
from diffpolicy.utils.errors import UserError, require
from diffpolicy.utils.files import read_json
from diffpolicy.utils.hub import Address
from diffpolicy.utils.tensor_files import read_tensors

WEIGHTS = "model.safetensors"
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class PixelNormalization(nn.Module):
    """Frames (...,3,H,W) in [-1, 1] -> (x - mean) / std, where x is the same frames in [0, 1]."""

    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN))
        self.register_buffer("std", torch.tensor(IMAGENET_STD))

    def set_stats(self, mean: Sequence[float] | None, std: Sequence[float] | None) -> None:
        """Use a backbone's own statistics, where it states them."""
        if mean is not None and std is not None:
            require(len(mean) == len(std) == 3 and min(std) > 0, f"The backbone's {mean=} and {std=} are not for RGB.")
            self.mean.copy_(torch.tensor(mean))
            self.std.copy_(torch.tensor(std))

    def forward(self, frames: Tensor) -> Tensor:
        return (frames - (2 * self.mean - 1)[:, None, None]) / (2 * self.std)[:, None, None]


def backbone_config(name: str, architecture: str, advice: str) -> dict[str, Any]:
    """timm's or transformers' `config.json`, which must be of this architecture. Empty if there is none."""
    config = read_json(path) if (path := _find(name, "config.json")) else {}
    kind = config.get("architecture", config.get("model_type", architecture))
    require(kind == architecture, f"encoder.pretrained={name} is a '{kind}' model. {advice}")
    return config


def load_backbone(name: str, backbone: nn.Module, advice: str) -> None:
    """The file may hold more than the backbone, but only in a classifier's head."""
    local = Path(name).expanduser()
    path = local if local.is_file() else _find(name, WEIGHTS)
    if path is None:
        raise UserError(f"encoder.pretrained={name} has no {WEIGHTS}. Pickled weights are not read.")
    weights = {key: tensor for key, tensor in read_tensors(path).items() if not key.startswith("fc.")}
    weights = with_batch_counts(weights, backbone)
    if misfit := first_misfit(weights, backbone):
        raise UserError(f"encoder.pretrained={name} does not fit this encoder: {misfit}. {advice}")
    load_finite(weights, backbone, path)


def _find(name: str, file: str) -> Path | None:
    if (local := Path(name).expanduser()).exists():
        return local / file if (local / file).is_file() else None
    try:
        return Address(name, repo=name.removeprefix("hf://")).fetch(file)
    except UserError as error:
        raise UserError(f"encoder.pretrained could not be fetched. {error} Or give a folder.") from error
