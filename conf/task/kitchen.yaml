# @package _global_
# Franka Kitchen, from the positions of the arm and the objects. Needs data.path.
env:
  name: kitchen
  max_steps: 280
  displacement: 0.0  # of each arm joint at the start, at most, in radians

data:
  fps: 12.5
  obs_keys: [state]
  aliases:
    state: observation[:9]+observation[18:39]  # in Minari's datasets

eval:
  videos: 0  # drawing is slow without a GPU; eval.py films the finished policy
