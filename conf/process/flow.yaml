name: flow
inference_steps: 5
noise_scale: 1.0  # 1 samples the distribution; 0 gives a repeatable central action
