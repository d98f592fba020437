import json
from itertools import product

import numpy as np
import pytest
import torch

import diffpolicy
from diffpolicy import UserError
from diffpolicy.policy.io.storage import save_policy
from tests.helpers import make_policy, make_trainer, random_obs


@pytest.fixture(scope="module")
def policy(robot):
    return make_policy(robot, "process.noise_scale=1", "policy.n_obs_steps=2")


@pytest.mark.parametrize(
    ("denoiser", "process", "encoder"),
    [
        *product(["unet", "causal_unet", "transformer", "mlp"], ["diffusion", "flow"], ["small_cnn", "causal_video"]),
        *[("unet", "diffusion", "resnet18"), ("transformer", "flow", "resnet18")],  # seconds each
    ],
)
def test_every_combination_learns_saves_and_predicts(robot, tmp_path, denoiser, process, encoder):
    trainer = make_trainer(
        robot,
        f"denoiser={denoiser}",
        f"process={process}",
        f"encoder={encoder}",
        "optimizer.name=adamw",
        "image.resize=[33,33]",
    )
    policy, batch, losses = trainer.policy, trainer.windows.batch(torch.arange(4)), []
    for _ in range(3):
        losses.append(policy.compute_loss(batch, torch.Generator().manual_seed(0)))
        trainer.optimizer.zero_grad()
        trainer.optimizer.backward(losses[-1])
        trainer.optimizer.step(1)
    assert losses[-1] < losses[0]
    assert all(parameter.grad is not None for parameter in policy.parameters())
    save_policy(policy, tmp_path / "policy")
    obs = random_obs(policy, 2, 2)
    chunk = diffpolicy.load(tmp_path / "policy", "cpu").predict(obs, seed=0)
    assert chunk.shape == (2, policy.n_action_steps, 3)
    np.testing.assert_allclose(chunk, policy.eval().predict(obs, seed=0), atol=1e-5)


def test_the_first_action_belongs_to_the_newest_observation(robot):
    policy = make_policy(robot, "policy.bounded=false")
    policy.process.sample = lambda *arguments: policy.action_normalizer(torch.arange(16.0).view(1, 16, 1))
    assert policy.predict(random_obs(policy, 1, 2))[0, :, 0] == pytest.approx(
        range(1, 1 + policy.n_action_steps), abs=1e-5
    )


def test_seeds_and_noise(policy):
    obs, noise = random_obs(policy, 2, 2), np.random.default_rng(0).normal(size=(2, 16, 3))
    assert np.array_equal(policy.predict(obs, seed=1), policy.predict(obs | {"unused": "anything"}, seed=1))
    assert not np.array_equal(policy.predict(obs, seed=1), policy.predict(obs, seed=2))
    assert not np.array_equal(policy.predict(obs), policy.predict(obs))
    assert np.array_equal(policy.predict(obs, noise=noise), policy.predict(obs, noise=noise, seed=5))


@pytest.mark.parametrize("sampler", ["ddim", "ddpm"])
def test_a_noise_scale_of_zero_is_repeatable_and_leaves_given_noise_alone(robot, sampler):
    policy = make_policy(robot, "process.noise_scale=0", f"process.sampler={sampler}")
    obs = random_obs(policy, 1, 2)
    assert np.array_equal(policy.predict(obs), policy.predict(obs, noise=np.zeros((1, 16, 3))))
    assert not np.array_equal(policy.predict(obs), policy.predict(obs, noise=np.ones((1, 16, 3))))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"joints": np.zeros((1, 4))}, r"'joints' has shape \(1, 4\)"),
        ({"joints": np.zeros((3, 2, 4))}, "differ in batch size"),
        ({"joints": np.full((1, 2, 4), np.nan)}, "'joints' holds a NaN"),
        ({"joints": "text"}, "'joints' is not an array"),
        ({"wrist.rgb": np.zeros((1, 2, 16, 20, 3))}, "uint8"),
        ({"wrist.rgb": np.zeros((1, 2, 3, 16, 20), np.uint8)}, "16, 20, 3"),
    ],
)
def test_bad_observations_are_named(policy, change, named):
    with pytest.raises(UserError, match=named):
        policy.predict(random_obs(policy, 1, 2) | change)


def test_the_agent_repeats_the_first_frame_then_slides(robot):
    policy = make_policy(robot, "policy.n_obs_steps=2", "policy.n_action_steps=1", "process.noise_scale=0")
    video, agent = random_obs(policy, 3), policy.agent()
    reused = {key: values[0].copy() for key, values in video.items()}  # as a camera driver reuses its buffer
    for _ in range(2):
        for window in ([0, 0], [0, 1], [1, 2]):
            for key, values in video.items():
                reused[key][:] = values[window[1]]
            expected = policy.predict({key: values[None, window] for key, values in video.items()})
            np.testing.assert_array_equal(agent.act(reused), expected[0, 0])
        agent.reset()


def test_the_agent_plays_a_chunk_out_and_a_reset_drops_it(policy):
    moment, agent = random_obs(policy), policy.agent(seed=4)
    chunk = policy.predict({key: np.stack([values] * 2)[None] for key, values in moment.items()}, seed=4)[0]
    np.testing.assert_array_equal([agent.act(moment) for _ in range(3)], chunk[:3])
    agent.reset()
    np.testing.assert_array_equal([agent.act(moment) for _ in chunk], chunk)


@pytest.mark.parametrize("history", ["null", "3"])
def test_a_streaming_agent_encodes_each_frame_once_and_acts_as_the_window_does(robot, history):
    options = ["encoder=causal_video", "policy.n_obs_steps=6", "policy.n_action_steps=2", "process.noise_scale=0"]
    policy = make_policy(robot, *options, f"image.history={history}", "image.resize=[12,12]", "image.crop=[10,10]")
    video, agent, encoded = random_obs(policy, 12), policy.agent(), []
    with policy.encoder.camera_encoders[0].layers[0].register_forward_hook(lambda m, x, y: encoded.append(y.shape[2])):
        actions = [agent.act({key: values[step] for key, values in video.items()}) for step in range(12)]
    assert encoded == [1] * 12
    for step in range(0, 12, 2):
        window = np.arange(step - 5, step + 1).clip(0)
        expected = policy.predict({key: values[None, window] for key, values in video.items()})[0]
        np.testing.assert_allclose(actions[step : step + 2], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"format_version": 99}, "Upgrade diffpolicy"),
        ({"format_version": None}, "has no format_version"),
        ({"denoiser": {"name": "os.system"}}, "no denoiser named 'os.system'"),
        ({"action_dim": 5}, "action_columns must describe 5"),
        ({"action_dim": 5, "action_columns": None, "robot": None}, "do not fit"),
    ],
)
def test_a_changed_config_is_explained(policy, tmp_path, change, named):
    save_policy(policy, tmp_path / "policy")
    path = tmp_path / "policy/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=named):
        diffpolicy.load(tmp_path / "policy")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_truncated_file_is_named(policy, tmp_path, name):
    save_policy(policy, tmp_path / "policy")
    path = tmp_path / "policy" / name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match=f"Cannot read .*{name}"):
        diffpolicy.load(tmp_path / "policy")
