"""Compares an exported file, run by ONNX Runtime, with `Policy.predict`."""

from pathlib import Path

import numpy as np
import onnxruntime
import torch

from diffpolicy.deploy.export.interface import NOISE, example_inputs
from diffpolicy.policy import Policy
from diffpolicy.policy.inputs import checked_observations

BATCH_SIZES = (1, 3)  # neither is the size that was traced
ROUNDING = 4 * np.finfo(np.float32).eps
UNIT_SAMPLES = 16


def largest_difference(policy: Policy, path: Path, dataset_keys: bool = False) -> float:
    """In normalised units and beyond the actions' own rounding, on random inputs. NaN if an action is not finite."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    differences = []
    for rows in BATCH_SIZES:
        inputs = example_inputs(policy, rows, dataset_keys)
        expected, (actual,) = policy.predict(inputs, noise=inputs[NOISE]), session.run(None, inputs)
        assert actual.shape == expected.shape, f"The graph gives {actual.shape}, and the policy {expected.shape}."
        magnitude = np.abs(expected)
        if policy.preprocessor.transforms:  # which may mix columns with each other, and with sines and cosines
            magnitude = magnitude.max(axis=-1, keepdims=True).clip(min=1)
        beyond_rounding = (np.abs(actual - expected) - ROUNDING * magnitude).clip(min=0)
        differences.append(np.max(beyond_rounding / _unit(policy, inputs)))
    return float(np.max(differences))


@torch.inference_mode()
def _unit(policy: Policy, inputs: dict[str, np.ndarray]) -> np.ndarray:
    """(B, n_action_steps, A): about how far one normalised unit moves each action, through the transforms too."""
    preprocessor = policy.preprocessor
    obs = policy.seen_steps(checked_observations(inputs, policy.spec, history=True))
    stages = policy.encode_obs(preprocessor.prepare(obs)).stages
    shape = (UNIT_SAMPLES, *inputs[NOISE].shape)
    samples = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    samples = (samples - samples.mean(dim=0)) / samples.std(dim=0)
    spread = torch.stack([preprocessor.decode_actions(sample, stages) for sample in samples]).std(dim=0)
    executed = spread[
        :, policy.first_action + torch.arange(policy.n_action_steps) // policy.spec.policy.waypoint_stride
    ]
    return torch.where(executed > 0, executed, 1.0).numpy()
