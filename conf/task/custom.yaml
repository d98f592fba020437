# @package _global_
# Any dataset. The defaults in config.yaml assume nothing about the task, so there is nothing to add.
