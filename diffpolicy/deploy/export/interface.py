"""What an exported graph takes and gives, and the metadata that says so."""

import json
from typing import Any

import numpy as np
import torch

from diffpolicy.data.windows import Observations
from diffpolicy.policy import Policy
from diffpolicy.utils.errors import require

FORMAT_VERSION = 1
NOISE, BATCH = "noise", "batch"


def output_name(policy: Policy) -> str:
    """An input and an output cannot share a name, and some policies observe their past actions."""
    return "next_actions" if "actions" in policy.spec.obs_shapes else "actions"


def example_inputs(policy: Policy, rows: int, dataset_keys: bool) -> dict[str, np.ndarray]:
    """Random values for each of the graph's inputs, in their order, always the same for the same `rows`."""
    spec, random = policy.spec, np.random.default_rng(rows)
    require(
        NOISE not in spec.obs_shapes,
        f"This policy observes a key named '{NOISE}', which is the name of the graph's noise. "
        "Train it on a copy of that key under another name.",
    )
    inputs = {key: kind.example(random, (rows, policy.n_obs_steps)) for key, kind in spec.modalities.items()}
    for alias, parts in spec.aliases.items() if dataset_keys else ():
        example = inputs.pop(alias)
        for part in (part for part in parts if part.key not in inputs):
            inputs[part.key] = random.choice(example.ravel(), (rows, policy.n_obs_steps, *part.shape))
    return inputs | {NOISE: random.standard_normal((rows, policy.horizon, policy.sample_dim), np.float32)}


def with_aliases(policy: Policy, inputs: Observations) -> Observations:
    """The graph's inputs, and any of the policy's keys that are made from them."""
    obs = dict(inputs)
    for alias, parts in policy.spec.aliases.items():
        if alias not in inputs:
            pieces = [inputs[p.key][..., p.start : p.stop] if p.shape else inputs[p.key] for p in parts]
            flat = (piece.reshape(*piece.shape[:2], -1) for piece in pieces)
            obs[alias] = pieces[0] if len(pieces) == 1 else torch.cat(list(flat), dim=-1)
    return {key: values for key, values in obs.items() if key in policy.spec.modalities}


def metadata(policy: Policy, dataset_keys: bool) -> dict[str, str]:
    """Each value is JSON."""
    spec = policy.spec
    entries: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "inputs": {
            key: {"shape": [BATCH, *values.shape[1:]], "dtype": values.dtype.name}
            for key, values in example_inputs(policy, 1, dataset_keys).items()
        },
        "horizon": policy.horizon,
        **spec.metadata,
        "noise_scale": policy.process.start_scale,
        "process": spec.process,
    }
    for modality in spec.modalities.values():
        modality.export_metadata(entries)
    return {name: json.dumps(value) for name, value in entries.items()}
