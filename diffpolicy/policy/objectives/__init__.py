"""Losses besides the denoiser's."""
