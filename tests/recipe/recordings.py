"""Generated recordings whose structure is known, and the settings that are chosen for them."""

import numpy as np

from diffpolicy.config.compose import Overrides
from diffpolicy.training.build import build_trainer
from diffpolicy.training.distributed import Distributed
from diffpolicy.training.run_config import new_config

ARM_ORDER = [3, 0, 4, 1]
"""The state column that each of an arm's first four actions drives."""


def smooth_path(random, frames, columns):
    """From rest at zero to rest elsewhere."""
    share = np.linspace(0, 1, frames)[:, None]
    waves = sum(random.normal(size=columns) * (1 - np.cos(np.pi * k * share)) / k for k in (1, 2, 3))
    return 0.3 * waves + (1 - np.cos(np.pi * share))


def following(targets, rate=0.4):
    positions = [targets[0]]
    for target in targets[:-1]:
        positions.append(positions[-1] + rate * (target - positions[-1]))
    return np.stack(positions)


def arm_episodes(count=8, frames=90, wait=0, seed=0):
    """Four position targets in degrees and a gripper. The state has another order, and a column of noise."""
    random, episodes = np.random.default_rng(seed), []
    for _ in range(count):
        path = 30 * smooth_path(random, frames, 4) + 0.2 * random.normal(size=(frames, 4))  # a hand trembles
        targets = np.concatenate([path[[0] * wait], path, path[[-1] * wait]])
        state = np.zeros((len(targets), 5))
        state[:, ARM_ORDER], state[:, 2] = following(targets), random.normal(size=len(targets))
        gripper = np.arange(len(targets)) > wait + frames // 2
        episodes.append({"state": state, "action": np.column_stack([targets, gripper])})
    return episodes


def velocity_episodes(count=8, frames=60):
    random = np.random.default_rng(0)
    paths = [smooth_path(random, frames + 1, 3) for _ in range(count)]
    return [{"state": path[:-1], "action": 20 * np.diff(path, axis=0)} for path in paths]


def disguised(episodes, seed, shifts=True, scales=None):
    """With other keys, and the columns shuffled, shifted, rescaled and mirrored. Also each new column's old place."""
    random, orders, result = np.random.default_rng(seed), {}, [{} for _ in episodes]
    for key, name in (("state", "sensors"), ("action", "action")):
        width = episodes[0][key].shape[1]
        orders[key] = order = random.permutation(width)
        gain = random.choice([-1, 1], width) * 10 ** random.uniform(-2, 2, width)
        gain = random.choice(scales, width) if scales else gain
        shift = random.normal(size=width) * episodes[0][key].std(0)[order] * shifts
        for old, new in zip(episodes, result, strict=True):
            new[name] = (old[key][:, order] + shift) * gain
    return result, orders


def auto_trainer(episodes, **settings):
    values = {"task": "auto", "device": "cpu"} | {key.replace("__", "."): value for key, value in settings.items()}
    return build_trainer(new_config(Overrides.from_dict(values)), Distributed(), episodes)[0]


def transforms_of(trainer):
    return {each["name"]: each for each in trainer.config.transforms.values() if each}
