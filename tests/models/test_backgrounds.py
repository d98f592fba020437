import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from diffpolicy.core.fused.frames import UNLIKE
from diffpolicy.models.encoders.augmentation import change_background
from diffpolicy.utils.random import BatchRandom
from tests.core.strategies import seeded
from tests.recipe.recordings import auto_trainer, velocity_episodes

TABLE = (150, 110, 70)


def changed(frames, chance, seed=0, colours=(TABLE,)):
    return change_background(
        frames, colours, chance, BatchRandom(torch.Generator().manual_seed(seed), len(frames), slice(None))
    )


@seeded(20)
@given(st.integers(0, 1000), st.integers(1, 20), st.integers(1, 20), st.tuples(*[st.integers(0, 255)] * 3))
def test_only_pixels_of_the_backgrounds_colour_change(seed, height, width, colour):
    frames = torch.randint(256, (5, 2, 3, height, width), generator=torch.Generator().manual_seed(seed)).byte()
    is_object = ((frames - torch.tensor(colour)[:, None, None]).abs().amax(2, keepdim=True) >= UNLIKE).expand_as(frames)
    assert torch.equal(changed(frames, 1, seed, [colour])[is_object], frames[is_object])
    assert torch.equal(changed(frames, 0, seed, [colour]), frames)


def test_a_table_stays_or_gets_clutter_or_is_another_and_alike_at_every_step():
    frames = torch.tensor(TABLE, dtype=torch.uint8)[:, None, None].expand(400, 2, 3, 48, 64)
    result = changed(frames, 0.7)
    shares = (result != frames).any(2).float().mean((1, 2, 3))
    kinds = [shares == 0, (shares > 0) & (shares < 0.4), shares > 0.9]
    np.testing.assert_allclose([each.float().mean() for each in kinds], [0.3, 0.2, 0.5], atol=0.07)
    assert torch.equal(result[:, 0], result[:, 1])


def test_the_background_is_what_stays_and_never_an_object_that_moves_however_large():
    random, episodes = np.random.default_rng(0), velocity_episodes()
    for episode in episodes:
        episode["camera"] = frames = np.full((60, 32, 32, 3), TABLE, np.uint8)
        for frame, (y, x) in zip(frames, random.integers(21, size=(60, 2)), strict=True):
            frame[y : y + 11, x : x + 11] = 250, 0, 0
    assert {*map(tuple, auto_trainer(episodes).policy.spec.observations["camera"]["background"])} == {TABLE}
