# @package _global_
# The setting of the DP3 paper (Ze et al., 2024): one camera and the hand, with no object state and no goal.
defaults:
  - /task/metaworld@_global_
  - _self_

env:
  kwargs:
    camera: dp3
    size: 128
  max_steps: 200
  stop_on_success: false  # so demonstrations last all 200 steps, as the paper's do
  observations:
    hand: hand

data:
  demos: 10
