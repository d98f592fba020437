# @package _global_
defaults:
  - /task/shared/pusht_no_knowledge@_global_
