"""Kinds of observation, one to a file."""
