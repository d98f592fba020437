# @package _global_
image:
  crop: [84, 84]

train:
  steps: 512400  # 3,050 epochs of 168 batches
  batch_size: 64
