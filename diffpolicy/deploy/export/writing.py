"""Writes a policy's ONNX file, but only once that has passed its check."""

from pathlib import Path
from typing import Any, NamedTuple

from onnxscript import ir

from diffpolicy.deploy.export.check import largest_difference
from diffpolicy.deploy.export.tracing import to_onnx
from diffpolicy.policy import Policy
from diffpolicy.policy.io.storage import find_policy, load_policy, read_spec
from diffpolicy.utils.console import progress
from diffpolicy.utils.errors import require
from diffpolicy.utils.files import staged

MAX_SINGLE_FILE_BYTES = 1900 * 2**20  # the format's limit is 2 GiB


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
        difference = largest_difference(policy, draft, dataset_keys)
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
