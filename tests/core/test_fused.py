import copy
import os
import platform
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from diffpolicy.core import CausalConv1d, FusedConv1d, pad
from diffpolicy.core.fused import build, native
from tests.core.strategies import seeded


@pytest.fixture(params=["kernel", "torch"])
def path(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(native, "load_kernel", lambda: None)
    elif not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    else:
        assert build.load_kernel() is not None
        monkeypatch.setattr(FusedConv1d, "_in_torch", None)


def plain(x, weight, bias, gain, offset, film, residual, *, stride, mode, causal, transposed, groups):
    """The block written out step by step, channels first."""
    x, margin = x.mT, weight.shape[-1] - (stride if transposed else 1)
    if transposed:
        y = F.conv_transpose1d(x, weight, bias, stride).narrow(-1, 0 if causal else margin // 2, x.shape[-1] * stride)
    else:
        left = margin if causal else margin // 2
        y = F.conv1d(pad(x, left=left, right=margin - left, mode=mode), weight, bias, stride)
    if groups:
        parts = y.split(1, dim=-1) if causal else [y]
        y = F.mish(torch.cat([torch.group_norm(part, groups, gain, offset) for part in parts], dim=-1))
    if film is not None:
        y = y * film[:, : y.shape[1], None] + film[:, y.shape[1] :, None]
    return y.mT if residual is None else y.mT + residual


@seeded(120)
@given(data=st.data())
def test_outputs_and_gradients_match_the_plain_steps(path, data):
    def choose(*options):
        return data.draw(st.sampled_from(options))

    torch.manual_seed(data.draw(st.integers(0, 999)))
    batch, length, inputs = choose(1, 2, 7, 37), choose(1, 2, 4, 9, 16), choose(1, 2, 13, 64, 300)
    causal, transposed, stride, size = choose(False, True), choose(False, False, True), choose(1, 2), choose(2, 3, 5)
    modes = ["constant", "replicate", *([] if causal else ["reflect", "symmetric", "circular"])]
    options = {"mode": "constant" if transposed else choose(*modes), "causal": causal, "transposed": transposed}
    groups = choose(0, 1, 4)
    outputs = choose(24, 32, 68) if groups else choose(1, 2, 16, 37)
    conv = FusedConv1d(inputs, outputs, size, stride, **options)
    norm = nn.GroupNorm(groups, outputs) if groups else None
    for parameter in norm.parameters() if norm else []:
        nn.init.normal_(parameter)
    shape = (batch, length * stride if transposed else -(-length // stride), outputs)
    x = torch.randn(batch, inputs, length).mT.requires_grad_()
    film = torch.randn(batch, 2 * outputs, requires_grad=True) if groups and choose(False, True) else None
    residual = torch.randn(shape, requires_grad=True) if choose(False, True) else None

    leaves = [x, conv.weight, conv.bias, *(norm.parameters() if norm else (None, None)), film, residual]
    expected = plain(*[t if t is None else t.double() for t in leaves], stride=stride, groups=groups, **options)
    y = conv(x, norm, film, residual)
    with torch.no_grad():
        torch.testing.assert_close(conv(x, norm, film, residual), expected.float(), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(y, expected.float(), rtol=1e-4, atol=1e-4)
    dy, leaves = torch.randn(shape), [leaf for leaf in leaves if leaf is not None]
    pairs = zip(torch.autograd.grad(y, leaves, dy), torch.autograd.grad(expected, leaves, dy.double()), strict=True)
    for ours, theirs in pairs:
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * max(1, theirs.abs().max().item()))


def test_the_causal_form_is_causal_conv1d(path):
    fused, layer = FusedConv1d(3, 5, 3, 2, causal=True), CausalConv1d(3, 5, 3, 2, padding="causal")
    layer.load_state_dict(fused.state_dict())
    x = torch.randn(2, 9, 3)
    torch.testing.assert_close(fused(x), layer(x.mT).mT)


def test_extreme_and_nan_values_behave_as_in_torch(path):
    conv, norm, x = FusedConv1d(4, 8, 3), nn.GroupNorm(2, 8), torch.randn(2, 6, 4)
    nn.init.constant_(norm.weight, 500)
    x[1, 2, 0] = torch.nan
    expected = F.mish(norm(F.conv1d(x.mT, conv.weight, conv.bias, padding=1))).mT
    torch.testing.assert_close(conv(x, norm), expected, equal_nan=True, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("change", [lambda w: w[1, 1, 1].add_(1), lambda w: w.data.mul_(2)], ids=["one", "data"])
@torch.no_grad()
def test_packed_weights_follow_a_change(path, change):
    conv, x = FusedConv1d(16, 16, 3), torch.randn(1, 4, 16)
    before = conv(x)
    change(conv.weight)
    assert not torch.equal(conv(x), before)
    assert torch.equal(conv(x), copy.deepcopy(conv)(x))


@torch.no_grad()
def test_a_weight_shared_with_a_transposed_layer_is_packed_for_each(path):
    down, up = FusedConv1d(2, 64, 3), FusedConv1d(64, 2, 3, transposed=True)
    up.weight = down.weight
    hidden = down(torch.randn(1, 5, 2))
    torch.testing.assert_close(up(hidden), F.conv_transpose1d(hidden.mT, up.weight, up.bias, padding=1).mT)


def test_a_second_derivative_is_refused_rather_than_dropped():
    if build.load_kernel() is None:
        pytest.skip("needs a C++ compiler")
    x = torch.randn(1, 5, 2, requires_grad=True)
    with pytest.raises(RuntimeError, match="DIFFPOLICY_KERNEL=0"):
        torch.autograd.grad(FusedConv1d(2, 4, 3)(x).sum(), x, create_graph=True)


def test_results_do_not_depend_on_the_thread_count():
    conv, norm, x = FusedConv1d(64, 64, 3), nn.GroupNorm(8, 64), torch.randn(50, 8, 64, requires_grad=True)
    if build.load_kernel() is None:
        pytest.skip("needs a C++ compiler")
    results = []
    for threads in (3, 1):
        torch.set_num_threads(threads)
        results.append(torch.autograd.grad(conv(x, norm), [x, conv.weight, conv.bias, norm.weight], x))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"x": torch.zeros(2, 4, 5)}, "takes"),
        ({"norm": nn.GroupNorm(1, 6)}, "norm has 6"),
        ({"norm": nn.GroupNorm(1, 8), "film": torch.zeros(1, 16)}, "film"),
        ({"film": torch.zeros(2, 16)}, "film needs a norm"),
        ({"residual": torch.zeros(2, 4, 8)}, "residual"),
    ],
)
def test_wrong_shapes_never_reach_the_kernel(arguments, named):
    with pytest.raises(ValueError, match=named):
        FusedConv1d(4, 8, 3)(**{"x": torch.zeros(2, 5, 4)} | arguments)


def test_tracers_and_other_precisions_take_the_torch_path():
    conv, x = FusedConv1d(4, 8, 3, 2, mode="reflect"), torch.randn(2, 6, 4)
    expected = conv(x)
    torch.testing.assert_close(torch.compile(conv, backend="eager", fullgraph=True)(x), expected)
    torch.testing.assert_close(torch.vmap(conv)(x[None])[0], expected)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(conv(x).float(), expected, rtol=0.05, atol=0.05)
    torch.testing.assert_close(conv.double()(x.double()).float(), expected)


def test_a_missing_compiler_is_a_warning(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.warns(UserWarning, match="Install g"):
        assert build.load_kernel.__wrapped__() is None


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("c++"), reason="needs an x86 compiler")
def test_the_sixteen_lane_build_is_right(tmp_path):
    """The compiler splits wide vectors, so AVX-512's tiling can be checked on any x86 processor."""
    environment = os.environ | {"CXX": "c++ -DKERNEL_LANES=16", "XDG_CACHE_HOME": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "plain_steps and kernel"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "1 passed" in result.stdout, result.stdout


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_a_kernel_file_that_was_cut_short_is_built_again(tmp_path, monkeypatch):
    (tmp_path / "one.cpp").write_text('extern "C" int answer() { return 42; }')
    monkeypatch.setattr(build, "SOURCES", [tmp_path / "one.cpp"])
    build._build(tmp_path / "first")
    (whole,) = (tmp_path / "first").iterdir()
    (tmp_path / "second").mkdir()
    (tmp_path / "second" / whole.name).write_bytes(whole.read_bytes()[:5000])
    assert build._build(tmp_path / "second").answer() == 42


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@torch.no_grad()
def test_16_bit_weights_round_a_little(monkeypatch):
    conv, x = FusedConv1d(130, 170, 3), torch.randn(1, 7, 130)
    monkeypatch.setattr("diffpolicy.core.fused.block.describe_layer", native.describe_layer.__wrapped__)
    exact = copy.deepcopy(conv)(x)
    monkeypatch.setenv("DIFFPOLICY_WEIGHT_BITS", "16")
    assert 1e-6 < (conv(x) - exact).abs().max() < 1e-4
