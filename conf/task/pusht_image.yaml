# @package _global_
# Push-T from pixels and the pusher's position.
defaults:
  - shared/pusht
  - _self_

data:
  obs_keys: [image, agent_pos]
