# @package _global_
# The same arm, from its joints and the cubes' poses.
defaults:
  - so101
  - _self_

data:
  obs_keys: [observation.state, observation.environment_state]
