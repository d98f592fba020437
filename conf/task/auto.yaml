# @package _global_
# Any dataset, with settings chosen from it: task=custom recipe=auto.
