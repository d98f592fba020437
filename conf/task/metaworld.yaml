# @package _global_
# A simulated arm, from its state.
env:
  name: gymnasium
  id: diffpolicy/MetaWorld-v0
  kwargs:
    task: pick-place-v3  # any of Meta-World's 50
    camera: corner4
    size: 256  # of pictures, in pixels
  max_steps: 500
  success: info/success

data:
  demos: 50

eval:
  n_envs: 16  # each takes 25 MB
  videos: 0  # drawing is slow without a GPU; eval.py films the finished policy
