"""Checks what a caller hands to a policy."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import ArrayLike

from diffpolicy.data.windows import Observations
from diffpolicy.errors import UserError, require
from diffpolicy.policy.spec import PolicySpec


def checked_observations(obs: Mapping[str, ArrayLike], spec: PolicySpec, *, history: bool) -> Observations:
    """Copies of the keys that the policy uses: (B, n_obs_steps, ...) with `history`, else one moment."""
    require(isinstance(obs, Mapping), f"Observations must be a dict with the keys {list(spec.obs_shapes)}.")
    tensors = {}
    for key, shape in spec.obs_shapes.items():
        require(key in obs, f"The observation '{key}' is missing. This policy takes {spec.obs_shapes}.")
        try:
            given = obs[key]
            values = np.array(given.detach().cpu().numpy() if isinstance(given, torch.Tensor) else given, order="C")
            values = values if key in spec.cameras else values.astype(np.float32)
        except (TypeError, ValueError) as error:
            raise UserError(f"'{key}' is not an array of numbers: {error}") from error
        if history:
            require(
                values.shape[1:] == (spec.policy.n_obs_steps, *shape) and len(values),
                f"'{key}' has shape {values.shape}; it must be (batch, n_obs_steps, ...) = "
                f"(B, {', '.join(map(str, (spec.policy.n_obs_steps, *shape)))}).",
            )
        else:
            require(values.shape == shape, f"'{key}' has shape {values.shape}; one moment of it is {shape}.")
        if key in spec.cameras:
            require(values.dtype == np.uint8, f"Camera '{key}' is {values.dtype}; give it as uint8, 0 to 255.")
        else:
            require(np.isfinite(values).all(), f"'{key}' holds a NaN or an infinity.")
        tensors[key] = torch.from_numpy(values)
    if history:
        rows = {key: len(values) for key, values in tensors.items()}
        require(len(set(rows.values())) == 1, f"The observations differ in batch size: {rows}.")
    return tensors


def new_generator(seed: int | None) -> torch.Generator:
    generator = torch.Generator()
    if seed is None:
        generator.seed()
        return generator
    return generator.manual_seed(int(seed))
