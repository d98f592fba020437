# @package _global_
# Reach, push or pick and place, as a sentence says. Needs the `pretrained` extra.
env:
  name: metaworld_text
  task: null  # one of reach-v3, push-v3 and pick-place-v3; null: each in turn
  wrong_sentence: false  # true: each episode gets the sentence of one of the other two
  max_steps: 200

data:
  demos: 60

eval:
  n_envs: 16  # each takes 50 MB
  videos: 0  # drawing is slow without a GPU; eval.py films the finished policy
