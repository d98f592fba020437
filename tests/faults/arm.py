"""Recordings like those of a six-joint arm, in degrees at 30 fps, and short ways to run commands on them."""

import re
import shlex

import numpy as np
import pytest

from diffpolicy import UserError
from diffpolicy.cli.main import main
from tests.data import writers
from tests.helpers import TINY, make_trainer

JOINTS = ["pan", "lift", "elbow", "flex", "roll", "gripper"]
STATE = "observation.state"
SMALL = [*TINY, "denoiser.down_dims=[16]", "process=flow", "process.inference_steps=1"]


def arm(count=6, length=60, seed=0, scale=1.0):
    """The state follows the action by two frames."""
    random, time = np.random.default_rng(seed), np.arange(length + 2)[:, None] / 30
    episodes = []
    for _ in range(count):
        path = [10, -20, 30, 5, -8, 20] + 50 * np.sin(random.uniform(2, 4, 6) * time + random.uniform(0, 6, 6))
        episodes.append({"state": scale * path[:-2], "action": scale * path[2:]})
    return episodes


def write_arm(root, episodes, names=JOINTS, fps=30):
    """As LeRobot v2.1, without cameras."""
    for number, episode in enumerate(episodes):
        times = episode.get("times", np.arange(len(episode["action"])) / fps)
        columns = {STATE: episode["state"].tolist(), "action": episode["action"].tolist(), "timestamp": times}
        writers.write_table(root / f"data/chunk-000/episode_{number:06d}.parquet", writers.pa.table(columns))
    (root / "meta").mkdir(exist_ok=True)
    (root / "meta/info.json").write_text("{}")
    features = {key: {"names": names} for key in (STATE, "action")}
    writers.edit_json(root / "meta/info.json", codebase_version="v2.1", fps=fps, features=features)
    return root


def train(path, *overrides, name="run"):
    assert main(["train", "task=custom", f"data.path={path}", f"run_dir={name}", *SMALL, *overrides]) == 0


def refusal(path, *overrides):
    """Of a run that must stop before it trains."""
    with pytest.raises(UserError) as error:
        make_trainer(path, *SMALL, *overrides)
    return str(error.value)


def warnings(capsys):
    """Less the one that any untrained policy gets."""
    lines = capsys.readouterr().out.splitlines()
    return [line for line in lines if line.startswith("Warning") and "holding still" not in line]


def one_with(lines, *words):
    (line,) = [line for line in lines if all(word in line for word in words)]
    return line


def advice(message):
    """The last setting that a message spells out, as a shell would pass it on."""
    return shlex.split(re.findall(r"'data\.\w+=[^']+'|data\.\w+=\w+", message)[-1])
