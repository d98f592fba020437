# @package _global_
# The same arm puts the cube that a sentence names into the tray. Needs the `pretrained` extra.
defaults:
  - so101
  - _self_

env:
  task: colours
  wrong_sentence: false  # true: each episode gets the sentence of one of the other two cubes
  reworded: false  # true: in words that no demonstration has

data:
  demos: 150  # 50 of each cube
  obs_keys: [observation.images.front, observation.images.wrist, observation.state, task]
