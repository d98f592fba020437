"""Everything that describes a policy apart from its weights. This is the schema of `config.json`."""

from base64 import b64decode
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from diffpolicy.registry import DENOISERS, ENCODERS, PROCESSES, STRICT, TRANSFORMS, Component
from diffpolicy.utils.errors import require

# Limits far above real use, so that a slip of the finger is refused before it takes all the memory.
Steps = Annotated[int, Field(ge=1, le=16384)]
Side = Annotated[int, Field(ge=1, le=8192)]
Width = Annotated[int, Field(ge=1, le=131072)]
Widths = Annotated[list[Width], Field(max_length=256)]
Shape = tuple[Width, ...]
Point = tuple[float, float]


class Settings(BaseModel):
    model_config = STRICT


class PolicySettings(Settings):
    horizon: Steps
    n_obs_steps: Steps
    n_action_steps: Steps
    normalize: Literal["min_max", "mean_std", "quantile"]
    normalize_per_step: bool
    obs_mlp: Widths
    action_delay: NonNegativeInt = 0
    """Some imported policies execute their prediction from this many steps after the newest observation."""

    @model_validator(mode="after")
    def _actions_fit_horizon(self) -> Self:
        most = self.horizon - self.n_obs_steps + 1 - self.action_delay
        require(most > 0, f"policy.n_obs_steps={self.n_obs_steps} is more than policy.horizon={self.horizon}.")
        require(
            self.n_action_steps <= most,
            f"policy.n_action_steps={self.n_action_steps} does not fit: with policy.horizon={self.horizon} and "
            f"policy.n_obs_steps={self.n_obs_steps}, {most} is the most. Lower it, or raise the horizon.",
        )
        return self


class ImageSettings(Settings):
    resize: tuple[Side, Side] | None
    letterbox: bool
    crop: tuple[PositiveInt, PositiveInt] | None
    shift: Annotated[int, Field(ge=0, le=1024)]
    history: PositiveInt | None
    shared_encoder: bool
    colour_jitter: Annotated[float, Field(ge=0, le=1)] = 0.0


class CloudSettings(Settings):
    points: Width = 256
    extra_columns: bool = False
    channels: Annotated[Widths, Field(min_length=1)] = [32, 64, 128]
    features: Width = 64


class TextSettings(Settings):
    model: str = "sentence-transformers/all-MiniLM-L6-v2"


class AuxiliarySettings(Settings):
    keys: list[str] = Field(default_factory=list)
    weight: PositiveFloat = 1.0


class LocatorSettings(Settings):
    key: str
    camera: str
    view: tuple[Point, Point]
    channels: Annotated[Widths, Field(min_length=1)] = [16, 32, 32, 32, 32]
    strides: list[Annotated[int, Field(ge=1, le=8)]] = [2, 2, 1, 1, 1]
    every: PositiveInt = 1

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(
            len(self.channels) == len(self.strides), "locator.channels and locator.strides need an entry per layer."
        )
        require(all(a != b for a, b in zip(*self.view, strict=True)), "locator.view needs two opposite corners.")
        return self


class PolicyDesign(Settings):
    """What the user chooses."""

    policy: PolicySettings
    image: ImageSettings
    denoiser: Component
    encoder: Component
    process: Component
    transforms: dict[str, Component | None]
    """In the order they apply. The labels are free, and let an override change or drop one."""
    env: Component | None
    """The simulator that the policy is for, if any."""
    cloud: CloudSettings = CloudSettings()
    text: TextSettings = TextSettings()
    auxiliary: AuxiliarySettings = AuxiliarySettings()
    locator: LocatorSettings | None = None

    @field_validator("transforms", mode="before")
    @classmethod
    def _null_drops_all(cls, transforms: object) -> object:
        return {} if transforms is None else transforms

    @model_validator(mode="after")
    def _check_components(self) -> Self:
        self.denoiser = DENOISERS.check(self.denoiser)
        self.encoder = ENCODERS.check(self.encoder)
        self.process = PROCESSES.check(self.process)
        self.transforms = {label: t and TRANSFORMS.check(t) for label, t in self.transforms.items()}
        require(
            self.camera_steps <= self.policy.n_obs_steps,
            f"image.history={self.image.history} is more than policy.n_obs_steps={self.policy.n_obs_steps}.",
        )
        require(
            not self.locator or (self.camera_steps == self.policy.n_obs_steps and not self.image.letterbox),
            "A locator reads every observation step and the whole frame. Set image.history=null image.letterbox=false.",
        )
        return self

    @property
    def label_keys(self) -> list[str]:
        """What training reads and prediction does not."""
        return list(dict.fromkeys([*self.auxiliary.keys, *([self.locator.key] if self.locator else [])]))

    @property
    def camera_steps(self) -> int:
        return self.image.history or self.policy.n_obs_steps


class TextSpec(Settings):
    size: Width
    known: dict[str, str]
    """Embeddings of training sentences, as little-endian float32 in base64."""

    @model_validator(mode="after")
    def _embeddings_are_whole(self) -> Self:
        for sentence, stored in self.known.items():
            try:
                values = np.frombuffer(b64decode(stored), "<f4")
            except ValueError:
                values = np.empty(0, "<f4")
            require(
                len(values) == self.size and np.isfinite(values).all(),
                f"The saved embedding of {sentence!r:.80} is not {self.size} numbers.",
            )
        return self


class PolicySpec(PolicyDesign):
    """The design, and the shapes that the data gave."""

    vectors: dict[str, Shape]
    cameras: dict[str, tuple[Width, Width, Width]]
    """(H,W,C), before any resize."""
    action_dim: Width
    depth_ranges: dict[str, Point] = Field(default_factory=dict)
    """Near and far, for the cameras that give depth."""
    clouds: dict[str, tuple[PositiveInt, Width]] = Field(default_factory=dict)
    texts: dict[str, TextSpec] = Field(default_factory=dict)
    labels: dict[str, Shape] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _labels_fit(self) -> Self:
        require(set(self.labels) == set(self.label_keys), f"The shapes of the labels {self.label_keys} are needed.")
        for key in self.labels:
            require(key not in self.obs_shapes, f"'{key}' is a label to predict. Take it out of data.obs_keys.")
        require(
            not self.auxiliary.keys or self.encoded_cameras or self.clouds,
            "auxiliary.keys teaches the encoder of a camera or a point cloud, and this policy has none.",
        )
        if self.locator:
            key, camera = self.locator.key, self.locator.camera
            require(camera in self.cameras, f"locator.camera={camera} is not among the cameras {list(self.cameras)}.")
            require(key not in self.auxiliary.keys, f"'{key}' is located, so take it out of auxiliary.keys.")
            shape = self.labels[key]
            require(len(shape) == 2 and shape[1] == 2, f"locator.key={key} must be points (N, 2), not {shape}.")
        return self

    @model_validator(mode="after")
    def _senses_fit(self) -> Self:
        for key, (near, far) in self.depth_ranges.items():
            is_depth = key in self.cameras and self.cameras[key][2] == 1
            require(is_depth and near < far, f"depth_ranges needs '{key}' to be a one-channel camera, and near < far.")
        for key, (_, columns) in self.clouds.items():
            require(columns >= 3, f"The points of '{key}' need x, y and z.")
        return self

    @model_validator(mode="after")
    def _crop_fits(self) -> Self:
        for key, shape in self.cameras.items():
            size, crop = self.image.resize or shape[:2], self.image.crop or (1, 1)
            require(
                crop[0] <= size[0] and crop[1] <= size[1],
                f"image.crop={list(crop)} is larger than camera '{key}', {list(size)}. Crop less, or set it to null.",
            )
        return self

    @property
    def obs_shapes(self) -> dict[str, tuple[int, ...]]:
        """One moment of each observation, as callers give it. Text is a string, of shape ()."""
        return {**self.cameras, **self.clouds, **self.vectors, **dict.fromkeys(self.texts, ())}

    @property
    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """`obs_shapes`, with text as its embedding."""
        return self.obs_shapes | {key: (text.size,) for key, text in self.texts.items()}

    def tensor_dtype(self, key: str) -> np.dtype:
        return np.dtype(np.uint8 if key in self.cameras and key not in self.depth_ranges else np.float32)

    @property
    def obs_steps(self) -> dict[str, int]:
        """How many of the newest moments of each observation are read."""
        return {key: self.camera_steps if key in self.cameras else self.policy.n_obs_steps for key in self.obs_shapes}

    @property
    def encoded_cameras(self) -> list[str]:
        """The cameras whose features condition the denoiser: all but a locator's."""
        return [key for key in self.cameras if not self.locator or key != self.locator.camera]

    def thinned_shape(self, cloud_key: str) -> tuple[int, int]:
        points, columns = self.clouds[cloud_key]
        return min(points, self.cloud.points), columns if self.cloud.extra_columns else 3
