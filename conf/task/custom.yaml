# @package _global_
# Any dataset: the defaults of config.yaml, which assume nothing about the task.
