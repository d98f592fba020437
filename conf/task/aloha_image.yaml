# @package _global_
# The same, from the camera above the table. A recording that has no frames gets them by replay.
defaults:
  - aloha
  - _self_

data:
  obs_keys: [top, joints]
