# @package _global_
denoiser:
  down_dims: [512, 1024, 2048]
  diffusion_step_embed_dim: 128

image:
  crop: [84, 84]

train:
  steps: 512400  # 3,050 epochs of 168 batches
  batch_size: 64
