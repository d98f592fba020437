# @package _global_
env:
  name: pusht
  max_steps: 300

data:
  demos: 200
  aliases:
    image: img
    agent_pos: state[:2]

process:
  inference_steps: 3
  noise_scale: 0.0
