# @package _global_
# Meta-World in the DP3 paper's setting, from point clouds.
defaults:
  - shared/metaworld_dp3
  - _self_

env:
  observations:
    point_cloud: point_cloud

data:
  obs_keys: [point_cloud, hand]
