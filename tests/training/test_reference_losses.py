"""Stored losses under a fixed seed. A refactoring must leave them as they are; a change of numerics must say why."""

import json
import shutil

import numpy as np
import pytest

from diffpolicy.cli.main import main
from diffpolicy.training.metrics import read_metrics
from tests.helpers import ROOT, write_zarr
from tests.recipe.recordings import arm_episodes

FIXTURES = ROOT / "tests/fixtures"
STORED = json.loads((FIXTURES / "reference_losses.json").read_text())


def write_data(path):
    random = np.random.default_rng(0)
    arrays = {
        "action": random.uniform(0, 512, (36, 2)),
        "state": random.uniform(0, [512, 512, 512, 512, 6], (36, 5)),
        "keypoint": random.uniform(0, 512, (36, 9, 2)),
        "depth": random.uniform(0.5, 2, (36, 36, 36)),
        "cloud": random.normal(size=(36, 400, 3)),
    }
    frames = {"img": random.integers(256, size=(36, 24, 24, 3), dtype=np.uint8)}
    return write_zarr(path, {key: values.astype(np.float32) for key, values in arrays.items()} | frames, [10, 22, 36])


def write_arm(path):
    episodes = arm_episodes(4, 30)
    arrays = {key: np.concatenate([each[key] for each in episodes], dtype=np.float32) for key in episodes[0]}
    return write_zarr(path, arrays, [30, 60, 90, 120])


@pytest.mark.parametrize("name", STORED)
@pytest.mark.parametrize("accumulation", [1, 3])
def test_the_losses_are_the_stored_ones(name, accumulation, tmp_path):
    """Each run starts from its saved settings, so a change of defaults does not move it."""
    write_arm(tmp_path / "arm.zarr") if name == "auto" else write_data(tmp_path / "data.zarr")
    (tmp_path / "run").mkdir()
    shutil.copy(FIXTURES / f"reference_runs/{name}.yaml", "run/config.yaml")
    assert main(["train", "resume=run", f"train.accumulation={accumulation}"]) == 0
    records = read_metrics(tmp_path / "run")
    measured = [*(record["loss"] for record in records), records[-1]["val_loss"]]
    assert measured == pytest.approx(STORED[name], rel=2e-3)  # processors round differently, and steps magnify that
