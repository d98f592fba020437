"""Encoders of each kind of observation, and the module that joins their features."""
