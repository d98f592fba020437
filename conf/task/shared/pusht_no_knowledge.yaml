# @package _global_
# Undoes all that the Push-T tasks know, for recipe=auto.
transforms: {pose: null, goal: null, mirror: null, frame: null, relative: null}
