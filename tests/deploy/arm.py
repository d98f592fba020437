"""A three-joint arm in degrees at 30 Hz, with two cameras, and its recordings."""

import numpy as np

from diffpolicy.data.io.recorder import Recorder
from tests.helpers import make_policy

JOINTS = ["shoulder.pos", "elbow.pos", "wrist.pos"]
HOME = np.float32([-60, 40, 120])
SIZE = (36, 48)
SMALL = [
    "denoiser=unet",
    "denoiser.down_dims=[8,16]",
    "process.inference_steps=2",
    "encoder=small_cnn",
    "image.resize=[18,24]",
]


def follow(state, command):
    return state + 0.4 * (command - state)


def demonstration(seed, steps=90):
    """States and commands."""
    random = np.random.default_rng(seed)
    periods, sizes = random.uniform(9, 15, 3), random.uniform(15, 30, 3)
    commands = (HOME + sizes * np.sin(np.arange(steps)[:, None] / periods)).astype(np.float32)
    states = [HOME]
    for command in commands[:-1]:
        states.append(follow(states[-1], command))
    return np.array(states), commands


def views(state):
    """Each camera has its own coloured background, and a mark that moves with a joint."""
    frames = {}
    for number, key in enumerate(("images.top", "images.side")):
        tiles = np.random.default_rng(number).integers(256, size=(6, 8, 3), dtype=np.uint8)
        frames[key] = frame = tiles.repeat(6, 0).repeat(6, 1)
        place = int(np.clip(22 + (state - HOME)[number] / 2, 0, 44))
        frame[16:20, place : place + 4] = int(10 * state.sum()) % 256
    return frames


def observations(seed, steps=90):
    return [{"state": state, **views(state)} for state in demonstration(seed, steps)[0]]


def record(folder, episodes=5, fps=30):
    recorder = Recorder(folder, fps, {"state": JOINTS, "action": JOINTS})
    for seed in range(episodes):
        actions = demonstration(seed)[1]
        recorder.add([seen | {"action": action} for seen, action in zip(observations(seed), actions, strict=True)])
    recorder.close()
    return folder


def policy_for(path, *overrides, cameras=False):
    """Untrained, with its normalisers fitted and its alerts calibrated."""
    keys = [] if cameras else ["data.obs_keys=[state]"]
    return make_policy(path, *SMALL, "data.val_fraction=0", *keys, *overrides)
