# The published architecture at its published size, about 65M parameters.
defaults:
  - unet
  - _self_

down_dims: [256, 512, 1024]
kernel_size: 5
diffusion_step_embed_dim: 256
