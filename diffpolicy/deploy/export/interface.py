"""What an exported graph takes and gives, and the metadata that says so."""

import json
from typing import Any

import numpy as np

from diffpolicy.modalities.text import embed
from diffpolicy.policy import Policy
from diffpolicy.policy.io.model_card import without_folders
from diffpolicy.utils.errors import require

FORMAT_VERSION = 1
NOISE, BATCH = "noise", "batch"
SHARE_OF_HOLES = 0.05


def output_name(policy: Policy) -> str:
    """An input and an output cannot share a name, and some policies observe their past actions."""
    return "next_actions" if "actions" in policy.spec.obs_shapes else "actions"


def example_inputs(policy: Policy, rows: int) -> dict[str, np.ndarray]:
    """Random values for each of the graph's inputs, in their order, always the same for the same `rows`."""
    spec, random = policy.spec, np.random.default_rng(rows)
    require(
        NOISE not in spec.obs_shapes,
        f"This policy observes a key named '{NOISE}', which is the name of the graph's noise. "
        "Train it on a copy of that key under another name.",
    )
    inputs: dict[str, np.ndarray] = {}
    for key, shape in spec.tensor_shapes.items():
        size = (rows, policy.n_obs_steps, *shape)
        if key in spec.depth_ranges:
            depth = random.uniform(*spec.depth_ranges[key], size).astype(np.float32)
            inputs[key] = np.where(random.random(size) < SHARE_OF_HOLES, np.float32("nan"), depth)
        elif key in spec.texts:
            inputs[key] = random.standard_normal(size, np.float32) / shape[0] ** 0.5
        elif key in spec.cameras:
            inputs[key] = random.integers(256, size=size, dtype=np.uint8)
        else:
            inputs[key] = random.standard_normal(size, np.float32)
    return inputs | {NOISE: random.standard_normal((rows, policy.horizon, policy.sample_dim), np.float32)}


def metadata(policy: Policy) -> dict[str, str]:
    """Each value is JSON."""
    spec = policy.spec
    entries: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "inputs": {
            key: {"shape": [BATCH, *values.shape[1:]], "dtype": values.dtype.name}
            for key, values in example_inputs(policy, 1).items()
        },
        "horizon": policy.horizon,
        "n_obs_steps": policy.n_obs_steps,
        "n_action_steps": policy.n_action_steps,
        "action_dim": spec.action_dim,
        "noise_scale": policy.process.noise_scale,
        "process": spec.process,
    }
    if spec.texts:
        entries["sentence_model"] = without_folders(spec.text.model)
        entries["sentences"] = {
            key: {sentence: embed(spec, key, [sentence])[0].tolist() for sentence in text.known}
            for key, text in spec.texts.items()
        }
    return {name: json.dumps(value) for name, value in entries.items()}
