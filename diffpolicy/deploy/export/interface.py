"""What an exported graph takes and gives, and the metadata that says so."""

import json
from typing import Any

import numpy as np

from diffpolicy.data.windows import PREVIOUS_ACTION
from diffpolicy.policy import Policy
from diffpolicy.utils.errors import require

FORMAT_VERSION = 1
NOISE, BATCH = "noise", "batch"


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
    inputs = {key: kind.example(random, (rows, policy.n_obs_steps)) for key, kind in spec.modalities.items()}
    if policy.continuity:
        previous = random.standard_normal((rows, policy.n_obs_steps, spec.action_dim), np.float32)
        previous[1:2], previous[2:3, 0] = np.nan, np.nan  # as at an episode's start
        inputs[PREVIOUS_ACTION] = previous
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
        "fps": policy.fps,
        "noise_scale": policy.process.noise_scale,
        "process": spec.process,
    }
    for modality in spec.modalities.values():
        modality.export_metadata(entries)
    return {name: json.dumps(value) for name, value in entries.items()}
