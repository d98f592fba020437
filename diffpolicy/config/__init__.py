"""Typed settings with their defaults, and their composition through Hydra."""
