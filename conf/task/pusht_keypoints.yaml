# @package _global_
defaults:
  - shared/pusht
  - shared/pusht_pose_from_keypoints
  - shared/pusht_block_frame
  - _self_

data:
  obs_keys: [keypoint, agent_pos]
