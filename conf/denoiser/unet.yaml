# The published architecture, at a size that suits a CPU.
name: unet
down_dims: auto  # each level's width; auto: [32, 64], and wider for actions of over 21 columns
kernel_size: 3
n_groups: 8
diffusion_step_embed_dim: 32
padding_mode: constant  # or replicate, reflect, symmetric, circular
