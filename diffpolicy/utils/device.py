"""Picks the device to run on, and explains a GPU that cannot be used."""

import os
import warnings
from pathlib import Path

import torch

from diffpolicy.utils.console import log
from diffpolicy.utils.errors import UserError, gist, require

DEVICE_FILES = Path("/dev")
REINSTALL = "Delete .venv and run scripts/setup, which picks a build of PyTorch for the driver and the card."
ON_A_JETSON = "A Jetson needs NVIDIA's own build of PyTorch for its JetPack. Install that in place of this one."


def choose_device(name: str) -> torch.device:
    """`auto` is the best one that works: CUDA, then MPS, then the CPU."""
    if name == "auto":
        if _has_nvidia_card():
            if not (fault := cuda_fault(torch.device("cuda"))):
                return torch.device("cuda")
            log.warning(f"Running on the CPU; device=cpu hides this. {fault}")
        return torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise UserError(f"device={name} is not a device. Use auto, cpu, cuda, cuda:N or mps.") from None
    if device.type == "cuda" and _has_nvidia_card():
        fault = cuda_fault(device)
        require(not fault, f"device={name} is not available. {fault}")
    else:
        require(
            device.type in ("cpu", "mps" * torch.backends.mps.is_available()) and not device.index,
            f"device={name} is not available to this build of torch ({torch.__version__}). "
            "Use device=auto or device=cpu.",
        )
    return device


def cuda_fault(device: torch.device) -> str:
    """Why it cannot compute, and the fix. Torch counts cards that its CUDA cannot start, so only trying tells."""
    reinstall = ON_A_JETSON if (DEVICE_FILES / "nvmap").exists() else REINSTALL
    if not torch.backends.cuda.is_built():
        return f"There is an NVIDIA GPU, but this build of PyTorch ({torch.__version__}) has no CUDA. {reinstall}"
    if 0 < (count := torch.cuda.device_count()) <= (device.index or 0):
        return f"The last GPU is cuda:{count - 1}."
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the same at greater length
        try:
            torch.ones(1, device=device).add(1).item()
        except Exception as error:  # torch raises several unrelated classes here
            is_taken = "out of memory" in str(error) or "busy" in str(error)
            fix = "Stop what nvidia-smi shows on it, or choose another with CUDA_VISIBLE_DEVICES."
            return f"PyTorch {torch.__version__} cannot use the GPU: {gist(error)}. {fix if is_taken else reinstall}"
    return ""


def _has_nvidia_card() -> bool:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return torch.cuda.device_count() > 0 or (not is_hidden and any(DEVICE_FILES.glob("nvidia[0-9]*")))
