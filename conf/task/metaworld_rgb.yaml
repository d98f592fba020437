# @package _global_
# Meta-World in the DP3 paper's setting, from colour images.
defaults:
  - shared/metaworld_dp3
  - _self_

env:
  observations:
    image: render

data:
  obs_keys: [image, hand]
