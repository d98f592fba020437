"""The last steps of a run with several tasks, which learn from the cameras' stored features."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import diffpolicy
from diffpolicy.training.metrics import read_metrics
from tests.data.writers import write_zarr
from tests.helpers import assert_same_checkpoint, newest_checkpoint
from tests.recipe.recordings import auto_trainer

SIZE = 24
SETTINGS = {"device": "cpu", "data.val_fraction": 0, "train.batch_size": 4, "optimizer.warmup_steps": 2}


@pytest.fixture(autouse=True)
def _no_language_model(monkeypatch):
    monkeypatch.setattr("diffpolicy.modalities.text._embed", lambda model, sentences: np.eye(4)[: len(sentences)])


def picture(red, blue):
    frame = np.full((SIZE, SIZE, 3), 120, np.uint8)
    frame[4:8, red : red + 4], frame[16:20, blue : blue + 4] = (230, 20, 20), (20, 20, 230)
    return frame


def pointing(counts=(8, 8)):
    """The action is where the dot lies that the instruction names."""
    random, episodes = np.random.default_rng(0), []
    for dot, (task, count) in enumerate(zip(("red", "blue"), counts, strict=True)):
        for places in random.integers(2, 18, (count, 8, 2)).repeat(4, axis=1):
            frames = np.stack([picture(*each) for each in places])
            episodes.append({"camera": frames, "action": places[:, [dot]].astype(np.float32), "task": task})
    return episodes


def test_only_several_tasks_with_a_camera_get_frozen_steps_and_the_encoders_lose_none(monkeypatch):
    several = auto_trainer(many := pointing((50, 50)), data__val_fraction=0)
    assert (several.config.train.steps, several.frozen_after) == (11400, 6384)
    assert not auto_trainer(pointing()).frozen
    assert not auto_trainer(pointing((100, 0)), data__val_fraction=0).frozen
    cloud = np.random.default_rng(0).normal(size=(32, 512, 3)).astype(np.float32)  # fewer points are a vector
    assert not auto_trainer([each | {"point_cloud": cloud} for each in many], data__val_fraction=0).frozen
    blind = [{"state": each["action"] + 1, "action": each["action"], "task": each["task"]} for each in many]
    assert not auto_trainer(blind, data__val_fraction=0).frozen
    with pytest.raises(diffpolicy.UserError, match="frozen_share needs a camera"):
        auto_trainer(blind, train__frozen_share=0.5)
    monkeypatch.setattr("diffpolicy.recipe.sizes.MAX_FROZEN_FRAMES", 100)
    assert not auto_trainer(many, data__val_fraction=0).frozen


def test_a_window_gets_the_features_of_its_own_frames_though_a_rare_task_is_repeated():
    plain = {"image__shift": 0, "image__colour_jitter": 0, "image__backgrounds": 0}
    trainer = auto_trainer(pointing((9, 3)), data__val_fraction=0, train__frozen_share=0.5, **plain)
    assert len(trainer.windows) > 12 * 32
    indices, policy = torch.arange(0, len(trainer.windows), 7), trainer.policy
    stored = trainer.frozen.complete(trainer.frozen.load(indices), torch.Generator()).features["camera"]
    torch.testing.assert_close(stored, policy.encode_obs(trainer.windows.batch(indices).obs).features["camera"])


def test_the_rest_goes_on_learning_while_the_encoder_stays_and_a_resume_is_exact():
    settings = SETTINGS | {"train.steps": 12, "train.frozen_share": 0.5, "train.log_every": 1, "data.workers": 2}
    diffpolicy.train(pointing(), settings, "whole")
    weights = []
    for step in (5, 6, 8, 12):
        diffpolicy.train(
            pointing(), (settings if step == 5 else {"resume": "parted"}) | {"train.stop_at": step}, "parted"
        )
        weights.append(load_file(f"parted/checkpoints/step_{step:08d}/state/model.safetensors"))
    assert_same_checkpoint(Path("parted"), Path("whole"))
    changed = [{name.split(".")[1] for name in a if not a[name].equal(b[name])} for a, b in pairwise(weights)]
    assert ["camera_encoders" in names for names in changed] == [True, False, False]
    assert all({"mlp", "final_conv"} < names for names in changed)
    rates = [record["lr"] for record in read_metrics(Path("whole"))]
    assert rates[:6] == rates[6:] and rates[5] < rates[1] / 4


def test_the_frozen_stage_compiles_as_one_more_graph():
    graphs, settings = [], {"train__steps": 4, "train__frozen_share": 0.5, "train__compile": True}
    trainer = auto_trainer(pointing((2, 2)), data__val_fraction=0, **settings)
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=lambda graph, inputs: graphs.append(graph) or graph.forward):
        for step in range(4):
            trainer.train_step(trainer.load_batch(step))
            assert len(graphs) == (3 if step < 2 else 4)


def test_a_policy_points_at_the_dot_that_it_is_told_of():
    settings = {"train.steps": 450, "train.frozen_share": 0.6, "policy.horizon": 2, "policy.n_obs_steps": 1}
    policy = diffpolicy.train(pointing(), SETTINGS | settings | {"train.batch_size": 8, "eval.every": 0})
    places = np.random.default_rng(1).integers(2, 18, (30, 2))
    frames = np.stack([picture(*each) for each in places])[:, None]
    for dot, task in enumerate(("red", "blue")):
        actions = policy.predict({"camera": frames, "task": task}, seed=0)
        assert np.abs(actions[:, 0, 0] - places[:, dot]).mean() < 1.5  # a guess is 4 off


def test_a_run_is_saved_before_the_long_encoding_of_its_frames(monkeypatch):
    def be_killed(self):
        raise SystemExit

    monkeypatch.setattr("diffpolicy.training.frozen.FrozenCameras._encode", be_killed)
    with pytest.raises(SystemExit):
        diffpolicy.train(
            pointing((2, 2)), SETTINGS | {"train.steps": 6, "train.frozen_share": 0.5, "eval.every": 0}, "run"
        )
    assert newest_checkpoint(Path("run")).name == "step_00000003"


def test_a_run_with_umis_several_automatic_transforms_resumes():
    random, times = np.random.default_rng(0), np.arange(96)[:, None] / 30
    poses = 0.3 * np.sin(random.uniform(2, 4, 7) * times + random.uniform(0, 6, 7)).astype(np.float32)
    parts = {"eef_pos": poses[:, :3], "eef_rot_axis_angle": poses[:, 3:6], "gripper_width": poses[:, 6:]}
    arrays = {f"robot0_{key}": values for key, values in parts.items()}
    arrays["camera0_rgb"] = np.concatenate([each["camera"] for each in pointing((3, 0))])
    write_zarr(Path("umi.zarr"), arrays, np.array([32, 64, 96]))
    settings = {"train.steps": 4, "train.frozen_share": 0.5, "train.stop_at": 1, "eval.every": 0}
    assert diffpolicy.train("umi.zarr", SETTINGS | settings, "run").spec.transforms["rotations_2"]
    diffpolicy.train("umi.zarr", {"resume": "run"})
    assert newest_checkpoint(Path("run")).name == "step_00000004"
