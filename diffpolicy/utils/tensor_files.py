"""Safetensors files that carry a checksum, so that damage is found and never loaded as weights."""

import errno
import os
import re
import zlib
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from diffpolicy.utils.errors import UserError
from diffpolicy.utils.files import LFS_POINTER, starts_with

CHECKSUM = "diffpolicy_crc32"


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Straight from the tensors' memory. The file gets the user's permissions, and a full disk is an OSError."""
    on_cpu = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    path.touch()
    mode = path.stat().st_mode  # safetensors puts a private file in its place
    try:
        save_file(on_cpu, path, {CHECKSUM: _checksum(on_cpu)})
    except SafetensorError as error:
        code = re.search(r"(?:os error|code:) (\d+)", str(error))
        number = int(code[1]) if code else errno.EIO
        raise OSError(number, os.strerror(number) if code else str(error), str(path)) from error
    if path.stat().st_mode != mode:
        path.chmod(mode)


def read_tensors(path: Path) -> dict[str, Tensor]:
    """A file without a checksum, as other programs write them, is taken as it is."""
    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            expected = (file.metadata() or {}).get(CHECKSUM)
        if expected and expected != _checksum(tensors):
            raise ValueError("its contents have changed since it was written")
    except (OSError, SafetensorError, ValueError, RuntimeError) as error:
        cause = "it is a Git LFS pointer; run `git lfs pull`" if starts_with(path, LFS_POINTER) else str(error)[:300]
        raise UserError(f"Cannot read {path} as safetensors: {cause}. Restore it from a copy.") from error
    return tensors


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    crc = 0
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        if tensor.numel():
            crc = zlib.crc32(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"
