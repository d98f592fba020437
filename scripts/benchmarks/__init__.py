"""The cases of scripts/benchmark.py, and their baselines."""
