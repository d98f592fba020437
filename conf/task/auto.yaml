# @package _global_
# Any dataset, with no simulator. This is what data.path alone gives.
