"""Small datasets and policies for the tests."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import zarr
from safetensors.torch import load_file

from diffpolicy.config.compose import Overrides
from diffpolicy.policy.compiled import TRACES_WHOLE
from diffpolicy.training.build import build_trainer
from diffpolicy.training.distributed import Distributed
from diffpolicy.training.run_config import new_config

ROOT = Path(__file__).parents[1]
TINY = ["train.steps=2", "train.batch_size=4", "policy.obs_mlp=[16]", "eval.episodes=0", "eval.every=0", "device=cpu"]

needs_tracing = pytest.mark.skipif(not TRACES_WHOLE, reason="needs PyTorch 2.11")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def reference_file(name):
    """Third-party data that the project does not ship."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"the reference data {name} is not beside the checkout")
    return path


def robot_data(frames=20):
    random = np.random.default_rng(0)
    return {
        "action": random.normal(size=(frames, 3)).astype(np.float32),
        "joints": random.normal(size=(frames, 4)).astype(np.float32),
        "wrist.rgb": random.integers(256, size=(frames, 16, 20, 3), dtype=np.uint8),
    }


def write_zarr(path, arrays, ends, zarr_format=2):
    root = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    for key, values in arrays.items():
        root.create_array(f"data/{key}", data=np.asarray(values))
    root.create_array("meta/episode_ends", data=np.asarray(ends))
    return path


def build(path, *overrides, distributed=None):
    """The trainer and its validator."""
    config = new_config(Overrides.parse(["task=custom", f"data.path={path}", *TINY, *overrides]))
    return build_trainer(config, distributed or Distributed())


def make_trainer(path, *overrides):
    return build(path, *overrides)[0]


def loss_of(policy, batch, **options):
    generator = torch.Generator().manual_seed(0)
    return policy.compute_loss(policy.preprocessor.transform_batch(batch, generator), generator, **options)


def make_policy(path, *overrides):
    """Untrained, with its normalisers fitted."""
    return make_trainer(path, *overrides).ema.policy


def random_obs(policy, *leading, seed=0):
    random = np.random.default_rng(seed)
    cameras = {k: random.integers(256, size=(*leading, *s), dtype=np.uint8) for k, s in policy.spec.cameras.items()}
    return cameras | {key: random.normal(size=(*leading, *shape)) for key, shape in policy.spec.vectors.items()}


def run_script(script, *arguments):
    command = [sys.executable, str(ROOT / script), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def newest_checkpoint(run_dir):
    return max((run_dir / "checkpoints").glob("step_*"))


def assert_same_checkpoint(first, second):
    first, second = newest_checkpoint(first), newest_checkpoint(second)
    assert first.name == second.name
    for name in ("policy/model", "state/model", "state/optimizer"):
        one, other = (load_file(folder / f"{name}.safetensors") for folder in (first, second))
        torch.testing.assert_close(one, other, rtol=0, atol=0)


def keep_only_objectives(policy):
    """Takes the denoising out of the policy's loss."""
    whole = policy.denoising_loss
    policy.denoising_loss = lambda *arguments: (0, whole(*arguments)[1])
