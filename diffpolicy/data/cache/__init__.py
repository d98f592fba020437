"""Decoded frames, in memory or on disk."""
