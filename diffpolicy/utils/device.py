"""Picks the device to run on."""

import torch

from diffpolicy.utils.errors import UserError, require


def choose_device(name: str) -> torch.device:
    """`auto` is the best one present: CUDA, then MPS, then the CPU."""
    present = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if name == "auto":
        return torch.device(next(kind for kind, count in present.items() if count))
    try:
        device = torch.device(name)
    except RuntimeError:
        raise UserError(f"device={name} is not a device. Use auto, cpu, cuda, cuda:N or mps.") from None
    require(
        (device.index or 0) < present.get(device.type, 0),
        f"device={name} is not available to this build of torch ({torch.__version__}). Use device=auto or device=cpu.",
    )
    return device
