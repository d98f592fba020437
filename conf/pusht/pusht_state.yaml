# @package _global_
defaults:
  - _self_
  - block_frame@_global_

transforms:
  pose:
    name: split
    key: state
    into: {agent_pos: 2, block: 3}
