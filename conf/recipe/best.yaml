# @package _global_
# The best results found within a quarter of an hour on a CPU: train on everything, for longer, and replan sooner.
data:
  val_fraction: 0.0

policy:
  n_action_steps: 5

train:
  steps: 7000

eval:
  episodes: 100
