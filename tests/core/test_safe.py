import pytest
import torch

from diffpolicy.core import SafePadder, pad
from tests.core.strategies import assert_same, make


def test_within_its_limits_it_is_pad():
    x = make((10, 10, 10))
    sides = {"left": 3, "right": 2, "top": 1, "bottom": 3, "front": 2, "back": 1}
    assert_same(SafePadder()(x, **sides, value=5), pad(x, **sides, value=5))
    assert_same(SafePadder()(x, **sides, mode="auto"), pad(x, **sides, mode="auto"))


def test_the_limits_themselves_are_allowed():
    assert SafePadder(max_ratio=0.29, max_pad=29)(torch.ones(100), left=29, right=29).shape == (158,)


@pytest.mark.parametrize(
    ("shape", "sides", "message"),
    [
        ((10, 1000), {"top": 4}, "top=4 exceeds max_ratio=0.3"),
        ((10, 1000), {"right": 101}, "right=101 exceeds max_pad=100"),
        ((0,), {"left": 1}, "max_ratio"),
        ((10,), {"left": 10**15}, "max_pad=100 and max_ratio=0.3"),  # far too much to allocate first
    ],
)
def test_the_limit_is_named(shape, sides, message):
    with pytest.raises(ValueError, match=message):
        SafePadder()(torch.ones(shape), **sides)


def test_modes_are_limited_through_aliases_and_auto():
    padder, image = SafePadder(modes=["edge"]), torch.ones(10, 10)
    padder(image, left=1, mode="replicate")
    padder(image, left=1, mode="auto")
    for mode in ("constant", "auto"):
        with pytest.raises(ValueError, match=r"outside modes=\['edge'\]"):
            padder(image, left=1, top=1, mode=mode)


@pytest.mark.parametrize(
    "limits",
    [{"max_ratio": -1}, {"max_ratio": float("nan")}, {"max_pad": 1.5}, {"modes": "edge"}, {"modes": ["x"]}],
)
def test_bad_limits_are_refused(limits):
    with pytest.raises(ValueError, match=r"max_ratio|max_pad|mode"):
        SafePadder(**limits)
