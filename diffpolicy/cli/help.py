"""What `--help` prints."""

from argparse import ArgumentParser

COMMANDS = {
    "train": ("train", "train or resume; with no arguments, Push-T from built-in demonstrations"),
    "eval": ("train", "score a checkpoint in its simulator or on held-out episodes, or compare two"),
    "improve": ("train", "learn from rollouts and corrections, in a simulator or from a robot"),
    "inspect": ("inspect", "describe a dataset, its problems, and how to train on it"),
    "view": ("data", "scrub through episodes in Rerun, with what a policy looks at and plans"),
    "advise": ("data", "show which demonstrations to record next"),
    "demos": ("data", "record a scripted expert"),
    "download": ("data", "fetch the official Push-T demonstrations"),
    "serve": ("serve", "answer a robot's requests, in openpi's websocket protocol"),
    "export": ("convert", "write a policy as one ONNX graph, or for LeRobot"),
    "import": ("convert", "convert a checkpoint of the original code or of LeRobot"),
    "cache": ("data", "list or clear the decoded frames on disk"),
}
"""Each command's module, which has a function `run_COMMAND`, and its summary."""

_LISTED = "".join(f"  diffpolicy {name:<11}{summary}\n" for name, (_, summary) in COMMANDS.items())
OVERVIEW = f"Train a Diffusion Policy on robot demonstrations.\n\n{_LISTED}\nAdd --help to any of them."

TRAIN = """\
Train a Diffusion Policy. `python train.py` and `diffpolicy train` are the same.

  python train.py                              Push-T from built-in demonstrations, a few minutes
  python train.py data.path=PATH               any dataset; the settings are chosen from it
  python train.py resume=RUN_DIR               continue a run; add train.steps=N to train for longer
  python train.py -m seed=0,1,2                a sweep, here or on Slurm: one job for each combination
  torchrun --nproc-per-node 4 train.py         several GPUs

Choose a part with group=name (the first is the default):
  task       pusht_state, pusht_keypoints, pusht_image, kitchen, aloha, aloha_image, robomimic, robomimic_image,
             auto (no simulator; the default with data.path), so101, so101_state, so101_text,
             metaworld, metaworld_image, metaworld_rgb, metaworld_depth, metaworld_cloud, metaworld_text
             metaworld_mt10, metaworld_mt50
  recipe     auto; for Push-T only: best, few_demos, paper
  denoiser   auto, unet, unet_paper, causal_unet, transformer, mlp
  encoder    auto, causal_video, small_cnn, resnet18, resnet18_pretrained, resnet50_pretrained, dinov2
  process    diffusion, flow
  logger     local, wandb, tensorboard

Change a setting with key=value, for example:
  train.steps=20000  train.batch_size=256  seed=1  device=cpu  run_dir=outputs/first
  'data.obs_keys=[state,wrist]'  'image.resize=[96,128]'  policy.n_action_steps=4  eval.episodes=0

  --cfg              print every setting with its value, and stop
  --config-dir DIR   look for your own YAML files there too, such as DIR/task/my_robot.yaml"""

EVAL = """\
Score a policy in its simulator, or else on held-out episodes. `python eval.py` and `diffpolicy eval` are the same.

  python eval.py checkpoint=RUN_DIR                 the newest checkpoint, on the 500 test episodes
  python eval.py checkpoint=RUN_DIR compare=OTHER   both on the same seeds: is the difference more than noise?
  python eval.py checkpoint=RUN_DIR data.path=PATH  sampled actions against those recorded there

checkpoint and compare take a run folder, a checkpoint or a policy folder. Other settings, for example:
  eval.episodes=100  eval.seed=200000  eval.videos=5  output_dir=DIR  device=cpu
  process.inference_steps=10  process.noise_scale=1  policy.n_action_steps=4
  continuity.steps=0  policy.bounded=false  robot.0.max_step=2
  eval.overlay=true  eval.latency=3  eval.join=blend

  --cfg   print every setting with its value, and stop"""

IMPROVE = """\
Make a policy better than its demonstrations. The result is a new run, and the source stays as it is.

  diffpolicy improve checkpoint=RUN_DIR run_dir=NEW improve.episodes=1000   practise in its simulator
  diffpolicy improve checkpoint=RUN_DIR run_dir=NEW data.path=DIR           a robot's outcomes and corrections
  diffpolicy improve resume=NEW                                             continue after a stop

Record a robot's trials with: diffpolicy serve RUN_DIR --collect --record DIR
Other settings, for example:
  seed=1  device=cpu  eval.episodes=100  env.name=pusht  improve.steps=2000  improve.demonstrations=PATH

  --cfg   print every setting with its value, and stop"""

COMMAND_HELP = {"train": TRAIN, "eval": EVAL, "improve": IMPROVE}


def new_parser(command: str) -> ArgumentParser:
    summary = COMMANDS[command][1]
    return ArgumentParser(f"diffpolicy {command}", description=f"{summary[0].upper()}{summary[1:]}.")
