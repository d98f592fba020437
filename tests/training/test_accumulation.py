from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from diffpolicy.policy.datasets import loss_batch
from diffpolicy.policy.transforms import Transform
from diffpolicy.registry import TRANSFORMS
from diffpolicy.training.distributed import Distributed
from tests.core.strategies import seeded
from tests.helpers import make_trainer, needs_tracing


@seeded(40)
@given(st.integers(1, 40), st.integers(1, 5), st.integers(1, 5), st.booleans())
def test_micro_batches_hold_every_row_once(rows, processes, accumulation, in_pairs):
    ranks = [Distributed(n, processes) for n in range(processes)]
    parts = [part for rank in ranks for part in rank.micro_batches(rows, accumulation, in_pairs)]
    assert not (in_pairs and any(part.start % 2 for part in parts))
    assert [row for part in parts for row in range(rows)[part]] == list(range(rows))
    assert all(part.stop > part.start for part in parts)


class Jitter(Transform):
    """As a plugin may draw: from the plain generator, in any way."""

    def augment(self, batch, generator):
        noise = torch.empty_like(batch.actions).uniform_(-9, 9, generator=generator)
        return replace(batch, actions=batch.actions + noise[torch.randperm(len(noise), generator=generator)])


@pytest.mark.parametrize(
    "options",
    [
        ["task=pusht_state", "recipe=few_demos", "train.mask_padding=true"],
        ["task=pusht_image", "process=flow", "train.noise_draws=3", "image.shift=2", "image.colour_jitter=0.2"],
        ["task=pusht_image", "train.mixup=true"],
        ["task=pusht_image", "recipe=best", "locator.every=3"],
        ["task=pusht_image", "auxiliary.keys=[keypoint]", "+transforms.own={name:jitter}"],
    ],
    ids=["transforms", "images", "mixup", "locator", "plugin"],
)
def test_accumulation_gives_the_whole_batchs_loss_and_gradients(pusht, options, monkeypatch):
    monkeypatch.setitem(TRANSFORMS._factories, "jitter", Jitter)
    results = []
    for accumulation in (1, 4):
        trainer = make_trainer(pusht, *options, "train.batch_size=7", f"train.accumulation={accumulation}")
        indices = torch.tensor([0, 1, 30, 31, 50, len(trainer.windows) - 2, len(trainer.windows) - 1])
        assert len(trainer.micro_batches) == accumulation
        loss = trainer.train_step(loss_batch(trainer.policy, trainer.windows, indices))
        results.append((loss, torch.cat([parameter.grad.flatten() for parameter in trainer.policy.parameters()])))
    (loss, gradient), (cut_loss, cut_gradient) = results
    assert cut_loss == pytest.approx(loss, rel=1e-5)
    assert (cut_gradient - gradient).norm() < 1e-4 * gradient.norm()


@needs_tracing
def test_each_part_of_a_step_compiles_as_one_graph_and_draws_what_it_would_have(robot):
    graphs, options = [], ["train.accumulation=2", "denoiser.down_dims=[8]", "image.shift=2", "image.backgrounds=0.5"]
    plain, trainer = (make_trainer(robot, f"train.compile={each}", *options) for each in (False, True))
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=lambda graph, inputs: graphs.append(graph) or graph.forward):
        for step in range(2):
            loss, expected = (each.train_step(each.load_batch(step)) for each in (trainer, plain))
            assert loss == pytest.approx(expected, rel=1e-3)
    assert len(graphs) == 3  # the augmentation, the networks and the colours' loss
