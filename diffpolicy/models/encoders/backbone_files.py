"""The files of a pretrained backbone, from a local folder or from the Hugging Face Hub."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from diffpolicy.models.weights import first_misfit, first_not_finite, with_batch_counts
from diffpolicy.utils.errors import UserError, require
from diffpolicy.utils.hub import Address

WEIGHTS = "model.safetensors"


class BackboneFiles:
    """`name` is a folder that holds `model.safetensors`, a safetensors file, or a model's `owner/name`."""

    def __init__(self, name: str) -> None:
        self.name, self._local = name, Path(name).expanduser()

    def settings(self, file: str) -> dict[str, Any]:
        """A JSON file beside the weights; empty if there is none."""
        path = self._find(file)
        try:
            content = json.loads(path.read_text(encoding="utf-8-sig")) if path else {}
        except ValueError as error:
            raise UserError(f"Cannot read {path}: {error}. Restore it from a copy.") from error
        require(isinstance(content, dict), f"{path} does not hold a model's settings. Restore it from a copy.")
        return content

    def load_into(self, backbone: nn.Module, advice: str) -> None:
        """The file may hold more than the backbone, but only in a classifier's head."""
        weights = {name: tensor for name, tensor in self._weights().items() if not name.startswith("fc.")}
        own = backbone.state_dict()
        weights = with_batch_counts(weights, own)
        if misfit := first_misfit(weights, own):
            raise UserError(
                f"encoder.pretrained={self.name} does not fit this encoder: {misfit.name} is {misfit.given} "
                f"there and {misfit.own} here. {advice}"
            )
        if name := first_not_finite(weights, own):
            raise UserError(f"{name} of {self.name} holds a NaN or an infinity. Download it again.")
        backbone.load_state_dict(weights)

    def _weights(self) -> dict[str, Tensor]:
        path = self._local if self._local.is_file() else self._find(WEIGHTS)
        if path is None:
            raise UserError(f"encoder.pretrained={self.name} has no {WEIGHTS}. Pickled weights are not read.")
        try:
            return load_file(path)
        except (OSError, SafetensorError) as error:
            raise UserError(f"Cannot read {path} as safetensors: {error}. Download it again.") from error

    def _find(self, file: str) -> Path | None:
        if self._local.exists():
            return self._local / file if (self._local / file).is_file() else None
        try:
            return Address(self.name, repo=self.name.removeprefix("hf://")).fetch(file)
        except UserError as error:
            raise UserError(f"encoder.pretrained could not be fetched. {error} Or give a folder.") from error
