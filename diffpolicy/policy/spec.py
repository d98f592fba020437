"""Everything that describes a policy apart from its weights. This is the schema of `config.json`."""

import math
from base64 import b64decode
from functools import cached_property
from typing import Any, Self

from pydantic import PositiveFloat, field_validator, model_validator

from diffpolicy.config.design import PolicyDesign, Shape, Width
from diffpolicy.data.windows import PREVIOUS_ACTION
from diffpolicy.modalities import Modality
from diffpolicy.modalities.image import Image
from diffpolicy.policy.columns import AliasPart, Columns
from diffpolicy.registry import MODALITIES, SAMPLERS, TRANSFORMS, Component
from diffpolicy.robot import ActionColumn, RobotSpec
from diffpolicy.utils.errors import require
from diffpolicy_client.frames import THUMBNAIL

FROM_TRAINING_DATA = ("robot", "columns", "action_columns", "aliases", "origins", "thresholds", "scenes")


class PolicySpec(PolicyDesign):
    """The design, and what the data gave."""

    observations: dict[str, Component]
    """Each key's modality."""
    action_dim: Width
    labels: dict[str, Shape] = {}
    fps: PositiveFloat | None = None
    """The rate to run the policy at, stride included."""
    robot: RobotSpec | None = None
    """As it was found in the data, or set. Imported and older policies have none."""
    columns: dict[str, Columns] = {}
    """Of each observed vector. Imported and older policies have none."""
    action_columns: Columns | None = None
    aliases: dict[str, list[AliasPart]] = {}
    """The observations that were made from other keys of the dataset."""
    origins: dict[str, list[float]] = {}
    """Of vectors, and of `action`, that are far from zero. Everything else here is relative to them."""
    thresholds: dict[str, dict[str, float]] = {}
    """Measure -> key -> the value above which it raises an alert."""
    scenes: dict[str, str] = {}
    """For each camera, uint8 thumbnails of training frames in base64."""

    sampler: Component | None = None
    """What `improve` added, to choose among several chunks."""

    @field_validator("sampler")
    @classmethod
    def _check_sampler(cls, sampler: Component | None) -> Component | None:
        return sampler and SAMPLERS.check(sampler)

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
        require(not self.robot or len(self.robot.columns) == self.action_dim, f"robot needs {self.action_dim} columns.")
        for key, column in (each.state for each in (self.robot.columns if self.robot else ()) if each.state):
            require(column < math.prod(self.vectors.get(key, (0,))), f"robot: {key}[{column}] is not observed.")
        for key, text in self.scenes.items():
            fits = key in self.frame_sizes and len(b64decode(text)) % (3 * math.prod(THUMBNAIL)) == 0
            require(fits, f"scenes.{key} does not hold thumbnails of a camera.")
        return self

    def replace(self, **changes: Any) -> Self:
        return type(self)(**{name: getattr(self, name) for name in type(self).model_fields} | changes)

    def without_sampler(self) -> Self:
        process = self.process | ({"noise_scale": self.sampler["plain_noise_scale"]} if self.sampler else {})
        return self.replace(sampler=None, process=process)

    @cached_property
    def _declared(self) -> tuple[RobotSpec, list[ActionColumn]]:
        robot = (self.robot or RobotSpec.unknown(self.action_dim)).model_copy(deep=True)
        columns = list(robot.columns)
        for transform in filter(None, self.transforms.values()):
            columns = TRANSFORMS.build(transform).declare(robot, columns)
        for column in () if self.policy.bounded else robot.columns:
            column.low = column.high = column.max_step = column.max_lead = None
            column.values = []
        return robot, columns

    @property
    def controlled_robot(self) -> RobotSpec:
        """`robot` with what the transforms declare of it, and without limits unless `policy.bounded`."""
        return self._declared[0]

    @property
    def sample_columns(self) -> list[ActionColumn]:
        """The action column that each of the denoiser's columns comes from."""
        return self._declared[1]

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """What a robot's program must know, as the plain values that `diffpolicy_client` reads."""
        observations = {
            key: {"kind": self.observations[key]["name"], **modality.server_metadata()}
            for key, modality in self.modalities.items()
        }
        return {
            "observations": observations,
            **self.model_dump(mode="json", include={"action_dim", "fps", *FROM_TRAINING_DATA}),
            "robot": self.controlled_robot.model_dump(mode="json"),
            "n_obs_steps": self.policy.n_obs_steps,
            "n_action_steps": self.policy.n_action_steps,
            "max_action_steps": self.policy.max_action_steps,
            "join_steps": self.continuity.steps,
        }

    @property
    def alias_settings(self) -> dict[str, str]:
        """As `data.aliases` spells them."""
        return {alias: "+".join(map(str, parts)) for alias, parts in self.aliases.items()}

    @property
    def takes_commands(self) -> bool:
        """Whether `previous_action` tells the controller what was sent, rather than being an observation."""
        return PREVIOUS_ACTION not in self.observations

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
