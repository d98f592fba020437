"""Transforms for pushing an object in the plane. Nothing imports them with the simulator, which runs without torch."""
