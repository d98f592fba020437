name: mlp
width: 128
depth: 4
diffusion_step_embed_dim: 32
horizon: ${policy.horizon}
