# @package _global_
# The defaults: each `auto` is chosen from the data by a rule in diffpolicy/recipe/, and printed with its reason.
