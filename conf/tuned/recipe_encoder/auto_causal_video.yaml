# @package _global_
encoder:
  scale: 6.0
