# The general defaults, which task=custom gets. Each group below may override them, in this order.
defaults:
  - _self_
  - denoiser: unet
  - encoder: small_cnn
  - process: diffusion
  - logger: local
  - task: pusht_state
  - recipe: default
  - optional tuned/task_encoder: ${task}_${encoder}
  - optional tuned/recipe_task: ${recipe}_${task}
  - optional tuned/recipe_process: ${recipe}_${process}
  - optional tuned/task_denoiser: ${task}_${denoiser}

run_dir: null  # null: a new folder under outputs/
seed: 0
device: auto  # the best one present; or cpu, cuda, cuda:1, mps
env: null  # the simulator for rollouts, if the task has one
transforms: {}  # label: {name: ..., settings}, applied in order; null drops one

data:
  path: null  # a dataset in any supported format: a folder, a file, or hf://owner/name
  more_paths: []  # further datasets with the same keys
  weights: null  # each dataset's share of the samples, path first; null: by size
  stride: 1  # use every Nth frame; the robot then runs at 1/N of the recorded rate
  train_mask: null  # a named set of episodes that the dataset defines, such as robomimic's train
  val_mask: null  # likewise, to validate on; null: draw val_fraction
  demos: null  # without a path: how many built-in Push-T demonstrations to record
  obs_keys: null  # null: every vector and camera, less bookkeeping and copies of the action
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
  n_obs_steps: 2
  n_action_steps: 8  # actions returned, from the newest observation on
  normalize: mean_std  # or min_max
  normalize_per_step: true  # separate statistics for each step of the horizon
  obs_mlp: [128, 128, 96]  # layers between the observation and the denoiser; [] for none

image:
  resize: null  # [H, W], applied first
  letterbox: false  # resize by keeping the aspect ratio and padding
  crop: null  # [H, W]: at random in training, central otherwise
  shift: 0  # training shifts each image by up to this many pixels
  history: null  # how many of the newest frames the encoder sees; null: n_obs_steps
  shared_encoder: false  # one encoder for all cameras

train:
  steps: 3500
  batch_size: 256  # samples per step, over all processes
  accumulation: 1  # pieces that each process cuts its share of a batch into, to save memory
  noise_draws: 1  # noise levels per sample; more spreads the cost of encoding images
  mask_padding: false  # leave actions padded past an episode's ends out of the loss
  precision: auto  # or fp32, bf16, fp16. auto is the fastest that the hardware has
  compile: false  # torch.compile the networks; for long runs on a GPU
  log_every: 50
  stop_at: null  # stop after this step with a checkpoint; resume forgets it

optimizer:
  name: muon  # Muon on inner layers and AdamW on the rest; or adamw
  lr: 0.004  # AdamW's
  muon_lr: 0.03
  betas: [0.9, 0.99]
  weight_decay: 0.01
  warmup_steps: 100  # then a cosine to zero at train.steps
  max_grad_norm: 1.0

ema:  # decay = min(max_decay, 1 - step ** -power)
  power: 0.75
  max_decay: 0.9999

checkpoint:
  every: 1000  # steps. Evaluated steps and the last one are saved too
  keep_last: 2
  keep_best: 1  # by rollout score, or else by validation loss

eval:  # validation loss and rollouts during training
  every: 1000  # steps; 0: only after the last
  episodes: 50  # 0 turns rollouts off
  seed: 200000  # the first development seed. Test seeds start at 100000
  n_envs: 64  # episodes that share a batch
  processes: null  # that run simulators; null: one per core
  videos: 2  # the worst episode, and the first ones
