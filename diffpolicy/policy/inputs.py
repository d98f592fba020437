"""Checks what a caller hands to a policy."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import ArrayLike

from diffpolicy.data.windows import Observations
from diffpolicy.modalities.text import embed
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.utils.errors import UserError, require


def checked_observations(obs: Mapping[str, ArrayLike], spec: PolicySpec, *, history: bool) -> Observations:
    """Copies of the keys that the policy uses: (B, n_obs_steps, ...) with `history`, else one moment.

    They come out as `spec.tensor_shapes` and `spec.tensor_dtype` say, so text as its embedding.
    """
    require(isinstance(obs, Mapping), f"Observations must be a dict with the keys {list(spec.obs_shapes)}.")
    steps = spec.policy.n_obs_steps
    arrays: dict[str, np.ndarray] = {}
    for key, shape in spec.tensor_shapes.items():
        require(key in obs, f"The observation '{key}' is missing. This policy takes {spec.obs_shapes}.")
        values = _as_array(obs[key], key, spec)
        if key in spec.texts and history and values.ndim < 3:  # a sentence for each row, or for all
            rows = max((len(other) for other in arrays.values()), default=1)
            values = np.tile(values.reshape(-1, 1, values.shape[-1]), (rows if values.ndim == 1 else 1, steps, 1))
        if values.ndim >= 2 * history and values.shape[2 * history :] in _equivalents(shape, key in spec.cameras):
            values = values.reshape(values.shape[: 2 * history] + shape)
        if history:
            require(
                values.shape[1:] == (steps, *shape) and len(values),
                f"'{key}' has shape {values.shape}; it must be (batch, n_obs_steps, ...) = "
                f"(B, {', '.join(map(str, (steps, *shape)))}).",
            )
        else:
            require(values.shape == shape, f"'{key}' has shape {values.shape}; one moment of it is {shape}.")
        arrays[key] = values
    if history:
        sizes = {key: len(values) for key, values in arrays.items()}
        require(len(set(sizes.values())) == 1, f"The observations differ in batch size: {sizes}.")
    return {key: torch.from_numpy(values) for key, values in arrays.items()}


def _equivalents(shape: tuple[int, ...], is_camera: bool) -> list[tuple[int, ...]]:
    """Datasets and drivers differ on whether one number, or one channel, has an axis."""
    if is_camera:
        return [shape[:2], (1, *shape[:2])] if shape[-1] == 1 else []
    return [(), (1,)] if shape in ((), (1,)) else []


def _as_array(given: ArrayLike, key: str, spec: PolicySpec) -> np.ndarray:
    is_picture = spec.tensor_dtype(key) == np.uint8
    try:
        values = np.array(given.detach().cpu().numpy() if isinstance(given, torch.Tensor) else given, order="C")
        if key in spec.texts and values.dtype.kind in "USO":
            sentences = [text.decode() if isinstance(text, bytes) else text for text in values.flat]
            require(all(isinstance(text, str) for text in sentences), f"'{key}' must be text.")
            values = embed(spec, key, sentences).numpy().reshape(*values.shape, -1)
        values = values if is_picture else values.astype(np.float32)
    except UserError:
        raise
    except (TypeError, ValueError) as error:
        raise UserError(f"'{key}' is not {'text' if key in spec.texts else 'an array of numbers'}: {error}") from error
    if is_picture:
        require(values.dtype == np.uint8, f"Camera '{key}' is {values.dtype}; give it as uint8, 0 to 255.")
    elif key not in spec.depth_ranges:  # where NaN marks a hole
        require(np.isfinite(values).all(), f"'{key}' holds a NaN or an infinity.")
    require(key not in spec.texts or values.ndim, f"'{key}' must be text.")
    return values


def new_generator(seed: int | None) -> torch.Generator:
    generator = torch.Generator()
    if seed is None:
        generator.seed()
        return generator
    return generator.manual_seed(int(seed))
