"""Picks the precision that the networks train in. Weights, optimiser and prediction stay in float32."""

import math

import torch

from diffpolicy.core.fused.build import load_kernel
from diffpolicy.models.encoders.causal_video import CausalVideoEncoder
from diffpolicy.policy import Policy

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
MIN_MIXED_PRECISION_PARAMETERS = 10_000_000  # below this a step is mostly overhead, which casts add to
MIN_MIXED_PRECISION_PIXELS = 48 * 48  # smaller frames are a small part of a step, and not worth the rounding


def choose_precision(name: str, policy: Policy) -> torch.dtype:
    if name != "auto":
        return DTYPES[name]
    if sum(parameter.numel() for parameter in policy.parameters()) < MIN_MIXED_PRECISION_PARAMETERS:
        return torch.float32
    if policy.device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(policy.device)
        return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32
    return torch.bfloat16 if policy.device.type == "cpu" and cpu_has_bfloat16() else torch.float32


def narrow_camera_products(name: str, policy: Policy) -> None:
    """With `auto`, the CPU kernel multiplies in bfloat16 where that is twice as fast. It needs no casts of tensors."""
    # Processors with AMX have the vector instruction too, but are reported to run it no faster than float32.
    is_faster = torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()
    if name == "auto" and policy.device.type == "cpu" and is_faster and load_kernel():
        for key, size in policy.spec.frame_sizes.items():
            if isinstance(encoder := policy.encoder.by_key.get(key), CausalVideoEncoder):
                encoder.in_bfloat16 = math.prod(size) >= MIN_MIXED_PRECISION_PIXELS


def cpu_has_bfloat16() -> bool:
    """In hardware: emulated, it is far slower than float32."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
