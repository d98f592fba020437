# @package _global_
# Minutes on a CPU: the general defaults and the task as they stand.
