# @package _global_
# Ten of those tasks, to develop on.
defaults:
  - metaworld_mt50
  - _self_

env:
  tasks: mt10
