"""Rollouts, and what can be concluded from them."""
