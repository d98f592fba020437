# Names as in diffusers' DDPMScheduler.
name: diffusion
num_train_timesteps: 100
beta_schedule: squaredcos_cap_v2
prediction_type: v_prediction  # or epsilon, sample
clip_sample: true
clip_sample_range: null  # null: the largest normalised action in the training data
sampler: ddim  # or ddpm, which adds noise at every step
inference_steps: 5
noise_scale: 0.5  # 1 samples the distribution; 0 gives a repeatable central action
