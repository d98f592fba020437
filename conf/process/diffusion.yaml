name: diffusion
prediction_type: auto
