"""Padding and causal convolution for PyTorch. Imports only torch; see docs/core.md."""

from diffpolicy.core.alignment import Padding, align, pad_to_multiple, pad_to_size
from diffpolicy.core.batches import masked_mean, pad_per_sample, pad_sequences, window_indices
from diffpolicy.core.causal import CausalConv1d, CausalConv3d
from diffpolicy.core.fused.block import FusedConv1d
from diffpolicy.core.images import letterbox, random_crop, random_shift, resize
from diffpolicy.core.modes import PaddingMode
from diffpolicy.core.padding import pad, pad_axes
from diffpolicy.core.safe import SafePadder

__all__ = [
    "CausalConv1d",
    "CausalConv3d",
    "FusedConv1d",
    "Padding",
    "PaddingMode",
    "SafePadder",
    "align",
    "letterbox",
    "masked_mean",
    "pad",
    "pad_axes",
    "pad_per_sample",
    "pad_sequences",
    "pad_to_multiple",
    "pad_to_size",
    "random_crop",
    "random_shift",
    "resize",
    "window_indices",
]
