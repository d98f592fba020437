"""Pad, convolution, GroupNorm, Mish and FiLM as one step."""
