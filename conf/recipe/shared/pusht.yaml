# @package _global_
# What Push-T's presets have in common. They were tuned at these values, so the data chooses nothing.
policy:
  horizon: 16
  n_obs_steps: 2
  far_weight: 1.0

data:
  trim_idle: false

image:
  shift: 0
  colour_jitter: 0.0
  backgrounds: 0.0

train:
  mixup: false

objectives:
  colours: null

eval:
  every: 1000
