# @package _global_
# The simulated ALOHA. Needs data.path. Observes the joints, and the recording's camera or else the objects' poses.
env:
  name: aloha
  task: null  # transfer_cube or insertion; null: as the data says
  image_size: null  # [height, width]; null: as recorded, or [96, 128] for frames that are drawn by replay
  shadows: null  # and antialiasing, as gym-aloha draws; null: only to match recorded frames
  max_steps: 400

eval:
  videos: 1  # drawing is slow without a GPU
