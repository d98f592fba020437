import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from diffpolicy.config.settings import OptimizerSettings
from diffpolicy.training.batches import step_indices
from diffpolicy.training.loggers import Logger
from diffpolicy.training.metrics import MetricsLog
from diffpolicy.training.muon import Muon, _padded_updates, _updates, orthogonalize
from diffpolicy.training.optimizer import Optimizer
from tests.core.strategies import seeded
from tests.helpers import loss_of, make_trainer


@seeded(40)
@given(st.integers(1, 30), st.integers(1, 40), st.integers(0, 9))
def test_each_epoch_shows_every_sample_once(size, batch_size, seed):
    drawn = torch.cat([step_indices(size, batch_size, seed, step) for step in range(size)])
    assert (drawn.view(batch_size, size).sort().values == torch.arange(size)).all()


def test_order_differs_between_epochs_and_seeds():
    assert len({tuple(step_indices(20, 20, seed, step).tolist()) for seed in (0, 1) for step in (0, 1)}) == 4


def test_warm_up_then_cosine(robot):
    optimizer = make_trainer(robot, "train.steps=8", "optimizer.warmup_steps=4").optimizer
    expected = [0.25, 0.5, 0.75, 1, 1, 0.854, 0.5, 0.146]
    assert [optimizer.schedule(step) for step in range(1, 9)] == pytest.approx(expected, abs=1e-3)


def test_gradients_are_clipped(robot):
    trainer = make_trainer(robot, "optimizer.max_grad_norm=0.01")
    trainer.optimizer.backward(loss_of(trainer.policy, trainer.load_batch(0)))
    assert trainer.optimizer.clip_gradients() > 0.1
    gradients = torch.cat([parameter.grad.flatten() for parameter in trainer.policy.parameters()])
    assert gradients.norm() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e4])
def test_orthogonalising_keeps_directions_and_levels_their_sizes(scale):
    torch.manual_seed(0)
    matrices = [scale * torch.randn(16, 48), scale * torch.randn(80, 16)]
    for matrix, result in zip(matrices, orthogonalize(matrices), strict=True):
        left, _, right = torch.linalg.svd(matrix, full_matrices=False)
        core = left.T @ result @ right.T
        torch.testing.assert_close(core, core.diag().diag(), rtol=0, atol=1e-3)
        assert 0.6 < core.diag().min() <= core.diag().max() < 1.3


def test_muon_fits_a_convolution_and_survives_a_zero_gradient():
    torch.manual_seed(0)
    weight, target = nn.Parameter(torch.zeros(16, 16, 3)), 0.1 * torch.randn(16, 16, 3)
    optimizer = Muon([weight], lr=0.02, weight_decay=0)
    for step in range(100):
        weight.grad = (weight - target).detach() * bool(step)
        optimizer.step()
    assert (weight - target).norm() < 0.15 * target.norm()


@pytest.mark.parametrize("shape", [(16, 16), (48, 21, 3), (70, 32), (128, 64, 3)])
@pytest.mark.parametrize("scale", [1, 1e-25])
def test_muon_in_the_kernel_takes_the_steps_of_muon_in_double_precision(shape, scale):
    torch.manual_seed(0)
    start = torch.randn(shape)
    weights = [nn.Parameter(start.clone()), nn.Parameter(start.double())]
    optimizer = Muon(weights, lr=0.5, weight_decay=0.1)
    for gradient in scale * torch.randn(3, *shape):
        for weight in weights:
            weight.grad = gradient.to(weight)
        optimizer.step()
    torch.testing.assert_close(weights[0], weights[1].float(), rtol=0, atol=1e-4)


def test_the_average_follows_its_decay(robot):
    trainer = make_trainer(robot)
    live, averaged = (next(policy.parameters()) for policy in (trainer.policy, trainer.ema.policy))
    before = averaged.clone()
    live.data += 1
    trainer.ema.update(17)
    torch.testing.assert_close(averaged, before + 16**-0.75)
    assert trainer.ema.decay(10**9) == 0.9999


def test_pretrained_parameters_move_at_their_own_rate():
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 1))
    model[0].pretrained_parameters = model[0].parameters
    optimizer = Optimizer(
        model, OptimizerSettings(lr=0.1, muon_lr=1, pretrained_lr=1e-3, weight_decay=0, warmup_steps=1), 9
    )
    before = [layer.weight.clone() for layer in model]
    optimizer.backward(model(torch.ones(16)).sum())
    optimizer.step(1)
    moved = [(layer.weight - old).abs().max().item() for layer, old in zip(model, before, strict=True)]
    assert moved == pytest.approx([1e-3, 0.1], rel=1e-3)  # Adam's first step is its rate


def test_checkpoints_rank_by_score_or_else_action_error_or_else_validation_loss(tmp_path):
    metrics = MetricsLog(tmp_path, 0, Logger(tmp_path, "", 0, {}))
    for step, name in enumerate(["val_loss", "action_error", "score"], start=1):
        metrics.add({"step": step, name: 0.5})
        assert metrics.checkpoint_scores() == {step: 0.5 if name == "score" else -0.5}


def test_muon_stays_bounded_for_vanishing_gradients():
    matrix = torch.randn(16, 64, generator=torch.Generator().manual_seed(0))
    for update in orthogonalize([matrix * 10.0**-power for power in range(30)]):
        assert torch.linalg.matrix_norm(update, 2) < 1.3


@pytest.mark.parametrize("seed", range(5))
def test_padding_matrices_into_one_batch_changes_no_update(seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = [(*torch.randint(2, 40, (2,), generator=generator).tolist(), *[3] * (n % 3)) for n in range(6)]
    momenta = [torch.randn(shape, generator=generator) * 10.0**-n for n, shape in enumerate(shapes)]
    for each, update in zip(momenta, _padded_updates(momenta), strict=True):
        torch.testing.assert_close(update, _updates([each])[0], rtol=0, atol=2e-3)
