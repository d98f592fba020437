checkpoint: null  # a run folder (its newest checkpoint), a checkpoint or a policy folder
compare: null  # another, to roll out on the same seeds
output_dir: null  # null: a new folder under the run's eval/
device: auto  # the best one present; or cpu, cuda, cuda:1, mps

eval:
  episodes: 500  # one per seed
  seed: 100000  # the first test seed. Tune on development seeds, from 200000
  n_envs: 128  # episodes that share a batch
  processes: null  # that run simulators; null: one per core
  videos: 3  # the worst episode, and the first ones
  overlay: false  # draw the action chunk and the encoder's keypoints on them
  latency: 0  # steps that pass while a chunk is computed
  join: null  # how chunks meet: plain, blend or rtc; null: rtc if there is latency, else plain

data:  # score against recorded actions instead; a run without a simulator does so on its held-out episodes
  path: null  # another dataset
  action_keys: null  # null: as in the run, or detected
  episodes: null  # null: all of it. Or a list of episode numbers, or N for the first N
  stride: null  # null: as in the run, or 1
  aliases: null  # null: as in the run. Or the policy's key: this dataset's, such as {state: obs/qpos}

policy:
  n_action_steps: null  # null: as saved with the policy
process:
  inference_steps: null  # null: as saved with the policy
  noise_scale: null  # null: as saved with the policy
  sampler: null  # null: as saved with the policy
env:
  name: null  # null: as saved with the policy
  max_steps: null  # null: as saved with the policy
