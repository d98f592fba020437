# @package _global_
transforms: null
