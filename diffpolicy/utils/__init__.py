"""Errors, atomic writes, the console and other helpers that know nothing of robots."""
