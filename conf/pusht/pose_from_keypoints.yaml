# @package _global_
transforms:
  pose:
    name: pose_from_points
    key: keypoint
    into: block
    template: [[9.27, 90.02], [-60.99, -1.19], [60.91, -1.39], [-0.27, 25.54], [-14.06, 122.81],
               [39.00, 32.86], [-39.96, 32.73], [-16.82, 62.87], [23.54, -1.70]]
