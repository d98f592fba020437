# @package _global_
image:
  history: 1  # the block stops when let go, so an older frame costs time and tells nothing
