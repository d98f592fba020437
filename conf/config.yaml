# The defaults stand beside their types, in diffpolicy/config/. Each group may override them, in this order.
defaults:
  - _self_
  - diffpolicy_base
  - denoiser: auto
  - encoder: auto
  - process: diffusion
  - logger: local
  - task: pusht_state  # with data.path: auto, unless the data is Push-T's
  - optional pusht: null  # what we know of Push-T, which only its presets ask for
  - recipe: auto
  - optional tuned/recipe_task: ${recipe}_${task}
  - optional tuned/recipe_process: ${recipe}_${process}
  - optional tuned/task_denoiser: ${task}_${denoiser}
