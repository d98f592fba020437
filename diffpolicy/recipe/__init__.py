"""Chooses the settings that were left at `auto`."""
