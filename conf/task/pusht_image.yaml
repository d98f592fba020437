# @package _global_
defaults:
  - shared/pusht
  - _self_

data:
  obs_keys: [image, agent_pos]

train:
  steps: 4000
  batch_size: 32
  noise_draws: 4

optimizer:
  lr: 0.002
  muon_lr: 0.02

eval:
  every: 2000

transforms:
  mirror:
    name: mirror
    through: [256, 256]
    line_degrees: 135
    points: [agent_pos]
  relative:
    name: relative_actions
    anchor: agent_pos
