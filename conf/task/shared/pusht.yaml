# @package _global_
env:
  name: pusht
  max_steps: 300

data:
  demos: 200
  fps: 10
  aliases:
    image: img
    agent_pos: state[:2]
