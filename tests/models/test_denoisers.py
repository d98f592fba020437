import math
from copy import deepcopy

import pytest
import torch
from safetensors.torch import load_file

from diffpolicy import UserError
from diffpolicy.models import ConditionalUnet1D, fuse
from diffpolicy.models.fused_unet import _trace_of
from diffpolicy.models.unet import CausalUnet1D
from tests.helpers import needs_cuda, reference_file


def small_unet(**options):
    torch.manual_seed(0)
    return ConditionalUnet1D(2, 5, 8, (8, 16, 32), 3, 4, **options)


def test_the_originals_weights_give_the_originals_output():
    golden = load_file(reference_file("golden/unet.safetensors"))
    unet = ConditionalUnet1D(2, 10, diffusion_step_embed_dim=32, down_dims=[16, 32, 64])
    unet.load_state_dict({k.removeprefix("weights."): v for k, v in golden.items() if k.startswith("weights.")})
    output = unet(golden["sample"], golden["timestep"], golden["global_cond"])
    torch.testing.assert_close(output, golden["output"], rtol=0, atol=1e-5)


def wave(*shape, phase):
    return torch.sin(phase + 1.7 * torch.arange(math.prod(shape), dtype=torch.float64) ** 1.1).view(shape).float()


def output_for_fixed_weights(unet):
    weights = sorted(unet.state_dict().items())
    unet.load_state_dict({name: 0.3 * wave(*values.shape, phase=n) for n, (name, values) in enumerate(weights)})
    return unet(wave(2, 4, 2, phase=1), torch.tensor([3, 70]), global_cond=wave(2, 5, phase=2)).flatten().tolist()


def test_fixed_weights_give_what_the_original_code_gave_for_them():
    expected = [
        *(-0.01437, -0.46913, -0.03692, -0.14377, -0.1047, -0.49477, 0.01168, -0.30051),
        *(-0.0361, -0.46496, -0.01179, -0.15278, -0.10846, -0.49844, 0.01144, -0.2917),
    ]
    assert output_for_fixed_weights(small_unet()) == pytest.approx(expected, abs=1e-4)


def test_the_default_size_is_the_papers():
    with torch.device("meta"):
        unet = ConditionalUnet1D(2, 40)
    assert sum(parameter.numel() for parameter in unet.parameters()) == 65_783_298
    shapes = {name: tuple(values.shape) for name, values in unet.state_dict().items()}
    assert shapes["diffusion_step_encoder.3.weight"] == (256, 1024)
    assert shapes["mid_modules.1.cond_encoder.1.weight"] == (2048, 296)
    assert shapes["up_modules.0.0.blocks.0.block.0.weight"] == (512, 2048, 5)
    assert shapes["up_modules.1.2.conv.weight"] == (256, 256, 4)


@pytest.mark.parametrize("length", [1, 10, 12, 16, 18, 50])
@pytest.mark.parametrize("mode", ["constant", "reflect"])
def test_any_horizon_comes_back_whole(length, mode):
    assert small_unet(padding_mode=mode)(torch.randn(3, length, 2), 4, torch.randn(3, 5)).shape == (3, length, 2)


@pytest.mark.parametrize("timestep", [7, 7.0, torch.tensor(7), torch.tensor([7])])
def test_every_form_of_timestep_means_the_same(timestep):
    unet, sample, cond = small_unet(), torch.randn(3, 8, 2), torch.randn(3, 5)
    expected = unet(sample, torch.tensor([7, 7, 7]), cond)
    torch.testing.assert_close(unet(sample, timestep, cond), expected)
    assert not torch.allclose(unet(sample, 7.5, cond), expected)


def test_the_condition_is_optional():
    assert ConditionalUnet1D(2, None, 8, (8,))(torch.randn(1, 4, 2), 0).shape == (1, 4, 2)


def test_each_padding_mode_changes_the_output():
    sample, cond = torch.randn(1, 16, 2), torch.randn(1, 5)
    outputs = [small_unet(padding_mode=m)(sample, 1, cond) for m in ("constant", "edge", "reflect", "circular")]
    assert len({round(output.sum().item(), 4) for output in outputs}) == 4


def test_widths_must_split_into_groups():
    with pytest.raises(UserError, match="multiples of 8"):
        ConditionalUnet1D(2, 5, 8, (12, 24))


@pytest.mark.parametrize("length", [16, 13])
@pytest.mark.parametrize("mode", ["constant", "replicate"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernel", "torch"])
def test_the_causal_unet_has_no_gradient_to_the_future(length, mode, dtype):
    unet = fuse(CausalUnet1D(2, 5, 8, (8, 16, 32), 3, mode)).to(dtype)
    sample = torch.randn(2, length, 2, dtype=dtype, requires_grad=True)
    output = unet(sample, 3, torch.randn(2, 5, dtype=dtype))
    for step in range(length):
        (gradient,) = torch.autograd.grad(output[:, step].sum(), sample, retain_graph=True)
        assert gradient[:, step + 1 :].count_nonzero() == 0
        assert gradient[:, step].all()


@needs_cuda
def test_cuda_agrees_with_the_cpu():
    unet, sample, cond = small_unet(), torch.randn(3, 10, 2), torch.randn(3, 5)
    expected = unet(sample, 4, cond)
    torch.testing.assert_close(unet.cuda()(sample.cuda(), 4, cond.cuda()).cpu(), expected, rtol=1e-2, atol=1e-2)


UNETS = [small_unet, lambda: CausalUnet1D(2, 5, 8, (8, 16), 3, "replicate")]


@pytest.mark.parametrize("make", UNETS)
def test_a_fused_copy_has_the_same_weights_output_and_gradients(make):
    plain, inputs = make(), (torch.randn(3, 9, 2), torch.tensor([1, 5, 9]), torch.randn(3, 5))
    fused = fuse(deepcopy(plain))
    torch.testing.assert_close(fused.state_dict(), plain.state_dict(), rtol=0, atol=0)
    outputs = [unet(*inputs) for unet in (fused, plain)]
    torch.testing.assert_close(*outputs)
    for output in outputs:
        output.square().mean().backward()
    torch.testing.assert_close(*([each.grad for each in unet.parameters()] for unet in (fused, plain)))


def test_fusing_leaves_a_subclass_its_own_forward():
    class Silent(ConditionalUnet1D):
        def forward(self, *inputs):
            return 0 * super().forward(*inputs)

    assert not fuse(Silent(2, None, 8, (8,)))(torch.randn(1, 4, 2), 0).any()


@pytest.mark.parametrize("make", UNETS)
@pytest.mark.parametrize(("batch", "length"), [(1, 16), (3, 16), (3, 9)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernel", "torch"])
@torch.no_grad()
def test_the_sampling_path_equals_forward_at_every_step(make, batch, length, dtype):
    unet, timesteps, cond = fuse(make()).to(dtype), torch.tensor([99, 50, 3]), torch.randn(batch, 5, dtype=dtype)
    samples = torch.randn(3, batch, length, 2, dtype=dtype)
    untouched, step = samples.clone(), unet.for_sampling(samples[0], timesteps, cond)
    for index, sample in enumerate(samples):
        torch.testing.assert_close(step(sample, index), unet(sample, timesteps[index], cond))
    assert torch.equal(samples, untouched)


@pytest.mark.parametrize("name", ["diffusion_step_encoder.1", "mid_modules.0.cond_encoder.1"])
@pytest.mark.parametrize("change", ["one weight", "data", "parameter", "timesteps"])
@torch.no_grad()
def test_the_sampling_path_keeps_nothing_that_is_out_of_date(name, change):
    unet, timesteps, sample, cond = fuse(small_unet()), torch.tensor([9, 3]), torch.randn(1, 8, 2), torch.randn(1, 5)
    before, layer = unet.for_sampling(sample, timesteps, cond)(sample, 0), unet.get_submodule(name)
    {
        "one weight": lambda: layer.weight[1, 1].add_(5),
        "data": lambda: layer.weight.data.mul_(3),
        "parameter": lambda: setattr(layer, "weight", torch.nn.Parameter(3 * layer.weight)),
        "timesteps": lambda: timesteps.add_(20),
    }[change]()
    after = unet.for_sampling(sample, timesteps, cond)(sample, 0)
    assert not torch.equal(after, before)
    torch.testing.assert_close(after, unet(sample, timesteps[0], cond))


@pytest.mark.parametrize("change", ["hook", "swap"])
@torch.no_grad()
def test_the_sampling_path_honours_a_users_changes(change):
    unet, timesteps, cond = deepcopy(fuse(small_unet())), torch.tensor([9, 3]), torch.randn(1, 5)
    assert _trace_of(unet)
    if change == "hook":
        unet.mid_modules[0].register_forward_hook(lambda module, inputs, output: 2 * output)
    else:
        film = unet.mid_modules[0].cond_encoder
        film[1] = torch.nn.Sequential(film[1], torch.nn.Tanh())
    samples = torch.randn(2, 1, 8, 2)
    step = unet.for_sampling(samples[0], timesteps, cond)
    for index, sample in enumerate(samples):
        torch.testing.assert_close(step(sample, index), unet(sample, timesteps[index], cond))


@pytest.mark.parametrize("layer", ["", "mid_modules.0", "mid_modules.0.cond_encoder.1", "final_conv.1"])
@torch.no_grad()
def test_a_hook_that_only_looks_sees_every_sampling_step(layer):
    unet, sample, outputs = fuse(small_unet()), torch.randn(1, 8, 2), []
    with unet.get_submodule(layer).register_forward_hook(lambda module, inputs, output: outputs.append(output)):
        step = unet.for_sampling(sample, torch.tensor([9, 6, 3]), torch.randn(1, 5))
        for index in range(3):
            step(sample, index)
    assert len(outputs) == 3
    assert _trace_of(unet)
