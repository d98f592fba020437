# @package _global_
# The same arm, from one camera and its hand's position and opening.
defaults:
  - metaworld
  - _self_

env:
  kwargs:
    size: 96
  observations:
    image: render
    agent_pos: state[:4]

data:
  obs_keys: [image, agent_pos]
  aliases:
    agent_pos: state[:4]
