# @package _global_
# For Push-T only: `best`, for when demonstrations are scarce and the policy tends to stall: stop sooner, and keep it moving.
defaults:
  - best
  - _self_

train:
  steps: 3500

process:
  noise_scale: 1.0

transforms:
  standstill:
    name: history_dropout
    probability: 0.2
