# @package _global_
# All 50 of Meta-World's tasks, from one camera, the hand and a sentence. Needs the `pretrained` extra.
env:
  name: metaworld_tasks
  tasks: mt50  # or mt10, ml45 (all but five), or one task's name
  size: 112  # of pictures, in pixels
  max_steps: 500

data:
  demos: 50  # of each task
  obs_keys: [image, hand, task]

eval:
  n_envs: 16  # each takes 25 MB
  videos: 0  # drawing is slow without a GPU; eval.py films the finished policy
