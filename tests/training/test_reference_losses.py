"""Stored losses under a fixed seed. A refactoring must leave them as they are; a change of numerics must say why."""

import json

import numpy as np
import pytest

from diffpolicy.cli.main import main
from diffpolicy.training.metrics import read_metrics
from tests.helpers import ROOT, write_zarr

COMMON = [
    *("train.steps=5", "train.log_every=1", "train.batch_size=20", "optimizer.warmup_steps=2"),
    *("eval.episodes=0", "device=cpu", "seed=3"),
]
RUNS = {
    "state": ["task=custom", "data.obs_keys=[state]"],
    "transforms": ["task=pusht_state", "recipe=few_demos", "data.val_fraction=0.3", "process=flow"],
    "camera": [
        "task=custom",
        "data.obs_keys=[img,state]",
        "image.shift=2",
        "image.crop=[20,20]",
        "image.colour_jitter=0.2",
    ],
    "depth and cloud": ["task=custom", "data.obs_keys=[depth,cloud,img]", "auxiliary.keys=[state]", "cloud.points=16"],
    "locator": ["task=pusht_image", "recipe=best", "data.val_fraction=0.3", "locator.every=4"],
}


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


def losses(name, path, *overrides):
    assert main(["train", *RUNS[name], *COMMON, f"data.path={path}", f"run_dir={path.parent / name}", *overrides]) == 0
    records = read_metrics(path.parent / name)
    return [*(record["loss"] for record in records), records[-1]["val_loss"]]


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("accumulation", [1, 3])
def test_the_losses_are_the_stored_ones(name, accumulation, tmp_path):
    stored = json.loads((ROOT / "tests/fixtures/reference_losses.json").read_text())[name]
    measured = losses(name, write_data(tmp_path / "data.zarr"), f"train.accumulation={accumulation}")
    assert measured == pytest.approx(stored, rel=2e-3)  # processors round differently, and each step magnifies that
