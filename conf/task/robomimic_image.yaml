# @package _global_
# The same, from the file's cameras in place of the objects. A file with none gets agentview and the wrists' cameras.
defaults:
  - robomimic
  - _self_

env:
  from_cameras: true
