import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from diffpolicy.core import resize
from diffpolicy.core.fused import build, camera
from diffpolicy.core.fused.resize import suits_resize
from diffpolicy.models.encoders.causal_video import CausalLayer, CausalVideoEncoder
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


def test_the_encoders_gradients_do_not_depend_on_the_thread_count():
    stack, frames, results = CausalVideoEncoder(2).stack, torch.randn(5, 3, 2, 16, 16), []
    for threads in (3, 1):
        torch.set_num_threads(threads)
        results.append(torch.autograd.grad(stack(frames).square().sum(), list(stack.parameters())))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_recolouring_is_the_same_in_the_kernel_and_in_torch():
    frames, mixes = torch.randint(256, (3, 2, 3, 9, 11), dtype=torch.uint8), torch.randn(3, 7, 3) / 300
    torch.testing.assert_close(camera.recolour(frames, mixes), camera.recolour(frames, mixes.double()).float())


@seeded(60)
@given(sizes=st.tuples(*[st.integers(1, 70)] * 4), channels=st.integers(1, 4), seed=st.integers(0, 99))
def test_resized_bytes_are_the_rounded_floats(sizes, channels, seed):
    frames = torch.randint(256, (2, *sizes[:2], channels), dtype=torch.uint8, generator=torch.manual_seed(seed))
    images = frames.movedim(-1, 1)
    assert suits_resize(images)
    assert (resize(images, sizes[2:]) - resize(images.double(), sizes[2:])).abs().max() <= 0.501
