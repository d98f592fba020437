import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from diffpolicy.training.distributed import Team
from diffpolicy.training.pieces import RowsOfTheWhole, read_pieces
from tests.helpers import make_trainer

DRAWS = [
    lambda x, g: torch.rand(len(x), generator=g),
    lambda x, g: torch.randn(x.shape, generator=g),
    lambda x, g: torch.randn(3 * len(x), 2, 5, generator=g),
    lambda x, g: torch.rand(size=[len(x), 2], generator=g, dtype=torch.float64),
    lambda x, g: torch.randint(100, (len(x),), generator=g),
    lambda x, g: torch.randint(-5, 5, x.shape, generator=g),
    lambda x, g: torch.normal(1.0, 2.0, (len(x), 4), generator=g),
    lambda x, g: torch.normal(x, 0.1, generator=g),
    lambda x, g: torch.bernoulli(x, generator=g),
    lambda x, g: x.multinomial(2, generator=g),
    lambda x, g: (y := x.clone(), y.uniform_(-1, 1, generator=g), y)[-1],
    lambda x, g: torch.nn.init.normal_(x.clone(), generator=g),
    lambda x, g: x * torch.rand((), generator=g),
    lambda x, g: x[:, torch.randperm(3, generator=g)],
]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 40), st.integers(1, 5), st.permutations(DRAWS))
def test_a_row_gets_the_same_draws_however_its_batch_is_cut(rows, pieces, draws):
    values = torch.linspace(0.1, 0.9, 3 * rows).view(rows, 3)
    generator = torch.Generator().manual_seed(rows)
    whole, parts = [draw(values, generator) for draw in draws], []
    for share in torch.arange(rows).tensor_split(min(pieces, rows)):
        with RowsOfTheWhole(generator.manual_seed(rows), int(share[0]), len(share), rows):
            parts.append([draw(values[share], generator) for draw in draws])
    torch.testing.assert_close([torch.cat(column) for column in zip(*parts, strict=True)], whole, rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        ["task=pusht_state", "recipe=few_demos", "train.mask_padding=true"],
        ["task=pusht_image", "process=flow", "train.noise_draws=3", "image.shift=2", "image.colour_jitter=0.2"],
        ["task=pusht_image", "recipe=best"],
    ],
    ids=["transforms", "images", "locator"],
)
def test_accumulation_gives_the_whole_batchs_loss_and_gradients(pusht, options):
    results = []
    for accumulation in (1, 4):
        trainer = make_trainer(pusht, *options, "train.batch_size=7")
        indices = torch.tensor([0, 1, 30, 31, 50, len(trainer.training) - 2, len(trainer.training) - 1])
        pieces = read_pieces(trainer.training, indices, Team(), accumulation, trainer.mask_padding)
        assert len(pieces) == accumulation
        loss = trainer.learn(pieces)
        results.append((loss, torch.cat([parameter.grad.flatten() for parameter in trainer.policy.parameters()])))
    (loss, gradient), (cut_loss, cut_gradient) = results
    assert cut_loss == pytest.approx(loss, rel=1e-5)
    assert (cut_gradient - gradient).norm() < 1e-4 * gradient.norm()
