import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from diffpolicy.core import resize
from diffpolicy.core.fused import build
from diffpolicy.core.fused.frames import recolour, repaint
from diffpolicy.core.fused.resize import suits_resize
from diffpolicy.models.encoders.augmentation import shift
from diffpolicy.models.encoders.causal_video import CausalLayer, CausalVideoEncoder
from diffpolicy.utils.random import BatchRandom, new_generator
from tests.core.strategies import seeded

pytestmark = pytest.mark.skipif(build.load_kernel() is None, reason="needs a C++ compiler")


@pytest.mark.parametrize(
    ("history", "channels", "strides", "size"),
    [(2, [16, 32, 32], [2, 2, 1], (24, 32)), (1, [48, 16], [1, 3], (7, 13)), (7, [16, 16], [2, 1], (9, 5))],
)
def test_the_encoder_and_its_gradients_match_the_plain_steps_in_the_kernel(
    history, channels, strides, size, monkeypatch
):
    torch.manual_seed(0)
    encoder, frames = CausalVideoEncoder(history, channels, strides, 16), torch.randn(3, history, 3, *size)
    for layer in encoder.layers:
        nn.init.normal_(layer.norm.weight)
        nn.init.normal_(layer.norm.bias)
    exact = copy.deepcopy(encoder).double()
    expected = exact(frames.double())
    monkeypatch.setattr(CausalLayer, "_activate", None)
    features = encoder(frames)
    torch.testing.assert_close(features, expected.float())
    dy = torch.randn_like(features)
    ours = torch.autograd.grad(features, list(encoder.parameters()), dy)
    theirs = torch.autograd.grad(expected, list(exact.parameters()), dy.double())
    torch.testing.assert_close(ours, [gradient.float() for gradient in theirs], rtol=1e-3, atol=1e-5)


@seeded(25)
@given(size=st.tuples(st.integers(5, 30), st.integers(5, 30)), history=st.integers(1, 3), stride=st.integers(1, 2))
def test_products_in_bfloat16_differ_only_by_its_rounding(size, history, stride):
    torch.manual_seed(0)
    encoder, results = CausalVideoEncoder(history, [16, 32, 32], [2, stride, 1], 16), []
    for layer in encoder.layers:
        nn.init.constant_(layer.norm.bias, 3.0)  # or rounding would switch some of the ReLUs
    frames, dy = torch.randn(3, history, 3, *size), torch.randn(3, 1, 32)
    for encoder.in_bfloat16 in (False, True):
        features = encoder(frames)
        results.append([features, *torch.autograd.grad(features, [each.conv.weight for each in encoder.layers], dy)])
    for exact, rounded in zip(*results, strict=True):
        assert 0 < (rounded - exact).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize("in_bfloat16", [False, True])
def test_the_encoders_gradients_do_not_depend_on_the_thread_count(in_bfloat16):
    encoder, frames, results = CausalVideoEncoder(2), torch.randn(5, 2, 3, 16, 16), []
    encoder.in_bfloat16 = in_bfloat16
    for threads in (3, 1):
        torch.set_num_threads(threads)
        results.append(torch.autograd.grad(encoder(frames).square().sum(), list(encoder.stack.parameters())))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_recolouring_is_the_same_in_the_kernel_and_in_torch():
    frames, mixes = torch.randint(256, (3, 2, 3, 9, 11), dtype=torch.uint8), torch.randn(3, 7, 3) / 300
    torch.testing.assert_close(recolour(frames, mixes), recolour(frames, mixes.double()).float())


@seeded(40)
@given(height=st.integers(1, 40), width=st.integers(1, 40), most=st.integers(0, 9), seed=st.integers(0, 99))
def test_shifting_is_the_same_in_the_kernel_and_in_torch(height, width, most, seed):
    torch.manual_seed(seed)
    frames = torch.randint(256, (3, 2, 3, height, width), dtype=torch.uint8)
    ours, plain = (shift(x, most, BatchRandom(new_generator(seed), 3, slice(None))) for x in (frames, frames.float()))
    assert torch.equal(ours, plain.byte())


def test_repainting_is_the_same_in_the_kernel_and_in_torch():
    torch.manual_seed(0)
    frames, paint = torch.randint(60, 190, (3, 2, 3, 9, 21), dtype=torch.uint8), 300 * torch.rand(3, 3, 9, 21) - 20
    rest = 120 + 10 * torch.rand(3, 3), torch.tensor([0.2, 1.0, 1.4]), torch.tensor([1.0, 0.0, 1.0])
    painted = repaint(frames, paint, *rest)
    assert (painted.int() - repaint(frames, paint.double(), *rest)).abs().max() <= 1
    assert [torch.equal(*pair) for pair in zip(painted, frames, strict=True)] == [False, True, False]


@seeded(60)
@given(sizes=st.tuples(*[st.integers(1, 70)] * 4), channels=st.integers(1, 4), seed=st.integers(0, 99))
def test_resized_bytes_are_the_rounded_floats(sizes, channels, seed):
    frames = torch.randint(256, (2, *sizes[:2], channels), dtype=torch.uint8, generator=torch.manual_seed(seed))
    images = frames.movedim(-1, 1)
    assert suits_resize(images)
    assert (resize(images, sizes[2:]) - resize(images.double(), sizes[2:])).abs().max() <= 0.501
