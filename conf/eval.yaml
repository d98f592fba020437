checkpoint: null  # a run folder (its newest checkpoint), a checkpoint or a policy folder
compare: null  # another, to roll out on the same seeds
output_dir: null  # null: a new folder under the run's eval/
device: auto

eval:
  episodes: 500
  seed: 100000  # the first test seed. Tune on development seeds, from 200000
  n_envs: 128  # episodes that share a batch
  processes: null  # that run simulators; null: one per core
  videos: 3  # the worst episode, and the first ones

# null keeps what was saved with the policy.
policy:
  n_action_steps: null
process:
  inference_steps: null
  noise_scale: null
  sampler: null
env:
  name: null
  max_steps: null
