# @package _global_
defaults:
  - shared/pusht
  - _self_
  - shared/pusht_block_frame

data:
  obs_keys: [state]

transforms:
  pose:
    name: split
    key: state
    into: {agent_pos: 2, block: 3}
