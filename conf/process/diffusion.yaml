name: diffusion
