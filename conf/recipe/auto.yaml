# @package _global_
# No task knowledge: each `auto` is chosen from the data by a rule in diffpolicy/recipe/, and printed with its reason.
defaults:
  - override /denoiser: auto
  - override /encoder: auto

data:
  val_fraction: auto
  trim_idle: true
  hide_object_state: true
policy:
  horizon: auto
  n_obs_steps: auto
  n_action_steps: auto
  encoded_steps: 2
  min_speed: auto
continuity:
  columns: auto
  steps: auto
  settle_steps: auto
  smoothing: auto
transforms:
  ignored: auto
  state_noise: auto
  object: auto
  endings: auto
  angles: auto
  rotations: auto
objectives:
  colours: auto
image:
  shift: auto
  colour_jitter: 0.2
process:
  noise_scale: 0.4  # with none, a policy dawdles wherever the demonstrations pause
optimizer:
  muon_lr: auto
train:
  steps: auto
  batch_size: auto
  noise_draws: auto
  mask_padding: true
eval:
  every: auto
