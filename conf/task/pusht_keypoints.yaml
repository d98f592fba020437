# @package _global_
# Push-T from the block's keypoints and the pusher's position.
defaults:
  - shared/pusht
  - _self_

data:
  obs_keys: [keypoint, agent_pos]
