"""The `diffpolicy` command. This is the only layer that knows Hydra."""
