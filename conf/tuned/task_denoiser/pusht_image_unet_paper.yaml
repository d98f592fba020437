# @package _global_
denoiser:
  down_dims: [512, 1024, 2048]
  diffusion_step_embed_dim: 128
