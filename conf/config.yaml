# The general defaults, which task=custom gets. Each group below may override them, in this order.
defaults:
  - _self_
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

run_dir: null  # null: a new folder under outputs/
init_from: null  # a policy to fine-tune: its design and weights start this run
seed: 0  # of the weights, the order of the data and the noise
device: auto  # the best one present; or cpu, cuda, cuda:1, mps
env: null  # the simulator for rollouts, if the task has one
locator: null  # find labelled points in a camera, and act on them; see docs/cameras.md
transforms: {}  # label: {name: ..., settings}, applied in order; null drops one

data:
  path: null  # a dataset in any supported format: a folder, a file, or hf://owner/name
  more_paths: []  # further datasets with the same keys
  weights: null  # each dataset's share of the samples, path first; null: by size
  stride: 1  # use every Nth frame; the robot then runs at 1/N of the recorded rate
  train_mask: null  # a named set of episodes that the dataset defines, such as robomimic's train
  val_mask: null  # likewise, to validate on; null: draw val_fraction
  demos: null  # without a path: how many built-in Push-T demonstrations to record
  obs_keys: null  # null: every key that an encoder reads, less bookkeeping and copies of the action
  action_keys: null  # null: action. Several are joined in order
  aliases: {}  # further names for keys or their columns, such as agent_pos: state[:2]
  episodes: null  # null: all. Or a list of episode numbers, or N for the first N
  val_fraction: 0.02  # the share of episodes held out; at least one, unless this is 0
  max_train_episodes: null  # train on a fixed random draw of this many
  pad_after: null  # how far a window may run past its episode; null: until every frame has been observed
  cache_dir: data/cache  # for cameras too large for memory; null reads frames from the dataset each time
  workers: 0  # threads that read batches ahead

policy:
  horizon: 16  # actions predicted, from the oldest observation on
  n_obs_steps: 2  # observations that a chunk is planned from
  n_action_steps: 8  # actions returned, from the newest observation on
  normalize: mean_std  # or min_max, or quantile (1st to 99th percentile)
  normalize_per_step: true  # separate statistics for each step of the horizon
  obs_mlp: [128, 128, 96]  # layers between the observation and the denoiser; [] for none

image:
  resize: auto  # [H, W], applied first; null: none; auto: shrink large frames to what the device can afford
  letterbox: false  # resize by keeping the aspect ratio and padding
  crop: null  # [H, W]: at random in training, central otherwise
  shift: 0  # training shifts each image by up to this many pixels
  colour_jitter: 0.0  # training changes brightness, contrast and saturation by up to this share
  history: null  # how many of the newest frames the encoder sees; null: n_obs_steps
  shared_encoder: false  # one encoder for all cameras

cloud:  # point clouds
  points: 256  # how many of each cloud's points the encoder sees
  extra_columns: false  # use what follows x, y and z too, such as colour
  channels: [32, 64, 128]  # the layers that every point goes through
  features: 64  # what a cloud adds to the condition

text:  # the task's wording
  model: sentence-transformers/all-MiniLM-L6-v2  # a frozen sentence encoder: a hub name or a folder

auxiliary:  # labels that only the dataset has
  keys: []  # vectors that the camera and point-cloud encoders must also predict
  weight: 1.0  # of that loss, beside the actions'

train:
  steps: 3500  # optimiser steps in all
  batch_size: auto  # samples per step, over all processes; auto: 256, or with cameras or clouds 32 (64 on a GPU)
  accumulation: 1  # pieces that each process cuts its share of a batch into, to save memory
  noise_draws: auto  # noise levels per sample, which spread the cost of encoding; auto: 1, or 4 with cameras or clouds
  mask_padding: false  # leave actions padded past an episode's ends out of the loss
  precision: auto  # or fp32, bf16, fp16. auto is the fastest that the hardware has
  compile: false  # torch.compile the networks; for long runs on a GPU
  log_every: 50  # steps
  stop_at: null  # stop after this step with a checkpoint; resume forgets it

optimizer:
  name: muon  # Muon on inner layers and AdamW on the rest; or adamw
  lr: 0.004  # AdamW's
  muon_lr: 0.03  # Muon's
  pretrained_lr: 1.0e-5  # AdamW's, for a pretrained backbone that is not frozen
  betas: [0.9, 0.99]  # AdamW's
  weight_decay: 0.01  # decoupled, in both optimisers
  warmup_steps: 100  # then a cosine to zero at train.steps
  max_grad_norm: 1.0  # null: no clipping

ema:  # the moving average of the weights, which is what gets saved as the policy
  power: 0.75  # decay = min(max_decay, 1 - step ** -power)
  max_decay: 0.9999  # the most that the decay reaches

checkpoint:
  every: 1000  # steps. Evaluated steps and the last one are saved too
  keep_last: 2  # newest checkpoints to keep
  keep_best: 1  # by rollout score, or else by the offline action error

eval:  # validation loss and rollouts during training
  every: 1000  # steps; 0: only after the last
  episodes: 50  # 0 turns rollouts off
  seed: 200000  # the first development seed. Test seeds start at 100000
  n_envs: 64  # episodes that share a batch
  processes: null  # that run simulators; null: one per core
  videos: 2  # the worst episode, and the first ones
  overlay: false  # draw the action chunk and the encoder's keypoints on them
