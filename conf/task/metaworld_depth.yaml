# @package _global_
# Meta-World in the DP3 paper's setting, from depth images.
defaults:
  - shared/metaworld_dp3
  - _self_

env:
  observations:
    depth: depth

data:
  obs_keys: [depth, hand]
