import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from diffpolicy.core import letterbox, random_crop, random_shift, resize
from tests.core.strategies import (
    DTYPES,
    assert_same,
    dtypes,
    generator,
    make,
    modes,
    numpy_pad,
    seeded,
    shapes,
)


def test_resize_is_antialiased_and_rounds_integers():
    images = make((2, 3, 20, 30), torch.uint8)
    expected = F.interpolate(images.float(), (7, 40), mode="bilinear", antialias=True)
    assert_same(resize(images.float(), (7, 40)), expected)
    assert_same(resize(images, (7, 40)), expected.round().to(torch.uint8))
    assert resize(images, (20, 30)) is images


@pytest.mark.parametrize("dtype", DTYPES)
def test_letterbox_keeps_dtype_and_leading_axes(dtype):
    for leading in [(), (3,), (2, 2, 3), (0, 3)]:
        boxed = letterbox(torch.ones(*leading, 4, 8, dtype=dtype), (4, 4))
        assert_same(boxed, torch.tensor([[0], [1], [1], [0]]).to(dtype).expand(*leading, 4, 4))


def test_letterbox_centres_between_bars():
    boxed = letterbox(torch.full((3, 64, 48), 255, dtype=torch.uint8), 16, value=114)
    assert boxed[0, 0].tolist() == [114] * 2 + [255] * 12 + [114] * 2
    assert letterbox(torch.ones(1, 1, 100), (4, 4)).sum() == 4  # a sliver keeps one line


@seeded(60)
@given(shape=shapes(3, 5), max_shift=st.integers(0, 3), dtype=dtypes, mode=modes)
def test_each_row_is_one_window_of_its_padded_self(shape, max_shift, dtype, mode):
    images = make(shape, dtype)
    shifted = random_shift(images, max_shift, generator(), mode=mode)
    assert (shifted.shape, shifted.dtype) == (images.shape, dtype)
    padded = numpy_pad(images, {-2: (max_shift, max_shift), -1: (max_shift, max_shift)}, mode)
    height, width = shape[-2:]
    for row, source in zip(shifted, padded, strict=True):
        corners = itertools.product(range(2 * max_shift + 1), repeat=2)
        assert any(torch.equal(row, source[..., y : y + height, x : x + width]) for y, x in corners)


def test_crops_reach_every_place_and_depend_on_the_generator_alone():
    images = torch.arange(20).view(4, 5).expand(200, 4, 5)
    global_state = torch.get_rng_state()
    crops = random_crop(images, (3, 3), generator(1))
    assert set(crops[:, 0, 0].tolist()) == {0, 1, 2, 5, 6, 7}
    assert_same(crops, random_crop(images, (3, 3), generator(1)))
    assert not torch.equal(crops, random_crop(images, (3, 3), generator(2)))
    assert_same(torch.get_rng_state(), global_state)


def test_shifts_are_differentiable():
    images = make((3, 2, 3, 4), torch.float64).requires_grad_()
    assert_same(random_shift(images, 2, generator()), random_shift(images.detach(), 2, generator()))
    assert torch.autograd.gradcheck(lambda x: random_shift(x, 2, generator()), images, fast_mode=True)


def test_shifts_keep_channels_last_and_take_an_empty_batch():
    images = make((4, 3, 5, 5))
    shifted = random_shift(images.contiguous(memory_format=torch.channels_last), 2, generator())
    assert shifted.is_contiguous(memory_format=torch.channels_last)
    assert_same(shifted, random_shift(images, 2, generator()))
    assert random_shift(images[:0], 2, generator()).shape == (0, 3, 5, 5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: resize(x, (0, 4)), "size must be at least 1"),
        (lambda x: resize(x, (4, 4, 3)), "one integer or 2"),
        (lambda x: letterbox(x[..., :0], 4), "at least one pixel"),
        (lambda x: random_crop(x, (5, 4), generator()), "Cannot crop 5 x 4"),
        (lambda x: random_shift(x, -1, generator()), "max_shift must be at least 0"),
        (lambda x: random_shift(x[0], 1, generator()), r"\(B, ..., H, W\)"),
    ],
)
def test_bad_arguments_are_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(2, 4, 4))
