# @package _global_
process:
  prediction_type: sample  # a narrow MLP cannot carry the noise from its input to its output, as the other targets ask
