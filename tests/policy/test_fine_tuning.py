import numpy as np
import pytest
import torch

from diffpolicy.policy.fine_tuning import check_inputs, start_from
from diffpolicy.utils.errors import UserError
from tests.helpers import make_policy, random_obs, robot_data, write_zarr

STATE = ["data.obs_keys=[joints]", "data.val_fraction=0"]


def fine_tune(policy, source):
    check_inputs(policy.spec, source.spec)
    start_from(policy, source)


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
    fine_tune(policy, source)
    np.testing.assert_array_equal(policy.predict(obs, seed=0), source.predict(obs, seed=0))
    assert "Warning" not in capsys.readouterr().out


@pytest.mark.parametrize("mode", ["min_max", "mean_std"])
def test_actions_outside_the_old_range_are_reported_and_within_reach(policy_for, capsys, mode):
    actions = robot_data()["action"] + np.float32([0, 30, 0])
    policy = policy_for(*STATE, f"policy.normalize={mode}", action=actions)
    fine_tune(policy, policy_for(*STATE, f"policy.normalize={mode}"))
    assert "Column 1 of the action reaches" in capsys.readouterr().out
    normalizer = policy.action_normalizer
    assert 10 < normalizer(torch.tensor(actions[:16])).abs().max() <= normalizer.limit * 1.001


def test_a_fixed_clipping_range_that_would_cut_the_new_actions_is_refused(policy_for):
    design = [*STATE, "policy.normalize=min_max", "process.clip_sample_range=1"]
    with pytest.raises(UserError, match="clip_sample_range"):
        fine_tune(policy_for(*design, action=robot_data()["action"] * 2), policy_for(*design))


def test_a_constant_column_can_vary_or_move(policy_for):
    before, after = robot_data()["action"], robot_data()["action"]
    before[:], after[:, 1:] = 0.5, (0.5, 0.75)
    policy = policy_for(*STATE, "denoiser=unet", action=after)  # as init_from would bring it
    fine_tune(policy, policy_for(*STATE, "denoiser=unet", action=before))
    normalizer, actions = policy.action_normalizer, torch.tensor(after[:16])
    torch.testing.assert_close(normalizer.undo(normalizer(actions)), actions)
    assert normalizer(torch.full((16, 3), 0.5)).abs().max() == 0
    assert normalizer.undo(torch.ones(16, 3))[:, 1].tolist() == [0.5] * 16


@pytest.mark.parametrize(
    ("overrides", "arrays", "cause"),
    [
        (["data.obs_keys=[other]"], {"other": np.eye(20, 4)}, r"observes \['joints'\].*\['other'\]"),
        ([], {"joints": np.eye(20, 5)}, r"'joints' has shape \[5\].*\[4\]"),
        ([], {"action": np.eye(20, 2)}, "2 columns in this data, but 3"),
        (["denoiser.kernel_size=5"], {}, r"denoiser.kernel_size \(was 3\)"),
        (["denoiser=mlp"], {}, r"denoiser.name \(was unet\)"),
    ],
)
def test_what_does_not_fit_is_named(policy_for, overrides, arrays, cause):
    with pytest.raises(UserError, match=cause):
        fine_tune(policy_for(*STATE, *overrides, **arrays), policy_for(*STATE))


def test_cameras_must_keep_their_order_but_not_their_size(policy_for, capsys):
    top = robot_data()["wrist.rgb"]
    source = policy_for("data.obs_keys=[wrist.rgb,top]", top=top)
    with pytest.raises(UserError, match=r"data.obs_keys=\[wrist.rgb,top\]"):
        fine_tune(policy_for("data.obs_keys=[top,wrist.rgb]", top=top), source)
    fine_tune(policy_for("data.obs_keys=[wrist.rgb,top]", top=top[:, :12]), source)
    assert "Frames of 'top' are [12, 20]; init_from learnt from [16, 20]" in capsys.readouterr().out
