"""Depth, point clouds, text, colour jitter and sizes that follow the data."""

import numpy as np
import pytest
import torch
import yaml

import diffpolicy
from diffpolicy import UserError
from diffpolicy.config.compose import CommandLine
from diffpolicy.data.formats import open_source
from diffpolicy.data.keys import TEXT, KeyInfo
from diffpolicy.modalities.depth import depth_picture, depth_range
from diffpolicy.models.encoders import sentences
from diffpolicy.models.encoders.colour import jitter_colours
from diffpolicy.policy import Policy
from diffpolicy.policy.datasets import spec_for, windows_for
from diffpolicy.policy.io.storage import save_policy
from diffpolicy.policy.normalizer import Normalizer, Statistics
from diffpolicy.training.optimizer import Optimizer
from diffpolicy.training.run_config import new_config
from tests.helpers import make_trainer, robot_data, write_zarr


@pytest.fixture(scope="module")
def sensed(tmp_path_factory):
    random = np.random.default_rng(0)
    depth = random.integers(400, 2000, size=(20, 40, 48), dtype=np.uint16)
    depth[:, :3] = 0
    arrays = {"action": robot_data()["action"], "depth": depth, "cloud": random.normal(size=(20, 300, 6))}
    return write_zarr(tmp_path_factory.mktemp("sensed") / "sensed.zarr", arrays, [8, 14, 20]), arrays


def test_prediction_prepares_depth_and_clouds_as_training_does(sensed):
    path, arrays = sensed
    trainer = make_trainer(path, "data.val_fraction=0", "image.resize=[20,24]", "cloud.points=50")
    policy, batch = trainer.ema.policy, trainer.training.batch(torch.tensor([3]))
    assert batch.clouds["cloud"].shape == (1, 2, 50, 3)
    raw = {key: arrays[key][None, 2:4] for key in ("depth", "cloud")}
    trained_on = {"depth": batch.frames["depth"].movedim(2, -1), "cloud": batch.clouds["cloud"]}
    chunk = policy.predict(raw, seed=0)
    np.testing.assert_allclose(chunk, policy.plan(trained_on, [torch.Generator().manual_seed(0)]), atol=1e-6)
    for key in raw:
        assert not np.allclose(chunk, policy.predict(raw | {key: raw[key] // 2}, seed=0), atol=1e-6)


def test_a_saved_policy_acts_on_depth_with_holes(sensed, train):
    path, arrays = sensed
    agent = diffpolicy.load(train(f"data.path={path}", "cloud.extra_columns=true")).agent(seed=0)
    depth = arrays["depth"][0].astype(np.float32)
    with_zeros = agent.act({"depth": depth, "cloud": arrays["cloud"][0]})
    agent.reset()
    with_nan = agent.act({"depth": np.where(depth == 0, np.nan, depth)[..., None], "cloud": arrays["cloud"][0]})
    assert np.isfinite(with_zeros).all()
    np.testing.assert_array_equal(with_zeros, with_nan)


def test_a_depth_picture_resolves_finer_than_one_byte():
    picture = depth_picture(torch.linspace(1, 2, 1500).view(1, -1, 1), near=1, far=2)
    assert len(picture[0].unique(dim=0)) > 1400


def test_saturated_pixels_do_not_stretch_the_range_of_depth(sensed, tmp_path):
    depth = sensed[1]["depth"].copy()
    depth[:, -5:] = 65535
    source = open_source(write_zarr(tmp_path / "d.zarr", {"depth": depth}, [20]))
    assert depth_range(source, "depth", [0]) == pytest.approx((400, 2000), rel=0.03)


def test_a_hole_in_a_cloud_is_named(sensed, refused, tmp_path):
    arrays = sensed[1] | {"cloud": sensed[1]["cloud"].copy()}
    arrays["cloud"][10, 7, 0] = np.nan
    path = write_zarr(tmp_path / "holed.zarr", arrays, [8, 14, 20])
    assert "episode 1, frame 2" in refused("train", "task=custom", f"data.path={path}")


class Errands:
    """Episodes that differ only in their wording, and in the action that it asks for."""

    tasks = ("move the arm to the left", "open the gripper")

    def __init__(self, path):
        self.path, self.episode_lengths = path, [6, 6]
        self.keys = {"action": KeyInfo((1,), np.dtype("f4")), "task": TEXT}

    def read(self, key, episode, start, stop):
        return np.array([self.tasks[episode] if key == "task" else [2.0 * episode - 1]] * (stop - start))


def test_a_policy_follows_the_task_and_remembers_its_training_sentences(tmp_path, monkeypatch):
    config = new_config(
        CommandLine.parse(["task=custom", "data.path=x", "policy.horizon=4", "policy.n_action_steps=2"])
    )
    try:
        sentences.embed_sentences(config.text.model, ["hello"])
    except UserError as error:
        pytest.skip(f"the sentence encoder is out of reach: {error}")
    source = Errands(tmp_path)
    spec = spec_for(config, source, ["task"], ["action"], [0, 1])
    batch = windows_for(spec, source, [0, 1], ["action"], "loss", None).batch(torch.arange(12))
    torch.manual_seed(0)
    policy, generator = Policy(spec), torch.Generator().manual_seed(0)
    policy.fit_normalizers([batch], generator)
    optimizer = Optimizer(policy, 60, False, **dict(config.optimizer) | {"warmup_steps": 5})
    for step in range(1, 61):
        optimizer.backward(policy.loss(batch, generator, noise_draws=2))
        optimizer.step(step)
    save_policy(policy, tmp_path / "policy")
    policy = diffpolicy.load(tmp_path / "policy")
    reworded = policy.predict({"task": ["move your arm leftwards", "please open the gripper"]}, seed=0)
    assert reworded[0].max() < 0 < reworded[1].min()

    monkeypatch.setattr(sentences, "_load", None)
    assert policy.predict({"task": list(source.tasks)}, seed=0)[:, 0, 0] == pytest.approx([-1, 1], abs=0.2)
    assert policy.agent(seed=0).act({"task": source.tasks[1]}) == pytest.approx([1], abs=0.2)
    with pytest.raises(UserError, match="must be text"):
        policy.agent().act({"task": None})


def test_colour_jitter_changes_rows_apart_and_their_frames_alike():
    frames = (torch.rand(3, 6, 6, generator=torch.Generator().manual_seed(0)) * 2 - 1).expand(4, 2, 3, 6, 6)
    jittered = jitter_colours(frames, 0.4, torch.Generator().manual_seed(1))
    assert torch.equal(jittered[:, 0], jittered[:, 1])
    assert not torch.allclose(jittered[0], jittered[1], atol=0.01)
    assert jittered.abs().max() <= 1
    torch.testing.assert_close(jitter_colours(frames, 0, torch.Generator()), frames)


def test_quantiles_ignore_outliers_and_keep_a_gripper_that_seldom_moves():
    values = torch.stack([torch.linspace(0, 1, 1000), torch.zeros(1000)], dim=1)
    values[-1] = torch.tensor([500.0, 1.0])
    statistics, normalizer = Statistics((2,)), Normalizer((2,))
    for part in values.split(300):
        statistics.add(part)
    normalizer.fit(statistics, "quantile")
    assert normalizer(torch.tensor([0.99, 1.0])).tolist() == pytest.approx([1, 1], abs=0.01)
    torch.testing.assert_close(normalizer.undo(normalizer(values)), values)


def test_sizes_follow_the_data_and_are_saved(train, tmp_path):
    arrays = {"action": np.random.default_rng(0).normal(size=(4, 44)), "top": np.zeros((4, 480, 640, 3), np.uint8)}
    path = write_zarr(tmp_path / "humanoid.zarr", arrays, [4])
    saved = yaml.safe_load((train(f"data.path={path}") / "config.yaml").read_text())
    assert saved["image"]["resize"] == [96, 128]
    assert saved["denoiser"]["down_dims"] == [80, 160]
    assert (saved["train"]["batch_size"], saved["train"]["noise_draws"]) == (4, 4)  # the first was given
    assert saved["data"]["obs_keys"] == ["top"]


def test_emphasis_repeats_an_episodes_windows(robot):
    trainer = make_trainer(robot, "data.obs_keys=[joints]")
    windows = windows_for(
        trainer.policy.spec, open_source(robot), [0, 1], ["action"], "loss", None, episode_weights=[2, 6]
    )
    _, counts = windows.batch(torch.arange(len(windows))).vectors["joints"][:, -1].unique(dim=0, return_counts=True)
    assert sorted(counts.tolist()) == [1] * 8 + [3] * 6
