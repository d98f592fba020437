"""Writes a policy's ONNX file, but only once ONNX Runtime has matched `Policy.predict` with it."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import torch
from onnxscript import ir

from diffpolicy.deploy.export.interface import NOISE, example_inputs
from diffpolicy.deploy.export.tracing import to_onnx
from diffpolicy.policy import Policy
from diffpolicy.policy.inputs import checked_observations
from diffpolicy.policy.io.storage import find_policy, load_policy, read_spec
from diffpolicy.utils.console import progress
from diffpolicy.utils.errors import require
from diffpolicy.utils.files import staged

MAX_SINGLE_FILE_BYTES = 1900 * 2**20  # the format's limit is 2 GiB
BATCH_SIZES = (1, 3)  # neither is the size that was traced
ROUNDING = 4 * np.finfo(np.float32).eps
UNIT_SAMPLES = 16


class Export(NamedTuple):
    policy: Policy
    overrides: dict[str, Any]
    """The process's settings that differ from the saved ones."""
    files: list[Path]
    difference: float
    """The largest from `policy.predict`, in normalised units."""


def export_policy(
    location: str, output: Path, inference_steps: int | None, tolerance: float, overwrite: bool, dataset_keys: bool
) -> Export:
    require(tolerance > 0, "--tolerance must be above 0.")
    require(not output.is_dir(), f"{output} is a folder. Name a file, as in --output {output / 'policy.onnx'}.")
    folder = find_policy(location)
    saved = read_spec(folder).process
    overrides: dict[str, Any] = {} if inference_steps is None else {"inference_steps": inference_steps}
    if saved.get("sampler") == "ddpm" and saved["noise_scale"]:  # the graph cannot draw fresh noise
        overrides["sampler"] = "ddim"
    policy = load_policy(folder, "cpu", process=overrides)

    is_large = sum(tensor.nbytes for tensor in policy.state_dict().values()) > MAX_SINGLE_FILE_BYTES
    weights = output.with_name(f"{output.name}.data")
    files = [output, weights] if is_large else [output]
    for file in files:
        require(overwrite or not file.exists(), f"{file} already exists. Choose another --output, or --overwrite.")
    with staged(output) as draft, progress("Exporting", 2) as advance:
        advance(0, "tracing")
        ir.save(to_onnx(policy, dataset_keys), draft, external_data=weights.name if is_large else None)
        advance(note="checking")
        difference = _largest_difference(policy, draft, dataset_keys)
        require(
            difference <= tolerance,
            f"ONNX Runtime's actions differ from the policy's by {difference:.1e} normalised units, more than "
            f"{tolerance:.1e}, so nothing was written. A small excess is rounding that this policy magnifies: accept "
            "it with --tolerance. A large one means that a component does not export faithfully.",
        )
        if is_large:
            with staged(weights) as weights_draft:
                draft.with_name(weights.name).rename(weights_draft)
    return Export(policy, overrides, files, difference)


def _largest_difference(policy: Policy, path: Path, dataset_keys: bool) -> float:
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
    waypoints = policy.first_action + torch.arange(policy.n_action_steps) // policy.spec.policy.waypoint_stride
    executed = spread[:, waypoints]
    return torch.where(executed > 0, executed, 1.0).numpy()
