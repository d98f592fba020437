import pytest
import torch
from diffusers import DDIMScheduler, DDPMScheduler

from diffpolicy.processes import Process
from diffpolicy.processes.diffusion import Diffusion
from diffpolicy.processes.flow import TIME_SCALE, FlowMatching
from tests.policies import POLICY, tiny_policy

PREDICTIONS = ["epsilon", "v_prediction", "sample"]
COND, LIMIT = torch.zeros(3, 1), torch.tensor(1.0)


def scheduler_of(process):
    return DDPMScheduler(**process._settings)


def diffusion(prediction, sampler="ddim", steps=10, clip=True):
    return Diffusion(100, "squaredcos_cap_v2", prediction, clip, None, sampler, steps, 1.0)


def oracle(process, target):
    """The ideal denoiser when the data is the single point `target`."""

    def denoise(x, timestep, cond):
        if isinstance(process, FlowMatching):
            return (x - target) / (timestep.reshape(-1, 1, 1) / TIME_SCALE)
        alpha = scheduler_of(process).alphas_cumprod[timestep].reshape(-1, 1, 1)
        epsilon = (x - alpha.sqrt() * target) / (1 - alpha).sqrt()
        velocity = alpha.sqrt() * epsilon - (1 - alpha).sqrt() * target
        return {"epsilon": epsilon, "v_prediction": velocity, "sample": target}[process.prediction_type]

    return denoise


@pytest.mark.parametrize("prediction", PREDICTIONS)
@pytest.mark.parametrize(("sampler", "steps"), [("ddim", 1), ("ddim", 10), ("ddpm", 7), ("ddpm", 100)])
def test_sampling_matches_diffusers(prediction, sampler, steps):
    def denoiser(x, timestep, cond):
        return torch.sin(0.7 * x + timestep / 50)

    scheduler = {"ddim": DDIMScheduler, "ddpm": DDPMScheduler}[sampler](
        100,
        beta_schedule="squaredcos_cap_v2",
        prediction_type=prediction,
        timestep_spacing="leading" if prediction == "epsilon" else "trailing",
    )
    scheduler.set_timesteps(steps)
    noise = expected = torch.randn(3, 4, 2, generator=torch.Generator().manual_seed(0))
    theirs, ours = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)
    for timestep in scheduler.timesteps:
        expected = scheduler.step(denoiser(expected, timestep, COND), timestep, expected, generator=theirs).prev_sample
    process = diffusion(prediction, sampler, steps)
    sample = process.sample(denoiser, COND, noise, lambda: torch.randn(3, 4, 2, generator=ours), LIMIT)
    torch.testing.assert_close(sample, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("steps", [3, 30, 60, 61, 99])
def test_any_step_count_visits_the_noise_level_that_it_names(steps):
    process, noise, visited = diffusion("sample", steps=steps), torch.randn(3, 4, 2), []

    def denoiser(x, timestep, cond):
        visited.append(int(timestep))
        torch.testing.assert_close(x, (1 - scheduler_of(process).alphas_cumprod[timestep]).sqrt() * noise)
        return torch.zeros_like(x)

    process.sample(denoiser, COND, noise, None, LIMIT)
    assert visited[0] == 99
    assert len(set(visited)) == steps


@pytest.mark.parametrize("process", [*map(diffusion, PREDICTIONS), FlowMatching(1, 1.0), FlowMatching(10, 1.0)])
def test_the_ideal_denoiser_has_no_loss_and_samples_its_data(process):
    generator = torch.Generator().manual_seed(0)
    target = torch.rand(3, 4, 2, generator=generator)
    denoiser = oracle(process, target)
    noisy, timestep, wanted = process.noised(target, generator)
    assert (denoiser(noisy, timestep, COND) - wanted).square().mean() < 1e-8
    sample = process.sample(denoiser, COND, torch.randn(3, 4, 2), None, LIMIT)
    torch.testing.assert_close(sample, target, rtol=0, atol=1e-4)


def test_a_masked_loss_is_the_mean_over_real_steps():
    policy, actions = tiny_policy(), torch.tensor([[[1.0], [3.0], [100.0]]])
    policy.denoiser.forward = lambda x, t, c: torch.zeros_like(x)
    arguments = {"joints": torch.zeros(1, 2, 4)}, None, diffusion("sample").noised(actions, torch.Generator())
    assert policy.denoising_loss(*arguments, mask=torch.tensor([[True, True, False]]))[0] == 5
    assert policy.denoising_loss(*arguments, mask=None)[0] > 3000


def test_far_waypoints_count_less_by_equal_factors():
    policy, actions = tiny_policy(policy=POLICY | {"far_weight": 0.25}), torch.tensor([[[1.0], [3.0], [10.0]]])
    policy.denoiser.forward = lambda x, t, c: torch.zeros_like(x)
    arguments = {"joints": torch.zeros(1, 2, 4)}, None, diffusion("sample").noised(actions, torch.Generator())
    assert policy.denoising_loss(*arguments, mask=None)[0].item() == pytest.approx((1 + 9 / 2 + 100 / 4) / 1.75)


@pytest.mark.parametrize("prediction", PREDICTIONS)
def test_a_small_error_of_the_denoiser_stays_small_in_a_few_steps(prediction):
    process, inputs = diffusion(prediction, steps=5), []
    ideal = oracle(process, torch.zeros(3, 4, 2))

    def denoiser(x, timestep, cond):
        inputs.append(x.abs().max())
        return ideal(x, timestep, cond) + 0.02

    process.sample(denoiser, COND, torch.zeros(3, 4, 2), None, torch.tensor(8.0))
    assert max(inputs) < 0.1


@pytest.mark.parametrize("process", [*map(diffusion, PREDICTIONS), diffusion("epsilon", "ddpm"), FlowMatching(10, 1.0)])
@pytest.mark.parametrize("fast_path", [True, False])
def test_inpainting_picks_the_mode_that_continues_what_is_known(process, fast_path):
    def denoiser(x, timestep, cond):
        """Knows two behaviours, all 0.5 and all -0.5, and goes for the nearer."""
        return oracle(process, 0.5 * x.mean(dim=(1, 2), keepdim=True).sign().expand_as(x))(x, timestep, cond)

    generator = torch.Generator().manual_seed(0)
    noise, known = torch.full((3, 4, 2), -0.05), torch.full((3, 4, 2), 0.5)
    weights = torch.tensor([[1.0, 1, 1, 0], [1, 1, 1, 0], [0, 0, 0, 0]])[..., None]
    with torch.set_grad_enabled(not fast_path):
        sample = process.inpaint(
            denoiser, COND, noise, lambda: 0.01 * torch.randn(3, 4, 2, generator=generator), LIMIT, known, weights
        )
    torch.testing.assert_close(sample, torch.cat([known[:2], -known[2:]]), rtol=0, atol=1e-4)


def test_a_process_that_only_samples_is_still_held_to_what_is_known():
    class Constant(Process):
        corrupt = None

        def sample(self, denoiser, cond, noise, fresh_noise, limit):
            return torch.zeros_like(noise)

    weights = torch.tensor([[[1.0], [0.25], [0.0]]])
    sample = Constant().inpaint(None, COND, torch.ones(1, 3, 1), None, LIMIT, torch.full((1, 3, 1), 4.0), weights)
    assert sample.flatten().tolist() == [4, 1, 0]


def test_training_noises_actions_as_diffusers_does():
    process, (actions, noise) = diffusion("v_prediction"), torch.randn(2, 50, 4, 2)
    noisy, timestep, velocity = process.corrupt(actions, noise, torch.Generator())
    assert torch.equal(noisy, scheduler_of(process).add_noise(actions, noise, timestep))
    assert torch.equal(velocity, scheduler_of(process).get_velocity(actions, noise, timestep))


def test_a_damaged_copy_of_a_schedule_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    updates = diffusion("sample").schedule()[1]
    (kept,) = tmp_path.rglob("schedule_*.json")
    whole = kept.read_bytes()
    kept.write_bytes(whole[:99])
    assert diffusion("sample").schedule()[1] == updates
    assert kept.read_bytes() == whole


@pytest.mark.parametrize("sampler", ["ddim", "ddpm"])
def test_keeping_modes_takes_the_rarer_way_as_often_as_shown_and_leaves_less_noise(sampler):
    """Under the ideal denoiser of two ways, at -1 and at 1, of which the first is shown one time in four."""
    ways, shares, jitter = torch.tensor([-1.0, 1.0]), torch.tensor([0.25, 0.75]), 0.1

    def sample(noise_scale, keep_modes):
        process = Diffusion(
            100, "squaredcos_cap_v2", "sample", False, None, sampler, 20, noise_scale, keep_modes=keep_modes
        )
        generator, alpha_bars = torch.Generator().manual_seed(0), scheduler_of(process).alphas_cumprod

        def denoise(x, timestep, cond):
            alpha_bar = alpha_bars[timestep].reshape(-1, 1, 1, 1)
            errors, variance = x[..., None] - alpha_bar.sqrt() * ways, alpha_bar * jitter**2 + 1 - alpha_bar
            chances = (shares.log() - errors.square().sum(1, keepdim=True) / (2 * variance)).softmax(-1)
            return (chances * (ways + alpha_bar.sqrt() * jitter**2 / variance * errors)).sum(-1)

        def noise():
            return process.start_scale * torch.randn(1000, 16, 1, generator=generator)

        chunks = process.sample(denoise, torch.zeros(1000, 1), noise(), noise, LIMIT)
        return (chunks.mean(1) < 0).float().mean().item(), chunks.std(1).mean().item()

    (_, whole), (rarer, kept), (collapsed, _) = sample(1.0, True), sample(0.1, True), sample(0.1, False)
    assert rarer == pytest.approx(0.25, abs=0.05)
    assert collapsed < 0.02
    assert kept < whole / 4
    assert [sample(scale, True) for scale in (0.0, 1.0)] == [sample(scale, False) for scale in (0.0, 1.0)]
