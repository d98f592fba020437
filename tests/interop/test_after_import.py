"""Imported policies are served, and start new runs."""

from pathlib import Path

import numpy as np
import pytest
import torch

import diffpolicy
from diffpolicy.cli.main import main
from diffpolicy_client import Client
from tests.helpers import robot_data
from tests.interop.foreign import (
    LinearNormalizer,
    imported,
    lerobot_unet,
    low_dim_config,
    new_unet,
    prefixed,
    write_ckpt,
    write_lerobot,
)
from tests.serving import serving


def fine_tuned(robot, *overrides):
    settings = ["train.steps=2", "train.batch_size=4", "device=cpu", "run_dir=tuned", "init_from=imported"]
    assert main(["train", "task=custom", f"data.path={robot}", *settings, *overrides]) == 0
    return diffpolicy.load("tuned", "cpu")


def assert_trained_from(tuned, source):
    before, after = (torch.cat([p.flatten() for p in policy.parameters()]) for policy in (source, tuned))
    assert 0 < (after - before).abs().max() < 0.01
    assert torch.equal(tuned.action_normalizer.center, source.action_normalizer.center)


def test_it_is_served():
    weights = prefixed("model.", new_unet(3, 12)[1]) | LinearNormalizer(obs=6, action=3).weights()
    policy = imported(write_ckpt(low_dim_config(6, oa_step_convention=False), model=weights))
    history = np.random.default_rng(0).normal(size=(2, 6))
    with serving(policy, seed=3) as address, Client(address) as client:
        actions = client.infer({"obs": history})["actions"]
    np.testing.assert_array_equal(actions, policy.predict({"obs": history[None]}, seed=3)[0])


@pytest.mark.parametrize("inpainting", [False, True])
def test_the_originals_joined_observation_comes_from_an_alias(robot, inpainting):
    _, weights = new_unet(9, None) if inpainting else new_unet(3, 12)
    weights = prefixed("model.", weights) | LinearNormalizer(obs=6, action=3).weights()
    source = imported(write_ckpt(low_dim_config(6, obs_as_global_cond=not inpainting), model=weights))
    tuned = fine_tuned(robot, '+data.aliases.obs="joints+joints[:2]"')
    assert_trained_from(tuned, source)
    assert tuned.predict({"obs": np.zeros((1, 2, 6))}, seed=0).shape == (1, 4, 3)


@pytest.mark.parametrize(("scale", "warned"), [(1, False), (0.01, True)])
def test_only_data_unlike_lerobots_is_warned_about(robot, capsys, scale, warned):
    def statistics(values):
        values = torch.tensor(values)
        return {"min": values.amin(0), "max": values.amax(0), "mean": values.mean(0), "std": values.std(0)}

    data, features = robot_data(), {"observation.state": ("STATE", [4]), "action": ("ACTION", [3])}
    known = {"observation.state": statistics(scale * data["joints"]), "action": statistics(data["action"])}
    modes = {"STATE": "MEAN_STD", "ACTION": "MIN_MAX"}
    source = imported(write_lerobot(Path("model"), features, lerobot_unet(new_unet(3, 8)[1]), known, modes))
    assert_trained_from(fine_tuned(robot, "+data.aliases={observation.state:joints}"), source)
    assert ("of 'observation.state' reaches" in capsys.readouterr().out) == warned
