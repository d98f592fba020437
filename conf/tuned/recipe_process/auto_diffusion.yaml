# @package _global_
process:
  prediction_type: auto
