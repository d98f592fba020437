# @package _global_
# A robosuite task, as the env_args of the robomimic file in data.path say. Observes the objects and the hands.
env:
  name: robomimic
  task: null  # these three come from the file
  version: null
  kwargs: null
  max_steps: null  # null: robomimic's limit for the task
  from_cameras: false
  image_size: null  # [height, width]; null: as recorded, or [84, 84] for frames that are drawn from states
  full_quality: null  # antialiasing and reflections, as robosuite draws; null: only to match recorded frames

eval:
  videos: 1  # drawing is slow without a GPU
