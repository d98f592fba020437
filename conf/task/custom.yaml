# @package _global_
# Another name for auto.
