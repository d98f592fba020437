# @package _global_
# Minutes on a CPU: config.yaml and the task as they stand.
