import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from diffpolicy import UserError
from diffpolicy.data.split import hold_out
from diffpolicy.policy.normalizer import Statistics
from tests.core.strategies import seeded
from tests.helpers import make_policy, make_trainer, random_obs, robot_data, write_zarr


@seeded(40)
@given(st.integers(1, 50), st.sampled_from([0, 1e9]))
def test_statistics_in_batches_equal_those_of_the_whole(batch_size, offset):
    values, statistics = offset + torch.randn(50, 3, dtype=torch.float64), Statistics((3,))
    for part in values.split(batch_size):
        statistics.add(part)
    torch.testing.assert_close(statistics.std, values.std(0, correction=0), rtol=1e-5, atol=0)
    torch.testing.assert_close(statistics.mean, values.mean(0))


@pytest.mark.parametrize("mode", ["min_max", "mean_std"])
def test_constant_columns_stay_finite_and_small(tmp_path, mode):
    data = robot_data()
    data["action"][:, 0], data["joints"][:, 0] = 0.5, 0
    trainer = make_trainer(write_zarr(tmp_path / "d.zarr", data, [20]), f"policy.normalize={mode}")
    policy, batch = trainer.policy, trainer.windows.batch(torch.arange(20))
    assert policy.compute_loss(batch, torch.Generator()).isfinite()
    assert (policy.action_normalizer.undo(policy.action_normalizer(batch.actions))[..., 0] == 0.5).all()
    assert (policy.predict(random_obs(policy, 2, 2))[..., 0] == 0.5).all()
    assert policy.obs_normalizers[0](torch.full((4,), 0.001))[0].abs() <= 0.0011


def test_validation_episodes_do_not_shape_the_scale(tmp_path):
    actions = np.random.default_rng(0).random((3, 10, 1))
    actions[hold_out(range(3), 0.02)[1], 4] = 1000
    path = write_zarr(tmp_path / "d.zarr", {"action": actions.reshape(30, 1), "s": np.ones(30)}, [10, 20, 30])
    assert make_policy(path, "policy.normalize=min_max").action_normalizer.undo(torch.ones(1)).max() <= 1


def test_clipping_never_cuts_off_demonstrated_actions(robot):
    with pytest.raises(UserError, match=r"clip_sample_range=1\.0 would cut off"):
        make_policy(robot, "process.clip_sample_range=1")
    policy = make_policy(
        robot, "process.prediction_type=sample", "policy.normalize_per_step=false", "policy.bounded=false"
    )
    bias = policy.denoiser.final_conv[1].bias
    bias.fill_(1000)
    deviations = policy.action_normalizer(torch.tensor(policy.predict(random_obs(policy, 1, 2))))
    torch.testing.assert_close(deviations, policy.action_normalizer.limit.expand(1, policy.n_action_steps, 3))
    assert policy.action_normalizer.limit > 2
