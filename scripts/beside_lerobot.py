"""Success against minutes of training, for diffpolicy and for LeRobot's ACT and Diffusion Policy.

    pip install 'lerobot[dataset,training,diffusion]' '.[aloha]'   # in an environment for LeRobot, on Python 3.12
    python scripts/beside_lerobot.py RECORDING
    python scripts/beside_lerobot.py RECORDING diffusion --episodes 10 --checkpoints 1

RECORDING has ALOHA's cube transfer with the cube's poses, from which the frames are drawn. Each trainer runs as its
own command with one thread, and its minutes are that command's processor time, so that each core can take a
contestant. Finished contestants are kept.
"""

import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lerobot.configs import PreTrainedConfig
from lerobot.datasets import LeRobotDataset
from lerobot.policies import get_policy_class, make_pre_post_processors
from matplotlib.figure import Figure

import diffpolicy
from diffpolicy.data.formats import open_source
from diffpolicy.envs.aloha.env import IMAGE_SIZE, Aloha
from diffpolicy.envs.aloha.replay import PUBLISHED_SIZE, AlohaReplay
from diffpolicy.envs.demos import FIRST_TEST_SEED
from diffpolicy.utils.console import progress
from diffpolicy.utils.files import read_json, staged, write_json

ROOT = Path(__file__).parents[1]
JOINTS, CAMERA, REPO = "observation.state", "observation.images.top", "local/aloha"
OUR_SHARES = (1 / 60, 1 / 24, 1 / 12)  # of LeRobot's time. Each is a run of its own, since the rates decay to its end
PEERS = {
    "act": (PUBLISHED_SIZE, "--policy.type=act"),
    "diffusion": (PUBLISHED_SIZE, "--policy.type=diffusion"),
    "act_small": (
        IMAGE_SIZE,
        "--policy.type=act --policy.dim_model=256 --policy.dim_feedforward=1024 --policy.n_encoder_layers=2 "
        "--policy.n_vae_encoder_layers=2 --policy.optimizer_lr=1e-4",
    ),
    "diffusion_small": (
        IMAGE_SIZE,
        "--policy.type=diffusion --policy.down_dims=[64,128,256] --policy.noise_scheduler_type=DDIM "
        "--policy.num_inference_steps=10 --policy.optimizer_lr=5e-4 --batch_size=16",
    ),
}
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
Point = dict[str, float]


def lerobot_dataset(options: Namespace, size: tuple[int, int]) -> Path:
    """Video at the published size, as LeRobot's users have it. Small frames load faster as images, and lose nothing."""
    if (root := options.output / f"dataset_{size[0]}x{size[1]}").exists():
        return root
    replay = AlohaReplay({"name": "aloha", "task": "transfer_cube", "image_size": size, "shadows": False})
    source, is_video = replay.fit(open_source(options.recording)), size == PUBLISHED_SIZE
    vector = {"dtype": "float32", "shape": (Aloha.action_dim,), "names": None}
    frames = {"dtype": "video" if is_video else "image", "shape": (*size, 3), "names": ["height", "width", "channels"]}
    with staged(root) as folder, progress(f"Drawing {root.name}", len(source.episode_lengths)) as advance:
        dataset = LeRobotDataset.create(REPO, Aloha.fps, {JOINTS: vector, "action": vector, CAMERA: frames}, folder)
        for episode in range(len(source.episode_lengths)):
            inputs = replay.inputs(source, episode)
            for _, action in zip(replay.steps(inputs), inputs["actions"].astype(np.float32), strict=True):
                dataset.add_frame(replay.player.observe([JOINTS, CAMERA]) | {"action": action, "task": "transfer"})
            dataset.save_episode()
            advance()
        dataset.finalize()
    return root


def run(log: Path, *arguments: str) -> Point:
    """Runs Python on one thread, and returns its processor time and peak memory."""
    print(*arguments, f"> {log}", flush=True)
    with log.open("w") as file:
        process = subprocess.Popen([sys.executable, *arguments], stdout=file, stderr=file, env=os.environ | ONE_THREAD)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"That failed. See {log}.")
    return {"minutes": (usage.ru_utime + usage.ru_stime) / 60, "gigabytes": usage.ru_maxrss * 1024 / 1e9}


def chunk_ms(reset: Callable[[], object], act: Callable[[], object]) -> float:
    """The first action after a reset needs a whole chunk."""
    seconds = []
    for _ in range(3):
        reset()
        started = time.perf_counter()
        act()
        seconds.append(time.perf_counter() - started)
    return 1e3 * statistics.median(seconds)


def ours(options: Namespace, folder: Path) -> Iterator[Point]:
    data = "task=aloha", f"data.path={lerobot_dataset(options, IMAGE_SIZE)}", "env.shadows=false"
    for share in OUR_SHARES:
        minutes = share * options.minutes
        run_dir, log = folder / f"{minutes:.2g}_minutes", folder / f"{minutes:.2g}_minutes.log"
        settings = f"train.minutes={minutes}", f"run_dir={run_dir}", f"data.cache_dir={run_dir}_cache"
        point = run(log, str(ROOT / "train.py"), *data, *settings, "eval.episodes=0", "device=cpu")
        scoring = f"eval.seed={FIRST_TEST_SEED}", f"eval.episodes={options.episodes}", "eval.videos=0"
        run(run_dir / "eval.log", str(ROOT / "eval.py"), f"checkpoint={run_dir}", *scoring, f"output_dir={run_dir}")
        successes = [episode["success"] for episode in read_json(run_dir / "results.json")["episodes"]]
        yield point | {"success": statistics.mean(successes), "chunk_ms": our_chunk_ms(run_dir)}


def our_chunk_ms(run_dir: Path) -> float:
    agent = diffpolicy.load(run_dir, device="cpu").agent(seed=0)
    with closing(Aloha()) as env:
        env.reset(0)
        observation = env.observe([JOINTS, CAMERA])
    return chunk_ms(agent.reset, lambda: agent.act(observation))


def theirs(options: Namespace, folder: Path) -> Iterator[Point]:
    size, settings = PEERS[folder.name]
    train = ["-m", "lerobot.scripts.lerobot_train", *settings.split(), "--policy.device=cpu", "--num_workers=0"]
    train += [f"--dataset.repo_id={REPO}", f"--dataset.root={lerobot_dataset(options, size)}"]
    train += ["--policy.push_to_hub=false", "--trackio.enable=false", f"--output_dir={folder / 'run'}"]
    # A trial finds how many steps fit, so that a learning rate's schedule ends with the time.
    run(trial := folder / "trial.log", *train, "--steps=12", "--log_freq=6", "--save_checkpoint=false")
    step_seconds = float(re.findall(r"step_s:([\d.]+)", trial.read_text())[-1])
    between = max(1, round(60 * options.minutes / step_seconds / options.checkpoints))
    whole = run(folder / "train.log", *train, f"--steps={between * options.checkpoints}", f"--save_freq={between}")
    for number, checkpoint in enumerate(sorted(folder.glob("run/checkpoints/[0-9]*/pretrained_model")), 1):
        minutes = whole["minutes"] * number / options.checkpoints
        yield whole | {"minutes": minutes} | roll_out_theirs(checkpoint, size, options.episodes)


@torch.inference_mode()
def roll_out_theirs(checkpoint: Path, size: tuple[int, int], episodes: int) -> Point:
    """As `lerobot-eval` does, all episodes side by side, but drawing only the frames that a chunk is planned from."""
    config = PreTrainedConfig.from_pretrained(checkpoint)
    policy = get_policy_class(config.type).from_pretrained(checkpoint).eval()
    before, after = make_pre_post_processors(config, str(checkpoint))
    torch.manual_seed(0)

    def act(joints: np.ndarray, frames: np.ndarray) -> np.ndarray:
        """(N,14) and (N,H,W,3) -> (N,14)."""
        batch = {JOINTS: torch.from_numpy(joints), CAMERA: torch.from_numpy(frames).permute(0, 3, 1, 2) / 255}
        return after(policy.select_action(before(batch))).numpy()

    with ExitStack() as stack:
        envs = [stack.enter_context(closing(Aloha(image_size=size))) for _ in range(episodes)]
        advance = stack.enter_context(progress(f"Rolling out step {checkpoint.parent.name}", envs[0].max_steps))
        for seed, env in enumerate(envs, FIRST_TEST_SEED):
            env.reset(seed)
        succeeded = np.zeros(episodes, bool)
        for step in range(envs[0].max_steps):
            if -step % config.n_action_steps < config.n_obs_steps:
                frames = np.stack([env.observe([CAMERA])[CAMERA] for env in envs])
            joints = np.stack([env.observe([JOINTS])[JOINTS] for env in envs])
            succeeded |= [env.step(action).success for env, action in zip(envs, act(joints, frames), strict=True)]
            advance()
    return {"success": succeeded.mean(), "chunk_ms": chunk_ms(policy.reset, lambda: act(joints[:1], frames[:1]))}


def report(output: Path) -> None:
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    print("| | Minutes | Success | Episodes | Chunk, ms | Peak memory, GB |\n| --- | --- | --- | --- | --- | --- |")
    for file in sorted(output.glob("*/points.json")):
        result: dict[str, Any] = read_json(file)
        name, points = file.parent.name, result["points"]
        axes.plot([each["minutes"] for each in points], [100 * each["success"] for each in points], "o-", label=name)
        for each in points:
            cells = "{minutes:.1f} | {success:.0%} | {} | {chunk_ms:,.0f} | {gigabytes:.1f}"
            print(f"| {name} | {cells.format(result['episodes'], **each)} |")
    axes.set(xlabel="Minutes of training", ylabel="Success, %", ylim=(-3, 103))
    axes.legend()
    figure.savefig(output / "success.png", dpi=120)
    print(f"\nThe plot is {output / 'success.png'}")


def main() -> None:
    contestants = ["diffpolicy", *PEERS]
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("recording", type=Path)
    parser.add_argument("contestants", nargs="*", choices=contestants, help="default: all")
    parser.add_argument("--minutes", type=float, default=60, help="for each of LeRobot's; we get up to a twelfth")
    parser.add_argument("--checkpoints", type=int, default=4, help="of each of LeRobot's, evenly spaced")
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--output", type=Path, default=Path("outputs/beside_lerobot"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in options.contestants or contestants:
        if not ((folder := options.output / name) / "points.json").exists():
            shutil.rmtree(folder, ignore_errors=True)  # a run that was stopped cannot be timed
            folder.mkdir(parents=True)
            points = list((theirs if name in PEERS else ours)(options, folder))
            write_json(folder / "points.json", {"episodes": options.episodes, "points": points})
    report(options.output)


if __name__ == "__main__":
    main()
