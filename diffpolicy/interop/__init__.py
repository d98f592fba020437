"""Other trainers' checkpoints, converted into ordinary policies."""
