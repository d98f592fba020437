"""Chooses the settings that were left at `auto`, from the data and the device."""

from diffpolicy.recipe.resolve import resolve

__all__ = ["resolve"]
