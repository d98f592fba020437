# No output step depends on a later input step.
name: causal_unet
down_dims: [32, 64]
kernel_size: 3
diffusion_step_embed_dim: 32
padding_mode: constant  # or replicate
