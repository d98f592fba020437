"""What each format version stored opens, plans as it did, and resumes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import zarr

import diffpolicy
from diffpolicy.cli.main import main
from diffpolicy.policy.io.storage import FORMAT_VERSION, load_policy
from tests.helpers import ROOT, newest_checkpoint, write_zarr

FIXTURES = ROOT / "tests/fixtures"


def unpack(version):
    """Into the test's folder. Returns the observations, the noise and the actions of its prediction."""
    shutil.copytree(FIXTURES / f"version_{version}", ".", dirs_exist_ok=True)
    recorded = json.loads(Path("prediction.json").read_text())
    obs = {key: np.array(values, np.uint8 if key == "image" else None) for key, values in recorded["obs"].items()}
    return obs, recorded["noise"], recorded["actions"]


def edit(name, change):
    path = newest_checkpoint(Path("run")) / name
    stored = json.loads(path.read_text())
    change(stored)
    path.write_text(json.dumps(stored))


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_run_folder_of_each_format_version_predicts_and_resumes(version):
    obs, noise, expected = unpack(version)
    changes = {}
    if version == 3:  # its prediction coasted on earlier commands, which no policy does now
        expected = json.loads(Path("plan.json").read_text())
        del obs["previous_action"]
        changes = {"policy": {"bounded": False}, "continuity": {"smoothing": 0}}
    chunk = load_policy("run", "cpu", **changes).predict(obs, noise=noise)
    torch.testing.assert_close(torch.tensor(chunk), torch.tensor(expected), rtol=0, atol=0.02)
    assert main(["train", "resume=run", "data.path=demos.zarr.zip"]) == 0
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["step_00000002", "step_00000004"]
    assert diffpolicy.load("run", "cpu").predict(obs, noise=noise).shape == chunk.shape


def test_a_gain_that_version_3_rounded_no_longer_makes_the_first_command_leap():
    def in_other_units(config):
        """Its first joint is commanded in units 1.4 times its readings', though the stored gain is 1."""
        for end in ("low", "high"):
            config["action_columns"][end][0] = 1.4 * config["columns"]["state"][end][3]

    obs, *_ = unpack(3)
    del obs["previous_action"]
    edit("policy/config.json", in_other_units)
    policy, now = diffpolicy.load("run", "cpu"), {key: values[0, -1] for key, values in obs.items()}
    joint, *others = policy.spec.robot.columns[:4]
    assert (joint.gain, joint.offset) == pytest.approx((1.4, 0), abs=1e-4)
    assert [(each.gain, each.offset) for each in others] == [(1, 0)] * 3
    now["state"][3] = 60
    assert abs(policy.agent(0).act(now)[0] - 1.4 * 60) <= joint.max_step + 1e-3 < 10


@pytest.mark.parametrize(
    "telltale",
    [{"names": ["a", "b", "c", "gripper", "d"], "max_step": [6, 6, 6, 6, 1]}, {"max_step": [6, 6, 6, 40, 1]}],
    ids=["named", "abrupt"],
)
def test_a_gripper_that_version_3_joined_is_joined_no_longer(telltale):
    obs, noise, _ = unpack(3)
    edit("policy/config.json", lambda config: config["action_columns"].update(telltale))
    policy = load_policy("run", "cpu", policy={"bounded": False})
    low, high = (policy.predict(obs | {"previous_action": np.full((1, 3, 5), last)}, noise=noise) for last in (0, 50))
    assert (high - low)[0, 0, :3].min() > 10
    np.testing.assert_array_equal(low[..., 3:], high[..., 3:])


def test_a_version_3_run_whose_waits_were_trimmed_resumes_but_only_with_its_data(refused):
    unpack(3)
    # Its digest covered which windows that release had trimmed, so today's cannot equal it.
    edit("state/progress.json", lambda progress: progress.update(data_digest="0" * 64))
    with zarr.storage.ZipStore("demos.zarr.zip") as store:
        root = zarr.open_group(store, mode="r")
        arrays, ends = {key: values[:] for key, values in root["data"].arrays()}, root["meta/episode_ends"][:]
    write_zarr("other.zarr", arrays | {"state": arrays["state"] + 1}, ends)
    assert "the values of 'state' differ" in refused("train", "resume=run", "data.path=other.zarr")
    assert main(["train", "resume=run", "data.path=demos.zarr.zip", "train.stop_at=3"]) == 0
    assert main(["train", "resume=run"]) == 0
    assert newest_checkpoint(Path("run")).name == "step_00000004"
