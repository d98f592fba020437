"""What the property tests share: their settings, random tensors, and NumPy as the reference."""

import numpy as np
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

NUMPY_MODES = {
    "constant": "constant",
    "replicate": "edge",
    "edge": "edge",
    "reflect": "reflect",
    "symmetric": "symmetric",
    "circular": "wrap",
}
DTYPES = [
    torch.float32,
    torch.float64,
    torch.float16,
    torch.bfloat16,
    torch.complex64,
    torch.complex128,
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.uint16,
    torch.int32,
    torch.int64,
]

modes = st.sampled_from(list(NUMPY_MODES))
dtypes = st.sampled_from(DTYPES)
width_pairs = st.tuples(st.integers(0, 3), st.integers(0, 3)) | st.tuples(st.integers(0, 9), st.integers(0, 9))


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow, HealthCheck.filter_too_much, HealthCheck.function_scoped_fixture],
    )


def shapes(min_rank=1, max_rank=6):
    return st.lists(st.integers(1, 4), min_size=min_rank, max_size=max_rank)


def generator(seed=0):
    return torch.Generator().manual_seed(seed)


def make(shape, dtype=torch.float32):
    """Small whole numbers, which every dtype holds exactly."""
    x = torch.randint(2 if dtype == torch.bool else 100, tuple(shape), generator=generator())
    return (x * (1 + 2j) if dtype.is_complex else x).to(dtype)


def numpy_pad(x, widths, mode, value=0):
    """`pad_axes`, by NumPy."""
    array = (x.float() if x.dtype == torch.bfloat16 else x).numpy()
    for axis, pair in widths.items():
        pairs = [(0, 0)] * x.ndim
        pairs[axis] = pair
        extra = {"constant_values": value} if mode == "constant" else {}
        array = np.pad(array, pairs, NUMPY_MODES[mode], **extra)
    return torch.from_numpy(array.copy()).to(x.dtype)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
