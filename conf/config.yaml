# The general defaults stand beside their types, in diffpolicy/config/. Each group may override them, in this order.
defaults:
  - _self_
  - diffpolicy_base
  - denoiser: unet
  - encoder: causal_video
  - process: diffusion
  - logger: local
  - task: pusht_state
  - recipe: default
  - optional tuned/task_encoder: ${task}_${encoder}
  - optional tuned/recipe_task: ${recipe}_${task}
  - optional tuned/recipe_process: ${recipe}_${process}
  - optional tuned/task_denoiser: ${task}_${denoiser}
