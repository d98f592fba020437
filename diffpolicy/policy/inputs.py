"""Checks what a caller hands to a policy, and what it gets back."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import ArrayLike

from diffpolicy.data.windows import PREVIOUS_ACTION, Observations
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.utils.errors import UserError, as_user_errors, require
from diffpolicy_client.alerts import Alert
from diffpolicy_client.keys import gather
from diffpolicy_client.origins import relative


def checked_observations(obs: Mapping[str, ArrayLike], spec: PolicySpec, *, history: bool) -> Observations:
    """Copies of the keys that the policy uses: (B, n_obs_steps, ...) with `history`, or else one time step."""
    if not isinstance(obs, Mapping):
        raise UserError(f"Observations must be a dict with the keys {list(spec.modalities)}.")
    steps, axes = spec.policy.n_obs_steps, 2 * history
    arrays: dict[str, np.ndarray] = {}
    with as_user_errors():
        found = gather(obs, spec.metadata)
    for key, modality in spec.modalities.items():
        if key not in found:
            raise UserError(f"The observation '{key}' is missing. This policy takes {spec.obs_shapes}.")
        leading = (max(map(len, arrays.values()), default=1), steps) if history else ()
        try:
            values = modality.convert(relative(key, _as_array(found[key]), spec.metadata), leading)
        except UserError:
            raise
        except (TypeError, ValueError) as error:
            raise UserError(f"'{key}' is not an array of numbers: {error}") from error
        shape = modality.tensor_shape
        if values.ndim >= axes and values.shape[axes:] in modality.accepted_shapes:
            values = values.reshape(values.shape[:axes] + shape)
        if history:
            require(
                values.shape[1:] == (steps, *shape) and len(values),
                f"'{key}' has shape {values.shape}; it must be (batch, n_obs_steps, ...) = "
                f"(B, {', '.join(map(str, (steps, *shape)))}).",
            )
        else:
            require(values.shape == shape, f"'{key}' has shape {values.shape}; one time step of it is {shape}.")
        arrays[key] = values
    if history:
        sizes = {key: len(values) for key, values in arrays.items()}
        require(len(set(sizes.values())) == 1, f"The observations differ in batch size: {sizes}.")
    return {key: torch.from_numpy(values) for key, values in arrays.items()}


def modality_alerts(obs: Observations, spec: PolicySpec) -> list[Alert]:
    """About one checked time step."""
    return [alert for key, kind in spec.modalities.items() for alert in kind.alerts(obs[key].numpy())]


def checked_commands(given: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    """NaN stands for a command that is not known."""
    try:
        values = _as_array(given).astype(np.float32)
    except (TypeError, ValueError) as error:
        raise UserError(f"'{PREVIOUS_ACTION}' is not an array of numbers: {error}") from error
    require(values.shape == shape, f"'{PREVIOUS_ACTION}' has shape {values.shape}; it must be {shape}.")
    require(not np.isinf(values).any(), f"'{PREVIOUS_ACTION}' holds an infinity.")
    return values


def checked_noise(noise: ArrayLike, shape: tuple[int, ...]) -> torch.Tensor:
    values = _as_array(noise.float() if isinstance(noise, torch.Tensor) else noise).astype(np.float32)
    require(values.shape == shape, f"noise has shape {values.shape}; it must be {shape}.")
    require(np.isfinite(values).all(), "noise holds a NaN or an infinity.")
    return torch.from_numpy(values)


def checked_chunk(actions: np.ndarray, spec: PolicySpec) -> np.ndarray:
    require(
        np.isfinite(actions).all(),
        "The policy gave a non-finite action, so there is none to run. "
        f"Check the units of {list(spec.obs_shapes)}, or use an earlier checkpoint.",
    )
    return actions


def _as_array(given: ArrayLike) -> np.ndarray:
    return np.array(given.detach().cpu().numpy() if isinstance(given, torch.Tensor) else given, order="C")
