"""Writes a policy's ONNX file, but only once that has passed its check."""

from pathlib import Path

from onnxscript import ir

from diffpolicy.deploy.export.check import largest_difference
from diffpolicy.deploy.export.tracing import to_onnx
from diffpolicy.policy import Policy
from diffpolicy.utils.console import progress
from diffpolicy.utils.errors import require
from diffpolicy.utils.files import staged

MAX_SINGLE_FILE_BYTES = 1900 * 2**20  # the format's limit is 2 GiB


def export_policy(policy: Policy, path: Path, tolerance: float) -> float:
    """Returns the largest difference from `policy.predict`. It and `tolerance` are in normalised units."""
    with staged(path) as draft, progress("Exporting", 3) as advance:
        advance(0, "tracing")
        model = to_onnx(policy)
        advance(note="writing")
        ir.save(model, draft, external_data=weights_file(draft).name if needs_weights_file(policy) else None)
        del model
        advance(note="checking")
        difference = largest_difference(policy, draft)
        require(
            difference <= tolerance,
            f"ONNX Runtime's actions differ from the policy's by {difference:.1e} normalised units, more than "
            f"{tolerance:.1e}, so nothing was written. A small excess is rounding that this policy magnifies: accept "
            "it with --tolerance. A large one means that a component does not export faithfully.",
        )
        if needs_weights_file(policy):
            with staged(weights_file(path)) as weights:
                weights_file(draft).rename(weights)
    return difference


def needs_weights_file(policy: Policy) -> bool:
    return sum(tensor.nbytes for tensor in policy.state_dict().values()) > MAX_SINGLE_FILE_BYTES


def weights_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")
