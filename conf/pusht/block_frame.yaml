# @package _global_
# What we know of Push-T, given the pusher's position `agent_pos` and the block's pose `block`.
process:
  noise_scale: 0.0  # with this much help, the central action is the most precise

transforms:
  goal:
    name: goal
    key: block
    into: goal
    value: [256, 256, 0.7853982]
    hindsight: true
  mirror:
    name: mirror
    through: [256, 256]
    line_degrees: 135
    body_degrees: 90
    points: [agent_pos]
    poses: [block, goal]
  standstill: null  # keeps a place before the frame for recipe=few_demos
  frame:
    name: planar_frame
    origin: block
    points: [agent_pos]
    poses: [goal]
    fine_length: 8
    fine_angle: 0.1
    keep_world: true
  relative:
    name: relative_actions
    anchor: agent_pos
