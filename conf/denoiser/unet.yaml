# The published architecture, at a size that suits a CPU. The class's own defaults are the paper's.
name: unet
down_dims: auto  # each level's width; auto: [32, 64], and wider for actions of over 21 columns
kernel_size: 3
diffusion_step_embed_dim: 32
