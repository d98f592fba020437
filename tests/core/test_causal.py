import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn

from diffpolicy.core import CausalConv1d, CausalConv3d
from tests.core.strategies import assert_same, generator, seeded

LAYERS = [CausalConv1d, CausalConv3d]
padding_modes = st.sampled_from(["zeros", "replicate"])
time_settings = st.fixed_dictionaries(
    {
        "kernel_size": st.integers(1, 4),
        "stride": st.integers(1, 4),
        "dilation": st.integers(1, 3),
        "padding": st.just("causal") | st.integers(0, 3),
        "padding_mode": padding_modes,
    }
)


@pytest.fixture(autouse=True, scope="module")
def seeded_weights():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def build(layer, padding_mode, **in_time):
    if layer is CausalConv3d:
        in_space = {"kernel_size": 3, "stride": 1, "dilation": 1, "padding": 1}
        in_time = {k: v if v == "causal" else (v, in_space[k], in_space[k]) for k, v in in_time.items()}
    return layer(2, 2, **in_time, padding_mode=padding_mode, dtype=torch.float64)


def frames(layer, length):
    space = (3, 2) if layer is CausalConv3d else ()
    return torch.randn(2, 2, length, *space, dtype=torch.float64, generator=generator(length))


def stream_stack(stack, chunks):
    caches, outputs = [None] * len(stack), []
    for chunk in chunks:
        for index, conv in enumerate(stack):
            chunk, caches[index] = conv.stream(chunk, caches[index])
        outputs.append(chunk)
    return torch.cat(outputs, dim=2)


@pytest.mark.parametrize(
    ("kernel", "stride", "padding"),
    [(3, 1, (1, 1, 1)), (1, 1, (0, 0, 0)), ((3, 1, 1), 1, (1, 0, 0)), ((3, 1, 1), (2, 1, 1), (0, 0, 0))],
)
@pytest.mark.parametrize("cached", [None, 0, 1, 2, 5])
def test_the_layers_of_a_video_autoencoder(kernel, stride, padding, cached):
    """Wan2.1's four kinds of layer equal a plain Conv3d, with the same weights, given the past by hand."""
    plain = nn.Conv3d(3, 8, kernel, stride, (0, *padding[1:]))
    causal = CausalConv3d(3, 8, kernel, stride, padding)
    causal.load_state_dict(plain.state_dict())
    video = torch.randn(1, 3, 9, 8, 8)
    x, cache_x = video[:, :, 5:], None if cached is None else video[:, :, 5 - cached : 5]

    video[:, :, : 5 - (cached or 0)] = 0
    torch.testing.assert_close(causal(x, cache_x), plain(video[:, :, 5 - 2 * padding[0] :]))


def test_they_are_torch_convolutions():
    assert isinstance(CausalConv1d(1, 1, 1), nn.Conv1d)
    conv = CausalConv3d(3, 8, 3, padding=1)
    assert isinstance(conv, nn.Conv3d)
    assert conv(torch.ones(1, 3, 4, 8, 8)).shape == (1, 8, 4, 8, 8)


def test_groups_dilation_and_replication_match_torch():
    conv = CausalConv3d(4, 6, 3, 1, (2, 1, 0), (2, 1, 1), groups=2, bias=False, padding_mode="replicate")
    x = torch.randn(1, 4, 3, 5, 5)
    padded = F.pad(x, (0, 0, 1, 1, 4, 0), "replicate")
    torch.testing.assert_close(conv(x), F.conv3d(padded, conv.weight, dilation=(2, 1, 1), groups=2))


def test_causal_padding_keeps_every_size():
    conv = CausalConv3d(1, 1, (2, 4, 3), dilation=(3, 1, 2), padding="causal")
    assert conv(torch.ones(1, 1, 1, 5, 6)).shape == (1, 1, 1, 5, 6)


@pytest.mark.parametrize("layer", LAYERS)
@seeded(25)
@given(settings=time_settings)
def test_no_gradient_reaches_the_future(layer, settings):
    conv = build(layer, **settings | {"padding": "causal"})
    x = frames(layer, 9).requires_grad_()
    y = conv(x)
    for step in range(y.shape[2]):
        (gradient,) = torch.autograd.grad(y[:, :, step].sum(), x, retain_graph=True)
        now = step * settings["stride"]
        assert gradient[:, :, now].all()
        assert not gradient[:, :, now + 1 :].any()


@pytest.mark.parametrize("layer", LAYERS)
@seeded(100)
@given(settings=st.lists(time_settings, min_size=1, max_size=3), data=st.data())
def test_streamed_equals_whole(layer, settings, data):
    stack = nn.Sequential(*(build(layer, **one) for one in settings))
    x = frames(layer, data.draw(st.integers(1, 60)))
    try:
        whole = stack(x)
    except ValueError:
        assume(False)  # too short for this stack
    cuts = sorted(data.draw(st.lists(st.integers(0, x.shape[2]), max_size=12)))
    torch.testing.assert_close(stream_stack(stack, x.tensor_split(cuts, dim=2)), whole)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("kernel_size", [1, 2, 5])
def test_frame_by_frame_with_stride_gives_the_same_gradients(layer, kernel_size):
    conv = build(layer, "replicate", kernel_size=kernel_size, stride=3, padding="causal")
    x = frames(layer, 11).requires_grad_()
    streamed, whole = stream_stack([conv], x.split(1, dim=2)), conv(x)
    torch.testing.assert_close(streamed, whole)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (streamed, whole)))


def test_the_cache_stays_small_and_owns_its_memory():
    conv, cache = CausalConv1d(1, 1, 3, padding="causal"), None
    for _ in range(3):
        _, cache = conv.stream(torch.ones(1, 1, 50), cache)
        assert cache.untyped_storage().nbytes() == 2 * cache.element_size()


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("mode", ["zeros", "replicate"])
@pytest.mark.parametrize("cached", [1, 4, 6])
def test_cache_x_continues_the_sequence(layer, mode, cached):
    conv, x = build(layer, mode, kernel_size=3, dilation=2, padding="causal"), frames(layer, 9)
    torch.testing.assert_close(conv(x[:, :, cached:], x[:, :, :cached]), conv(x)[:, :, cached:])


@pytest.mark.parametrize("layer", LAYERS)
def test_gradcheck(layer):
    conv = build(layer, "replicate", kernel_size=3, padding=1)
    inputs = frames(layer, 2).requires_grad_(), frames(layer, 1).requires_grad_()
    assert torch.autograd.gradcheck(conv, inputs, fast_mode=True)


@pytest.mark.parametrize("layer", LAYERS)
def test_the_batch_axis_is_optional(layer):
    conv, x = build(layer, "zeros", kernel_size=3, padding=1), frames(layer, 4)
    torch.testing.assert_close(conv(x[0]), conv(x)[0])
    torch.testing.assert_close(conv.stream(x[0])[0], conv(x)[0])
    assert_same(conv.stream(x[0, :, :0])[0], conv(x)[0, :, :0])


def test_chunks_without_output_follow_autocast():
    with torch.autocast("cpu"):
        assert CausalConv1d(1, 1, 3).stream(torch.ones(1, 1, 1))[0].dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: CausalConv1d(1, 1, 3, padding_mode="reflect"), "later frames"),
        (lambda: CausalConv1d(1, 1, 3, padding_mode="symmetric"), "later frames"),
        (lambda: CausalConv3d(1, 1, 3, padding_mode="circular"), "later frames"),
        (lambda: CausalConv1d(1, 1, 3, padding="same"), "padding='causal'"),
        (lambda: CausalConv1d(1, 1, 3, padding=-1), "at least 0"),
        (lambda: CausalConv3d(1, 1, 3, padding=(1, 1)), "one integer or 3"),
        (lambda: CausalConv1d(1, 1, 3)(torch.ones(1, 1, 2)), "spans 3 frames"),
        (lambda: CausalConv1d(1, 1, 3)(torch.ones(1, 5, 1)), r"takes shape \(B, 1, T\)"),
        (lambda: CausalConv1d(1, 1, 3).stream(torch.ones(1, 1, 2), torch.ones(2, 1, 2)), "cannot precede"),
    ],
)
def test_bad_arguments_are_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()
