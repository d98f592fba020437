"""Everything that describes a policy apart from its weights. This is the schema of `config.json`."""

from typing import Literal, Self

from pydantic import BaseModel, NonNegativeInt, PositiveInt, field_validator, model_validator

from diffpolicy.errors import require
from diffpolicy.registry import DENOISERS, ENCODERS, PROCESSES, STRICT, TRANSFORMS, Component


class Settings(BaseModel):
    model_config = STRICT


class PolicySettings(Settings):
    horizon: PositiveInt
    n_obs_steps: PositiveInt
    n_action_steps: PositiveInt
    normalize: Literal["min_max", "mean_std"]
    normalize_per_step: bool
    obs_mlp: list[PositiveInt]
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
    resize: tuple[PositiveInt, PositiveInt] | None
    letterbox: bool
    crop: tuple[PositiveInt, PositiveInt] | None
    shift: NonNegativeInt
    history: PositiveInt | None
    shared_encoder: bool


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
        return self

    @property
    def camera_steps(self) -> int:
        return self.image.history or self.policy.n_obs_steps


class PolicySpec(PolicyDesign):
    """The design, and the shapes that the data gave."""

    vectors: dict[str, tuple[PositiveInt, ...]]
    cameras: dict[str, tuple[PositiveInt, PositiveInt, PositiveInt]]
    """(H,W,C), before any resize."""
    action_dim: PositiveInt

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
        return {**self.cameras, **self.vectors}
