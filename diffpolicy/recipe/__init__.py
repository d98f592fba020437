"""Chooses the settings that were left at `auto`, from the data and the device."""

from diffpolicy.recipe.resolve import resolve, with_steps

__all__ = ["resolve", "with_steps"]
