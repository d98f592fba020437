"""Everything that describes a policy apart from its weights. This is the schema of `config.json`."""

import math
from base64 import b64decode
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, field_validator, model_validator

from diffpolicy.config.design import PolicyDesign, Settings, Shape, Steps, Width
from diffpolicy.data.windows import PREVIOUS_ACTION
from diffpolicy.modalities import Modality
from diffpolicy.modalities.image import Image
from diffpolicy.policy.columns import AliasPart, Columns
from diffpolicy.policy.stored_layout import from_sections
from diffpolicy.registry import MODALITIES, Component
from diffpolicy.utils.errors import require
from diffpolicy_client.frames import THUMBNAIL

FROM_TRAINING_DATA = ("columns", "action_columns", "aliases", "thresholds", "scenes")


class CriticSettings(Settings):
    samples: Annotated[int, Field(ge=1, le=256)]
    variants: Annotated[int, Field(ge=1, le=256)]
    """Of each sample, itself included."""
    steps: Steps
    """The actions of a chunk that it judges."""
    plain_noise_scale: NonNegativeFloat
    """What suits the policy without it."""


class PolicySpec(PolicyDesign):
    """The design, and what the data gave."""

    observations: dict[str, Component]
    """Each key's modality."""
    action_dim: Width
    labels: dict[str, Shape] = {}
    fps: PositiveFloat | None = None
    """The rate to run the policy at, stride included."""
    columns: dict[str, Columns] = {}
    """Of each observed vector. Imported and older policies have none."""
    action_columns: Columns | None = None
    aliases: dict[str, list[AliasPart]] = {}
    """The observations that were made from other keys of the dataset."""
    thresholds: dict[str, dict[str, float]] = {}
    """Measure -> key -> the value above which it raises an alert."""
    scenes: dict[str, str] = {}
    """For each camera, uint8 thumbnails of training frames in base64."""

    critic: CriticSettings | None = None
    """What `improve` added."""

    _read_sections = model_validator(mode="before")(from_sections)

    @field_validator("observations")
    @classmethod
    def _check_observations(cls, observations: dict[str, Component]) -> dict[str, Component]:
        """In the order that the encoder takes them."""
        checked = {key: MODALITIES.check(each, prefix=key) for key, each in observations.items()}
        return dict(sorted(checked.items(), key=lambda item: _position(item[1]["name"])))

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        require(set(self.labels) == set(self.label_keys), f"The shapes of the labels {self.label_keys} are needed.")
        for key in self.modalities:
            require(key not in self.labels, f"'{key}' is a label to predict. Take it out of data.obs_keys.")
        return self

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        for key, columns in self.columns.items():
            fits = key in self.vectors and len(columns.low) == math.prod(self.vectors[key])
            require(fits, f"columns.{key} does not describe an observed vector.")
        fits = not self.action_columns or len(self.action_columns.low) == self.action_dim
        require(fits, f"action_columns must describe {self.action_dim} columns.")
        for key, text in self.scenes.items():
            fits = key in self.frame_sizes and len(b64decode(text)) % (3 * math.prod(THUMBNAIL)) == 0
            require(fits, f"scenes.{key} does not hold thumbnails of a camera.")
        return self

    def replace(self, **changes: Any) -> Self:
        return type(self)(**{name: getattr(self, name) for name in type(self).model_fields} | changes)

    def without_critic(self) -> Self:
        process = self.process | ({"noise_scale": self.critic.plain_noise_scale} if self.critic else {})
        return self.replace(critic=None, process=process)

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """What a robot's program must know, as the plain values that `diffpolicy_client` reads."""
        observations = {
            key: {"kind": self.observations[key]["name"], **modality.server_metadata()}
            for key, modality in self.modalities.items()
        }
        stored = {"action_dim", "fps", *FROM_TRAINING_DATA}
        return {"observations": observations, **self.model_dump(mode="json", include=stored)}

    @property
    def alias_settings(self) -> dict[str, str]:
        """As `data.aliases` spells them."""
        return {alias: "+".join(map(str, parts)) for alias, parts in self.aliases.items()}

    @property
    def is_bounded(self) -> bool:
        return self.policy.bounded and self.action_columns is not None

    @property
    def takes_commands(self) -> bool:
        """Whether a chunk depends on the commands before it. An observation of their name is left to the network."""
        return (self.continuity.is_on or self.is_bounded) and PREVIOUS_ACTION not in self.observations

    @cached_property
    def modalities(self) -> dict[str, Modality]:
        return {key: MODALITIES.build(each, key, self) for key, each in self.observations.items()}

    @property
    def obs_shapes(self) -> dict[str, Shape]:
        """One time step of each observation, as callers give it. Text is a string, of shape ()."""
        return {key: modality.shape for key, modality in self.modalities.items()}

    @property
    def obs_steps(self) -> dict[str, int]:
        """How many of the newest time steps of each observation are read."""
        return {key: modality.steps for key, modality in self.modalities.items()}

    @property
    def vectors(self) -> dict[str, Shape]:
        """The observations that transforms work on."""
        return {key: shape for key, shape in self.obs_shapes.items() if self.observations[key]["name"] == "vector"}

    @property
    def cameras(self) -> dict[str, Shape]:
        """(H,W,C), before any resize."""
        return {key: modality.shape for key, modality in self.modalities.items() if modality.group == "frames"}

    @property
    def frame_sizes(self) -> dict[str, tuple[int, int]]:
        """(H,W) of each colour or grey camera after its resize, without any bars."""
        return {key: kind.fitted_size for key, kind in self.modalities.items() if type(kind) is Image}


def _position(kind: str) -> tuple[int, bool, str]:
    group = MODALITIES[kind].group
    return ("frames", "others", "vectors").index(group), kind != "vector", "" if group == "frames" else kind
