# @package _global_
process:
  prediction_type: epsilon
  clip_sample_range: 1.0
  sampler: ddpm
  inference_steps: 100
  noise_scale: 1.0
