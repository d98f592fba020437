name: flow
inference_steps: 5
noise_scale: 0.5  # 1 samples the distribution; 0 gives a repeatable central action
