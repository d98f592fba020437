"""The files of a pretrained backbone, from a local folder or from the Hugging Face Hub."""

from pathlib import Path
from typing import Any

from torch import nn

from diffpolicy.models.weights import first_misfit, load_finite, with_batch_counts
from diffpolicy.utils.errors import UserError
from diffpolicy.utils.files import read_json
from diffpolicy.utils.hub import Address
from diffpolicy.utils.tensor_files import read_tensors

WEIGHTS = "model.safetensors"


class BackboneFiles:
    """`name` is a folder that holds `model.safetensors`, a safetensors file, or a model's `owner/name`."""

    def __init__(self, name: str) -> None:
        self.name, self._local = name, Path(name).expanduser()

    def config(self) -> dict[str, Any]:
        """Empty if there is none beside the weights."""
        return read_json(path) if (path := self._find("config.json")) else {}

    def load_into(self, backbone: nn.Module, advice: str) -> None:
        """The file may hold more than the backbone, but only in a classifier's head."""
        path = self._local if self._local.is_file() else self._find(WEIGHTS)
        if path is None:
            raise UserError(f"encoder.pretrained={self.name} has no {WEIGHTS}. Pickled weights are not read.")
        weights = {name: tensor for name, tensor in read_tensors(path).items() if not name.startswith("fc.")}
        weights = with_batch_counts(weights, backbone)
        if misfit := first_misfit(weights, backbone):
            raise UserError(f"encoder.pretrained={self.name} does not fit this encoder: {misfit}. {advice}")
        load_finite(weights, backbone, path)

    def _find(self, file: str) -> Path | None:
        if self._local.exists():
            return self._local / file if (self._local / file).is_file() else None
        try:
            return Address(self.name, repo=self.name.removeprefix("hf://")).fetch(file)
        except UserError as error:
            raise UserError(f"encoder.pretrained could not be fetched. {error} Or give a folder.") from error
