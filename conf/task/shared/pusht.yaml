# @package _global_
env:
  name: pusht
  max_steps: 300

data:
  demos: 200
  aliases:
    image: img
    agent_pos: state[:2]

train:
  mask_padding: true  # demonstrations end short of the goal, so do not learn to stop where they did
