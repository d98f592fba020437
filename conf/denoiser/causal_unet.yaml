# No output step depends on a later input step.
name: causal_unet
down_dims: auto  # as in unet
kernel_size: 3
diffusion_step_embed_dim: 32
