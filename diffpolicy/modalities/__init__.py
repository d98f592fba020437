"""Kinds of observation, one to a file. They import torch only when a policy uses them, so `inspect` starts quickly."""

from diffpolicy.modalities.modality import Modality

__all__ = ["Modality"]
