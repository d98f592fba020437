# @package _global_
# Any dataset: the general defaults, which assume nothing about the task.
