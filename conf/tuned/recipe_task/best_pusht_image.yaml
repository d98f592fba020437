# @package _global_
# Learn to find the block from its recorded keypoints, and act on what is found as the keypoint policy does.
defaults:
  - /task/shared/pusht_no_transforms@_global_  # the order matters, so start afresh
  - /task/shared/pusht_pose_from_keypoints@_global_
  - /task/shared/pusht_block_frame@_global_
  - _self_

locator:
  key: keypoint
  camera: image
  view: [[0, 0], [512, 512]]  # the frame's corners, in the keypoints' units
  every: 16  # one sample in so many brings its frame: seeing costs far more than acting

image:
  history: null

train:
  batch_size: 256
  noise_draws: 1

optimizer:
  lr: 0.004
  muon_lr: 0.03
