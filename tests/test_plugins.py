"""Other packages' components and formats, found through entry points in a fresh process."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import diffpolicy
from tests.helpers import ROOT, TINY
from tests.test_docs import PAGES, blocks


def install(name, source, group):
    """As pip would, into the folder `site`."""
    info = Path(f"site/{name}-1.0.dist-info")
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[{group}]\n{name} = {name}\n")
    Path(f"site/{name}.py").write_text(source)


def python(*arguments):
    paths = os.pathsep.join(map(str, [Path("site").absolute(), ROOT, ROOT / "client"]))
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": paths})
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_documented_format_and_denoiser_train_from_another_package():
    reader, denoiser, *_ = blocks(ROOT / "docs/extending.md", "python")
    install("own_format", reader, "diffpolicy.formats")
    install("own_denoiser", denoiser, "diffpolicy.plugins")
    Path("arm").mkdir()
    for number, values in enumerate(np.random.default_rng(0).normal(size=(3, 9, 5))):
        header = "state.0,state.1,state.2,action.0,action.1"
        np.savetxt(f"arm/episode_{number}.csv", values, delimiter=",", header=header, comments="")
    python(ROOT / "train.py", "task=custom", "data.path=arm", "run_dir=run", "denoiser=linear", *TINY)
    config = json.loads(Path("run/checkpoints/step_00000002/policy/config.json").read_text())
    assert config["denoiser"] == {"name": "linear", "bias": True}
    assert (config["observations"], config["action_dim"]) == ({"state": {"name": "vector", "shape": [3]}}, 2)


RELEASED_FORMAT = """
import numpy as np

from diffpolicy.data.columns import ColumnSource, Episode, array_column


def recognises(path):
    return any(path.glob("episode_*.npz"))


def open_source(path):
    episodes = [
        Episode(file.stem, {key: array_column(values) for key, values in np.load(file).items()})
        for file in sorted(path.glob("episode_*.npz"))
    ]
    return ColumnSource(path, "own_npz", episodes, unread={})
"""


def test_a_format_written_for_the_first_release_takes_precedence_over_a_built_in_one():
    install("own_format", RELEASED_FORMAT, "diffpolicy.formats")
    np.savez("episode_0.npz", state=np.zeros((9, 3)), action=np.zeros((9, 2)))
    report = json.loads(python("-c", "import diffpolicy, json; print(json.dumps(diffpolicy.inspect('.')))"))
    assert (report["format"], report["frames"]) == ("own_npz", 9)


USES_BOTH = """
import numpy as np, diffpolicy
from diffpolicy_client import Client
from tests.helpers import robot_data
from tests.serving import serving

episode = robot_data() | {"scan": np.random.default_rng(0).uniform(1, 9, (20, 1440)).astype(np.float32)}
assert diffpolicy.inspect([episode])["keys"]["scan"]["kind"] == "lidar"
settings = {"encoder": "mean_colour", "train.steps": 2, "train.batch_size": 4, "train.accumulation": 2}
diffpolicy.train([episode] * 2, settings | {"task": "custom", "device": "cpu"}, run_dir="run")

policy, obs = diffpolicy.load("run", "cpu"), {key: values[0] for key, values in episode.items()}
assert [type(encoder).__name__ for encoder in policy.encoder.by_key.values()] == ["MeanColour", "Linear", "Flatten"]
action = policy.agent(seed=0).act(obs)
assert not np.allclose(action, policy.agent(seed=0).act(obs | {"scan": 2 * obs["scan"]}))
with serving(policy) as address, Client(address) as client:
    assert client.metadata["observations"]["scan"] == {"kind": "lidar", "shape": [1440], "dtype": "float32"}
    np.testing.assert_allclose(client.infer(obs)["actions"][0], action, atol=1e-5)
"""


def test_a_kind_of_observation_and_an_encoder_from_outside_train_save_load_and_serve():
    for name in ("own_kind", "own_encoder"):
        install(name, (ROOT / f"tests/{name}.py").read_text(), "diffpolicy.plugins")
    python("-c", USES_BOTH)
    with pytest.raises(diffpolicy.UserError, match="no encoder named 'mean_colour'"):
        diffpolicy.load("run")


RELEASED_IMPORTS = """
from diffpolicy import UserError, load
from diffpolicy.core import CausalConv1d, CausalConv3d, FusedConv1d, SafePadder, align, letterbox, masked_mean, pad
from diffpolicy.core import pad_axes, pad_per_sample, pad_sequences, pad_to_multiple, pad_to_size, random_shift
from diffpolicy.core import window_indices
from diffpolicy.data.columns import Column, ColumnSource, Episode, array_column
from diffpolicy.data.source import KeyInfo
from diffpolicy.deploy import RealTimeAgent
from diffpolicy.envs import Environment, Outcome
from diffpolicy.models import ConditionalUnet1D
from diffpolicy.models.encoders.camera import CameraEncoder, StreamingEncoder
from diffpolicy.policy import Agent, Policy
from diffpolicy.policy.transforms import Transform
from diffpolicy.processes import Process
from diffpolicy.registry import DENOISERS, ENCODERS, ENVS, LOGGERS, PROCESSES, TRANSFORMS
from diffpolicy.training.loggers import Logger
from diffpolicy_client import Client, Limits
"""


@pytest.mark.parametrize("source", ["released", "manual"])
def test_public_imports_work(source):
    manual = "\n".join(page.read_text() for page in PAGES)
    lines = re.findall(
        r"^(?:>>> )?(from diffpolicy\S* import .*)", RELEASED_IMPORTS if source == "released" else manual, re.M
    )
    assert len(lines) > 5
    exec("\n".join(lines), {})
