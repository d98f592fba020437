from pathlib import Path

import numpy as np
import pytest
import torch

import diffpolicy
from diffpolicy.cli.main import main
from diffpolicy.config.stored import read_config
from diffpolicy.policy.fine_tuning import start_from
from diffpolicy.recipe.sizes import STEPS
from diffpolicy.utils.errors import UserError
from tests.faults.arm import arm
from tests.helpers import assert_same_checkpoint, make_policy, random_obs, robot_data, write_zarr

STATE = ["data.obs_keys=[joints]", "data.val_fraction=0"]


@pytest.fixture
def policy_for(tmp_path_factory):
    def make(*overrides, **arrays):
        path = write_zarr(tmp_path_factory.mktemp("data") / "robot.zarr", robot_data() | arrays, [20])
        return make_policy(path, *overrides)

    return make


def test_it_acts_as_the_source_did_although_the_data_differs(policy_for, capsys):
    data = robot_data()
    source = policy_for("process.clip_sample=false")
    policy = policy_for("process.clip_sample=false", "seed=1", action=data["action"] / 2, joints=data["joints"] + 0.1)
    obs = random_obs(source, 3, 2)
    assert not np.allclose(policy.predict(obs, seed=0), source.predict(obs, seed=0))
    capsys.readouterr()
    start_from(policy, source)
    np.testing.assert_array_equal(policy.predict(obs, seed=0), source.predict(obs, seed=0))
    assert "Warning" not in capsys.readouterr().out


@pytest.mark.parametrize("mode", ["min_max", "mean_std"])
def test_actions_outside_the_old_range_are_reported_and_within_reach(policy_for, capsys, mode):
    actions = robot_data()["action"] + np.float32([0, 30, 0])
    policy = policy_for(*STATE, f"policy.normalize={mode}", action=actions)
    start_from(policy, policy_for(*STATE, f"policy.normalize={mode}"))
    assert "Column 1 of the action reaches" in capsys.readouterr().out
    normalizer = policy.action_normalizer
    assert 10 < normalizer(torch.tensor(actions[:16])).abs().max() <= normalizer.limit * 1.001


def test_a_fixed_clipping_range_that_would_cut_the_new_actions_is_refused(policy_for):
    design = [*STATE, "policy.normalize=min_max", "process.clip_sample_range=1"]
    with pytest.raises(UserError, match="clip_sample_range"):
        start_from(policy_for(*design, action=robot_data()["action"] * 2), policy_for(*design))


def test_a_constant_column_can_vary_or_move(policy_for):
    before, after = robot_data()["action"], robot_data()["action"]
    before[:], after[:, 1:] = 0.5, (0.5, 0.75)
    policy = policy_for(*STATE, "denoiser=unet", action=after)  # as init_from would bring it
    start_from(policy, policy_for(*STATE, "denoiser=unet", action=before))
    normalizer, actions = policy.action_normalizer, torch.tensor(after[:16])
    torch.testing.assert_close(normalizer.undo(normalizer(actions)), actions)
    assert normalizer(torch.full((16, 3), 0.5)).abs().max() == 0
    assert normalizer.undo(torch.ones(16, 3))[:, 1].tolist() == [0.5] * 16


@pytest.mark.parametrize(
    ("override", "cause"),
    [("denoiser.kernel_size=5", r"denoiser.kernel_size \(was 3\)"), ("denoiser=mlp", r"denoiser.name \(was unet\)")],
)
def test_an_override_that_the_weights_do_not_fit_is_named(policy_for, override, cause):
    with pytest.raises(UserError, match=cause):
        start_from(policy_for(*STATE, override), policy_for(*STATE))


def filmed(*cameras, size=(16, 20), seed=0):
    """A camera's frames depend only on its place in `cameras`."""
    episodes = arm(3, 24, seed)
    for number, camera in enumerate(cameras):
        random = np.random.default_rng(number)
        for episode in episodes:
            episode[camera] = random.integers(256, size=(24, *size, 3), dtype=np.uint8)
    return episodes


QUICK = {"train.steps": 2, "train.batch_size": 4, "data.val_fraction": 0, "device": "cpu"}
UNMOVED = QUICK | {"optimizer.lr": 1e-12, "optimizer.muon_lr": 1e-12, "policy.bounded": False}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Runs with two cameras, by the widths of their `obs_mlp`."""
    runs = {widths: tmp_path_factory.mktemp("source") / "run" for widths in ((16,), ())}
    for widths, run in runs.items():
        settings = QUICK | {"policy.obs_mlp": list(widths), "policy.bounded": False}
        diffpolicy.train(filmed("front", "wrist"), settings, run)
    return runs


@pytest.mark.parametrize("widths", [(16,), ()])
def test_with_added_renamed_and_reordered_keys_it_starts_by_acting_as_its_source(sources, widths, capsys):
    names = {"front": "z_front", "wrist": "wrist_left", "state": "joints"}
    episodes = [{names.get(k, k): v for k, v in each.items()} for each in filmed("front", "wrist", "above")]
    source, policy = (
        diffpolicy.load(sources[widths]),
        diffpolicy.train(episodes, UNMOVED | {"init_from": sources[widths]}),
    )
    obs = random_obs(source, 2, source.n_obs_steps)
    renamed = random_obs(policy, 2, source.n_obs_steps, seed=1) | {names[key]: values for key, values in obs.items()}
    np.testing.assert_allclose(policy.predict(renamed, seed=0), source.predict(obs, seed=0), atol=1e-3)
    printed = capsys.readouterr().out
    assert all(line in printed for line in ("Keeps     100.0%", "Renames   wrist to wrist_left", "Adds      above"))
    old, new = (each.spec.objectives["colours"]["palettes"] for each in (source, policy))
    assert (new["z_front"], new.keys()) == (old["front"], {"z_front", "wrist_left", "above"})


def test_a_new_camera_is_used_and_a_missing_one_is_done_without(sources, capsys):
    one = diffpolicy.train(filmed("wrist", size=(32, 40)), QUICK | {"init_from": sources[16,]}, "one")
    assert (list(one.spec.cameras), one.spec.image.resize) == (["wrist"], (16, 20))
    assert "Drops     front" in capsys.readouterr().out
    two = diffpolicy.train(filmed("wrist", "side"), QUICK | {"init_from": "one", "optimizer.warmup_steps": 0})
    obs = random_obs(two, 1, two.n_obs_steps)
    assert not np.array_equal(two.predict(obs, seed=0), two.predict(obs | {"side": obs["wrist"]}, seed=0))


def test_a_policy_from_state_gains_a_camera_only_when_it_is_asked_to():
    diffpolicy.train(filmed(), QUICK, "blind")
    for keys, cameras in ((None, []), (["state", "top"], ["top"])):
        policy = diffpolicy.train(filmed("top"), QUICK | {"init_from": "blind", "data.obs_keys": keys})
        assert list(policy.spec.cameras) == cameras


def test_another_robot_keeps_the_inner_weights_and_nothing_of_the_old_units(sources, capsys):
    episodes = [
        e | {key: e[key][:, :4] / 57.3 for key in ("state", "action")} for e in filmed("front", "wrist", seed=1)
    ]
    settings = UNMOVED | {"init_from": sources[16,], "data.fps": 10, "policy.bounded": True}
    source, policy = diffpolicy.load(sources[16,]), diffpolicy.train(episodes, settings, "whole")
    for part in ("encoder.camera_encoders", "denoiser.mid_modules"):
        torch.testing.assert_close(*(each.get_submodule(part).state_dict() for each in (policy, source)))
    assert policy.action_normalizer.spread.max() < 2 and policy.limits.high.max() < 2
    assert policy.agent(0).act({key: values[0] for key, values in episodes[0].items()}).shape == (4,)
    printed = capsys.readouterr().out
    assert "Robot     another one" in printed and "Warning" not in printed
    diffpolicy.train(episodes, settings | {"train.stop_at": 1}, "parts")
    diffpolicy.train(episodes, {"resume": "parts"})
    assert_same_checkpoint(Path("whole"), Path("parts"))


def test_init_from_alone_goes_on_with_the_sources_data_and_simulator(train, pusht):
    source = train("task=pusht_keypoints", f"data.path={pusht}", "env.max_steps=7", "data.exclude=[1]", name="source")
    assert main(["train", "init_from=source", "run_dir=tuned", "eval.episodes=0", "train.stop_at=1"]) == 0
    old, new = (read_config(run) for run in (source, Path("tuned")))
    assert (new["env"], new["choices"]["task"]) == (old["env"], "pusht_keypoints")
    assert new["data"] == old["data"] | {"kinds": dict.fromkeys(old["data"]["obs_keys"], "vector")}
    assert new["train"]["steps"] < STEPS / 3
