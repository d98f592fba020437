# @package _global_
defaults:
  - shared/pusht
  - _self_
  - shared/pusht_block_frame

data:
  obs_keys: [keypoint, agent_pos]

transforms:
  pose:
    name: pose_from_points
    key: keypoint
    into: block
    template: [[9.27, 90.02], [-60.99, -1.19], [60.91, -1.39], [-0.27, 25.54], [-14.06, 122.81],
               [39.00, 32.86], [-39.96, 32.73], [-16.82, 62.87], [23.54, -1.70]]
