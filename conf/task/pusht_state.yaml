# @package _global_
# Push-T from the pusher's position and the block's pose.
defaults:
  - shared/pusht
  - _self_

data:
  obs_keys: [state]
