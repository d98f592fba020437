import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from diffpolicy.core import pad, pad_axes
from tests.core.strategies import (
    DTYPES,
    NUMPY_MODES,
    assert_same,
    dtypes,
    make,
    numpy_pad,
    seeded,
    shapes,
    width_pairs,
)

every_mode = pytest.mark.parametrize("mode", NUMPY_MODES)
SIDES = [("left", "right"), ("top", "bottom"), ("front", "back")]


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("constant", [0, 0, 1, 2, 3, 0, 0]),
        ("replicate", [1, 1, 1, 2, 3, 3, 3]),
        ("reflect", [3, 2, 1, 2, 3, 2, 1]),
        ("symmetric", [2, 1, 1, 2, 3, 3, 2]),
        ("circular", [2, 3, 1, 2, 3, 1, 2]),
    ],
)
def test_each_mode_by_example(mode, expected):
    assert pad(torch.tensor([1, 2, 3]), left=2, right=2, mode=mode).tolist() == expected


@every_mode
@seeded(60)
@given(shape=shapes(), dtype=dtypes, pairs=st.lists(width_pairs, min_size=1, max_size=3))
def test_named_sides_match_numpy(mode, shape, dtype, pairs):
    x, pairs = make(shape, dtype), pairs[: len(shape)]
    sides = {name: width for i, pair in enumerate(pairs) for name, width in zip(SIDES[i], pair, strict=True)}
    widths = {-1 - i: pair for i, pair in enumerate(pairs)}
    assert_same(pad(x, **sides, mode=mode), numpy_pad(x, widths, mode))


@every_mode
@seeded(60)
@given(shape=shapes(), dtype=dtypes, data=st.data())
def test_any_axes_and_strides_match_numpy(mode, shape, dtype, data):
    x = make(shape, dtype).permute(data.draw(st.permutations(range(len(shape)))))
    widths = data.draw(st.dictionaries(st.integers(0, x.ndim - 1), width_pairs, max_size=3))
    value = int(mode == "constant")
    assert_same(pad_axes(x, widths, mode=mode, value=value), numpy_pad(x, widths, mode, value))


@every_mode
def test_images_of_every_dtype_match_numpy_around_the_widest_that_torch_takes(mode):
    for dtype in DTYPES:
        x = make((2, 3, 4, 5), dtype)
        for width in (1, 3, 4, 5, 6):
            assert_same(pad(x, top=width, right=1, mode=mode), numpy_pad(x, {2: (width, 0), 3: (0, 1)}, mode))
            assert_same(pad(x, left=width, mode=mode), numpy_pad(x, {3: (width, 0)}, mode))


@every_mode
@pytest.mark.parametrize(("rank", "layout"), [(4, torch.channels_last), (5, torch.channels_last_3d)])
def test_channels_last_is_kept(mode, rank, layout):
    x = make((2, 3, 4, 5, 3)[:rank]).contiguous(memory_format=layout)
    for widths in ({-1: (1, 2), -2: (2, 0)}, {-1: (7, 0)}, {-3: (1, 1)}, {1: (1, 2)}, {0: (1, 0)}, {}):
        padded = pad_axes(x, widths, mode=mode)
        assert padded.is_contiguous(memory_format=layout)
        assert_same(padded, numpy_pad(x, widths, mode))
    assert pad(x, left=1, top=1, mode=mode).is_contiguous(memory_format=layout)


@every_mode
@pytest.mark.parametrize("width", [1, 5])
def test_gradcheck(mode, width):
    x = make((2, 2, 3), torch.float64).requires_grad_()

    def function(x):
        return pad(x, left=width, right=2, top=1, mode=mode)

    assert torch.autograd.gradcheck(function, x)
    assert torch.autograd.gradgradcheck(function, x, fast_mode=True)


def test_a_tensor_value_broadcasts_and_learns():
    x = make((3, 2, 2), torch.float64).requires_grad_()
    colour = torch.tensor([1.0, 2.0, 3.0], dtype=torch.float64).view(3, 1, 1).requires_grad_()
    assert pad(x, left=1, value=colour)[:, 0, 0].tolist() == [1, 2, 3]
    assert torch.autograd.gradcheck(lambda x, value: pad(x, left=1, top=2, value=value), (x, colour))


@pytest.mark.parametrize(
    ("shape", "modes"),
    [
        ((5,), {-1: "edge"}),
        ((2, 5, 3), {-2: "edge"}),
        ((3, 5, 5), {-1: "reflect", -2: "reflect"}),
        ((2, 3, 5, 5), {-1: "reflect"}),
        ((1, 2, 4, 5, 5), {-1: "reflect", -2: "reflect", -3: "edge"}),
    ],
)
def test_auto_reflects_images_and_replicates_the_rest(shape, modes):
    x = expected = make(shape)
    for axis, mode in modes.items():
        expected = numpy_pad(expected, {axis: (2, 1)}, mode)
    assert_same(pad_axes(x, dict.fromkeys(modes, (2, 1)), mode="auto"), expected)


@every_mode
def test_the_result_never_shares_memory(mode):
    x = make((2, 3, 3))
    for padded in (pad(x, mode=mode), pad_axes(x, {}, mode=mode), pad_axes(x, {-1: (0, 0)}, mode=mode)):
        assert_same(padded, x)
        assert padded.data_ptr() != x.data_ptr()


@every_mode
def test_empty_axes(mode):
    assert pad(torch.empty(0, 3, 4), left=2, mode=mode).shape == (0, 3, 6)
    assert pad_axes(torch.empty(2, 0, 4), {1: (0, 0), 2: (1, 1)}, mode=mode).shape == (2, 0, 6)
    if mode == "constant":
        assert pad(torch.empty(0), left=2, value=7).tolist() == [7, 7]
    else:
        with pytest.raises(ValueError, match="nothing to copy"):
            pad(torch.empty(2, 0), left=1, mode=mode)


@every_mode
def test_autocast_leaves_the_dtype_alone(mode):
    with torch.autocast("cpu"):
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            assert pad(make((1, 2, 4, 4), dtype), left=1, mode=mode).dtype == dtype


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (torch.int64, 2**63 - 1),
        (torch.int64, 3.0),
        (torch.uint8, np.uint8(255)),
        (torch.bool, True),
        (torch.float16, 65504),
        (torch.float16, float("-inf")),
        (torch.complex64, 1 + 2j),
    ],
)
def test_values_that_fit_are_stored_exactly(dtype, value):
    assert pad(make((1,), dtype), left=1, value=value)[0].item() == value


def test_nan_is_a_value():
    assert pad(torch.ones(1), left=1, value=float("nan"))[0].isnan()


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (torch.int64, 0.5),
        (torch.int64, 2**63),
        (torch.int32, float("nan")),
        (torch.int32, float("inf")),
        (torch.uint8, -1),
        (torch.uint8, 256),
        (torch.bool, 2),
        (torch.float16, 1e6),
        (torch.float16, 1e-10),
        (torch.float32, 1j),
        (torch.complex64, 1e300j),
    ],
)
def test_values_that_do_not_fit_are_refused(dtype, value):
    with pytest.raises(ValueError, match="cannot hold"):
        pad(make((1, 2, 2), dtype), left=1, value=value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"left": -1}, "left must be at least 0"),
        ({"back": -1}, "back must be at least 0"),
        ({"top": 1.0}, "top must be an integer"),
        ({"right": True}, "right must be an integer"),
        ({"mode": "wrap"}, "Did you mean 'circular'"),
        ({"mode": None}, "Unknown padding mode"),
        ({"mode": "reflect", "value": 1}, "ignores value"),
        ({"value": "red"}, "a number or a tensor"),
        ({"left": 1, "value": torch.ones(5)}, "does not broadcast"),
        ({"left": 1, "value": torch.tensor(1j)}, "cannot fill"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    with pytest.raises(ValueError, match=message):
        pad(torch.ones(3, 3, 3), **arguments)


@pytest.mark.parametrize(
    ("widths", "message"),
    [
        ({2: (1, 1)}, "no axis 2"),
        ({1: (1, 1), -1: (1, 1)}, "same one"),
        ({0: 1}, r"\(before, after\)"),
        ({0: (-1, 0)}, "at least 0"),
        ((1, 1), "widths must be"),
    ],
)
def test_bad_axes_are_explained(widths, message):
    with pytest.raises(ValueError, match=message):
        pad_axes(torch.ones(3, 3), widths)


def test_a_side_needs_its_axis():
    with pytest.raises(ValueError, match="top and bottom pad axis -2"):
        pad(torch.ones(3), top=1)


def test_numpy_integers_are_widths():
    assert pad(torch.ones(3), left=np.int64(2)).shape == (5,)
