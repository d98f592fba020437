# @package _global_
# A simulated SO-101, from two cameras and its joints. Its demonstrations are scripted.
env:
  name: so101
  task: tray  # or stack; task=so101_text has colours
  max_steps: 600
  height: 96  # of each camera's frames
  width: 128
  # Changes to the scene, for eval.py. Demonstrations never have them.
  light: false
  knocked_camera: false
  clutter: false
  grey_table: false
  moved_cube: false

data:
  demos: 50
  obs_keys: [observation.images.front, observation.images.wrist, observation.state]
