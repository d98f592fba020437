# @package _global_
# For Push-T only, with all that we know of it: the best results found within a quarter of an hour on a CPU.
defaults:
  - shared/pusht
  - _self_
  - override /pusht: ${task}
  - override /denoiser: unet
  - override /encoder: causal_video

policy:
  n_action_steps: 5

train:
  steps: 7000

eval:
  episodes: 100
