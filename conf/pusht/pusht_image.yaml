# @package _global_
# Learn to find the block from its recorded keypoints, and act on what is found as the keypoint policy does.
defaults:
  - pusht_keypoints@_global_
  - _self_

locator:
  key: keypoint
  camera: image
  view: [[0, 0], [512, 512]]  # the frame's corners, in the keypoints' units
  every: 16  # one sample in so many brings its frame: seeing costs far more than acting

train:
  batch_size: 256
  noise_draws: 1
