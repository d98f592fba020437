"""Makes a policy better than its demonstrations, from the outcomes of its rollouts and from corrections."""
