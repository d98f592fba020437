# @package _global_
# For Push-T only: the recipe of Chi et al. (2023). It needs a GPU and hours.
defaults:
  - shared/pusht
  - _self_
  - override /denoiser: unet_paper
  - override /encoder: resnet18

transforms: null

data:
  val_fraction: 0.02
  max_train_episodes: 90
  pad_after: 7

image:
  resize: null

policy:
  n_action_steps: 8
  normalize: min_max
  normalize_per_step: false
  obs_mlp: []

train:
  steps: 210000  # 5,000 epochs of 42 batches
  batch_size: 256
  noise_draws: 1
  mask_padding: false

optimizer:
  name: adamw
  lr: 1.0e-4
  betas: [0.95, 0.999]
  weight_decay: 1.0e-6
  warmup_steps: 500
  max_grad_norm: null

checkpoint:
  every: 5000

eval:
  every: 10000
