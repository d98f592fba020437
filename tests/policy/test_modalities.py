"""Depth, point clouds, text, colour jitter and sizes that follow the data."""

import numpy as np
import pytest
import torch
import yaml

import diffpolicy
from diffpolicy import UserError
from diffpolicy.cli.main import main
from diffpolicy.config.design import TextSettings
from diffpolicy.data.formats import open_source
from diffpolicy.modalities.depth import Depth
from diffpolicy.models.encoders import sentences
from diffpolicy.models.encoders.augmentation import jitter_colours
from diffpolicy.policy.inputs import checked_observations
from diffpolicy.policy.normalizer import Normalizer, Statistics
from diffpolicy.utils.random import BatchRandom
from tests.data.reading import design, windows_of
from tests.helpers import make_trainer, newest_checkpoint, robot_data, write_zarr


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
    policy, batch = trainer.ema.policy, trainer.windows.batch(torch.tensor([3]))
    assert batch.others["cloud"].shape == (1, 2, 50, 3)
    raw = {key: arrays[key][None, 2:4] for key in ("depth", "cloud")}
    torch.testing.assert_close(
        policy.preprocessor.prepare(checked_observations(raw, policy.spec, history=True)), batch.obs
    )
    chunk = policy.predict(raw, seed=0)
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


def test_depth_as_an_image_resolves_finer_than_one_byte():
    image = Depth("depth", design(), (1, 1500, 1), (1, 2)).prepare(torch.linspace(1, 2, 1500).view(1, -1, 1))
    assert len(image[:, 0].T.unique(dim=0)) > 1400


def test_saturated_pixels_do_not_stretch_the_range_of_depth(sensed, tmp_path):
    depth = sensed[1]["depth"].copy()
    depth[:, -5:] = 65535
    source = open_source(write_zarr(tmp_path / "d.zarr", {"depth": depth}, [20]))
    assert Depth.describe(source, "depth", [0], design())["near_far"] == pytest.approx((400, 2000), rel=0.03)


def test_a_hole_in_a_cloud_is_named(sensed, refused, tmp_path):
    arrays = sensed[1] | {"cloud": sensed[1]["cloud"].copy()}
    arrays["cloud"][10, 7, 0] = np.nan
    path = write_zarr(tmp_path / "holed.zarr", arrays, [8, 14, 20])
    assert "episode 1, frame 2" in refused("train", "task=custom", f"data.path={path}")


TASKS = ("move the arm to the left", "open the gripper")


def test_a_policy_follows_the_task_and_remembers_its_training_sentences(monkeypatch):
    try:
        sentences.embed_sentences(TextSettings().model, ["hello"])
    except UserError as error:
        pytest.skip(f"the sentence encoder is out of reach: {error}")
    episodes = [{"task": task, "action": np.full((6, 1), sign)} for task, sign in zip(TASKS, (-1, 1), strict=True)]
    settings = {"data.obs_keys": ["task"], "data.val_fraction": 0, "policy.horizon": 4, "policy.n_action_steps": 2}
    policy = diffpolicy.train(
        episodes, settings | {"task": "custom", "train.steps": 60, "train.batch_size": 24, "optimizer.warmup_steps": 5}
    )
    reworded = policy.predict({"task": ["move your arm leftwards", "please open the gripper"]}, seed=0)
    assert reworded[0].max() < 0 < reworded[1].min()

    monkeypatch.setattr(sentences, "_load", None)
    assert policy.predict({"task": list(TASKS)}, seed=0)[:, 0, 0] == pytest.approx([-1, 1], abs=0.2)
    assert policy.agent(seed=0).act({"task": TASKS[1]}) == pytest.approx([1], abs=0.2)
    with pytest.raises(UserError, match="must be text"):
        policy.agent().act({"task": None})


def test_colour_jitter_changes_rows_apart_and_their_frames_alike():
    frames = torch.randint(256, (3, 6, 6), generator=torch.Generator().manual_seed(0)).byte().expand(4, 2, 3, 6, 6)
    jittered = jitter_colours(frames, 0.4, BatchRandom(torch.Generator().manual_seed(1), 4, slice(None)))
    assert torch.equal(jittered[:, 0], jittered[:, 1])
    assert not torch.allclose(jittered[0], jittered[1], atol=0.01)
    assert jittered.abs().max() <= 1
    unchanged = jitter_colours(frames, 0, BatchRandom(torch.Generator(), 4, slice(None)))
    torch.testing.assert_close(unchanged, frames / 127.5 - 1)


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
    arrays = {"action": np.random.default_rng(0).normal(size=(4, 44)), "top": np.full((4, 480, 640, 3), 90, "u1")}
    path = write_zarr(tmp_path / "humanoid.zarr", arrays, [4])
    saved = yaml.safe_load((train(f"data.path={path}", "denoiser=unet") / "config.yaml").read_text())
    assert saved["image"]["resize"] == [96, 128]
    assert saved["denoiser"]["down_dims"] == [80, 160]
    assert (saved["train"]["batch_size"], saved["train"]["noise_draws"]) == (4, 4)  # the first was given
    assert saved["data"]["obs_keys"] == ["top"]


def test_a_weight_repeats_an_episodes_windows(robot):
    windows = windows_of(
        open_source(robot), ["joints"], episodes=[0, 1], horizon=16, history_steps=2, episode_weights=[2, 6]
    )
    _, counts = windows.batch(torch.arange(len(windows))).vectors["joints"][:, -1].unique(dim=0, return_counts=True)
    assert sorted(counts.tolist()) == [1] * 8 + [3] * 6


@pytest.mark.parametrize(
    ("shape", "guess", "kind"),
    [
        ((2048,), "other", "vector"),
        ((256, 3), "vector", "point_cloud"),
        ((8, 8, 3), "image", "vector"),
        ((20, 20), "vector", "depth"),
    ],
)
def test_data_kinds_overrides_the_guess_in_training_resuming_fine_tuning_and_evaluation(
    train, tmp_path, shape, guess, kind
):
    values = np.random.default_rng(0).uniform(1, 2, (20, *shape)).astype(np.float32)
    path = write_zarr(tmp_path / "d.zarr", {"action": robot_data()["action"], "obs.touch": values}, [8, 14, 20])
    assert diffpolicy.inspect(path)["keys"]["obs.touch"]["kind"] == guess
    run_dir = train(f"data.path={path}", f"+data.kinds={{obs.touch:{kind}}}", "train.stop_at=1")
    assert main(["train", f"resume={run_dir}"]) == 0
    policy = diffpolicy.load(train(f"data.path={path}", f"init_from={run_dir}", name="tuned"))
    assert policy.spec.observations["obs.touch"]["name"] == kind
    assert np.isfinite(policy.agent(0).act({"obs.touch": values[0]})).all()
    assert diffpolicy.evaluate(newest_checkpoint(run_dir), data=path)["action_error"] > 0


@pytest.mark.parametrize(
    ("kinds", "named"),
    [
        ("{joints:cloud}", "Did you mean 'point_cloud'"),
        ("{joint:vector}", "Did you mean 'joints'"),
        ("{joints:text}", "holds numbers"),
        ("{joints:image}", "no grey or RGB image"),
        ("{joints:depth}", "one-channel"),
        ("{joints:point_cloud}", "x, y and z"),
    ],
)
def test_a_kind_that_does_not_fit_is_named(robot, refused, kinds, named):
    assert named in refused("train", "task=custom", f"data.path={robot}", f"+data.kinds={kinds}")
