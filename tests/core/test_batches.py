import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from diffpolicy.core import masked_mean, pad_per_sample, pad_sequences, window_indices
from tests.core.strategies import (
    DTYPES,
    NUMPY_MODES,
    assert_same,
    dtypes,
    make,
    modes,
    numpy_pad,
    seeded,
    shapes,
    width_pairs,
)

ROWS = torch.tensor([0, 5])


@seeded(80)
@given(
    windows=st.lists(st.tuples(st.integers(-9, 9), st.integers(0, 9), st.integers(1, 5)), min_size=1, max_size=4),
    length=st.integers(0, 8),
    mode=modes,
)
def test_windows_are_slices_of_the_padded_episode(windows, length, mode):
    offsets, first, sizes = torch.tensor(windows).T
    indices, mask = window_indices(first + offsets, length, first, first + sizes, mode)
    for row, (offset, begin, size) in enumerate(windows):
        window, margins = slice(20 + offset, 20 + offset + length), {0: (20, 20)}
        episode = numpy_pad(torch.arange(begin, begin + size), margins, "edge" if mode == "constant" else mode)
        assert_same(indices[row], episode[window])
        assert_same(mask[row], numpy_pad(torch.ones(size, dtype=torch.bool), margins, "constant")[window])


@seeded(100)
@given(shape=shapes(2, 4), dtype=dtypes, mode=modes, data=st.data())
def test_each_sample_is_padded_as_it_would_be_alone(shape, dtype, mode, data):
    x, value = make(shape, dtype), int(mode == "constant")
    pairs = st.lists(width_pairs, min_size=len(x), max_size=len(x)).map(torch.tensor)
    drawn = data.draw(st.dictionaries(st.integers(1, x.ndim - 1), pairs, min_size=1))
    padded, mask = pad_per_sample(x, {axis: tuple(w.T) for axis, w in drawn.items()}, mode=mode, value=value)

    real = torch.ones(shape[1 : max(drawn) + 1], dtype=torch.bool)
    for row in range(len(x)):
        widths = {axis - 1: (int(w[row, 0]), int(w.sum(1).max() - w[row, 0])) for axis, w in drawn.items()}
        assert_same(padded[row], numpy_pad(x[row], widths, mode, value))
        assert_same(mask[row], numpy_pad(real, widths, "constant"))


@pytest.mark.parametrize("mode", NUMPY_MODES)
def test_per_sample_gradcheck(mode):
    x = make((2, 3, 2), torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: pad_per_sample(x, {1: (ROWS, 1)}, mode=mode)[0], x)


def test_the_fill_value_can_be_learnt():
    token = torch.nn.Parameter(torch.zeros(2))
    pad_per_sample(torch.ones(2, 3, 2), {1: (ROWS, 0)}, value=token)[0].sum().backward()
    assert token.grad.tolist() == [10, 10]
    token.grad = None
    pad_sequences([torch.ones(1, 2), torch.ones(4, 2)], value=token)[0].sum().backward()
    assert token.grad.tolist() == [3, 3]


def test_per_sample_padding_keeps_channels_last():
    x = make((2, 3, 4, 4)).contiguous(memory_format=torch.channels_last)
    assert pad_per_sample(x, {-1: (ROWS, 0)})[0].is_contiguous(memory_format=torch.channels_last)


def test_per_sample_padding_of_nothing():
    padded, mask = pad_per_sample(torch.empty(2, 0), {1: (ROWS, 0)}, value=7)
    assert_same(padded, torch.full((2, 5), 7.0))
    assert not mask.any()
    assert pad_per_sample(torch.empty(0, 3), {1: (1, 2)})[0].shape == (0, 6)
    assert pad_per_sample(torch.empty(2, 0), {1: (0, 0)}, mode="circular")[0].shape == (2, 0)


@seeded(100)
@given(
    sizes=st.lists(st.integers(0, 5), min_size=1, max_size=4),
    trailing=shapes(0, 2),
    spare=st.none() | st.integers(0, 3),
    side=st.sampled_from(["after", "before", "both"]),
    dtype=dtypes,
    mode=modes,
)
def test_each_sequence_is_padded_as_it_would_be_alone(sizes, trailing, spare, side, dtype, mode):
    value = int(mode == "constant")
    sizes = sizes if mode == "constant" else [size + 1 for size in sizes]
    sequences = make((sum(sizes), *trailing), dtype).split(sizes)
    length = None if spare is None else max(sizes) + spare
    padded, mask = pad_sequences(sequences, length=length, side=side, mode=mode, value=value)
    for row, sequence in enumerate(sequences):
        total = max(sizes) + (spare or 0) - len(sequence)
        before = {"after": 0, "before": total, "both": total // 2}[side]
        assert_same(padded[row], numpy_pad(sequence, {0: (before, total - before)}, mode, value))
        assert mask[row].tolist() == [False] * before + [True] * len(sequence) + [False] * (total - before)


def test_masked_mean_ignores_whatever_the_padding_holds():
    mask = torch.tensor([[True, True, False], [True, False, False]])
    values = make((2, 3, 4)).masked_fill(~mask[..., None], torch.nan).requires_grad_()
    mean = masked_mean(values, mask)
    torch.testing.assert_close(mean, values[mask].mean())
    mean.backward()
    assert_same(values.grad, mask[..., None].expand(2, 3, 4) / 12)


@pytest.mark.parametrize("dtype", DTYPES)
def test_masked_mean_does_not_overflow(dtype):
    assert masked_mean(torch.ones(2, 70_000, dtype=dtype), torch.tensor([True, False])).item() == 1


def test_masked_mean_of_nothing_is_zero():
    assert masked_mean(torch.ones(2, 3), torch.zeros(2, dtype=torch.bool)) == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: window_indices(ROWS, 2, ROWS, ROWS), "episode is empty"),
        (lambda x: window_indices(ROWS.float(), 2, ROWS, ROWS + 1), "starts is torch.float32"),
        (lambda x: window_indices(ROWS, 2, ROWS[:1], ROWS + 1), "first is"),
        (lambda x: window_indices(ROWS, -1, ROWS, ROWS + 1), "length must be at least 0"),
        (lambda x: pad_per_sample(x, {0: (1, 1)}), "after axis 0"),
        (lambda x: pad_per_sample(x, {1: (-ROWS, 0)}), "at least 0, got -5"),
        (lambda x: pad_per_sample(x, {1: (ROWS / 2, 0)}), "Round computed widths"),
        (lambda x: pad_per_sample(x, {1: (ROWS[:1], 0)}), r"of shape \(2,\)"),
        (lambda x: pad_per_sample(x[:, :0], {1: (1, 0)}, mode="edge"), "nothing to copy"),
        (lambda x: pad_sequences([]), "one or more sequences"),
        (lambda x: pad_sequences([x, x.T]), "differ only in the length"),
        (lambda x: pad_sequences([x], length=1), "length must be at least 2"),
        (lambda x: pad_sequences([x, x[:0]], mode="edge"), "nothing to copy"),
        (lambda x: masked_mean(x, x), "mask must be bool"),
        (lambda x: masked_mean(x, x[0] > 0), "leading axes"),
    ],
)
def test_bad_arguments_are_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(2, 3))
