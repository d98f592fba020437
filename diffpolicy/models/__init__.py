"""Denoisers, `(sample (B,T,A), timestep, global_cond (B,G)) -> (B,T,A)`, and observation encoders."""

from diffpolicy.models.fused_unet import fuse
from diffpolicy.models.unet import ConditionalUnet1D

__all__ = ["ConditionalUnet1D", "fuse"]
