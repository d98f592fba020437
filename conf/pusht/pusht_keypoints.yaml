# @package _global_
defaults:
  - pose_from_keypoints@_global_
  - block_frame@_global_
