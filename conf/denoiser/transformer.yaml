name: transformer
width: 48
depth: 3
heads: 2
diffusion_step_embed_dim: 32
