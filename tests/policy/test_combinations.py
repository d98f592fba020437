"""Every kind of input and label at once, through each way of using a policy."""

from base64 import b64encode

import numpy as np
import pytest
import torch

from diffpolicy.data.windows import Batch
from diffpolicy.deploy import RealTimeAgent
from diffpolicy.deploy.session import Session
from diffpolicy_client.controller import ChunkRequest
from tests.helpers import loss_of, needs_cuda
from tests.policies import CNN, DDIM, IMAGE, POLICY, UNET, tiny_policy

EVERYTHING = {
    "policy": POLICY | {"horizon": 8, "action_delay": 1},
    "image": IMAGE | {"resize": [12, 12], "crop": [10, 10], "shift": 1, "colour_jitter": 0.2},
    "denoiser": UNET,
    "encoder": CNN | {"name": "causal_video"},
    "process": DDIM,
    "cameras": {"top": [16, 16, 3], "wrist": [16, 16, 3], "depth": [16, 16, 1]},
    "depth_ranges": {"depth": [0.5, 2.0]},
    "clouds": {"cloud": [9, 4]},
    "cloud": {"points": 4, "channels": [4], "features": 4},
    "texts": {"task": {"size": 2, "known": {"push": b64encode(np.ones(2, "<f4").tobytes()).decode()}}},
    "vectors": {"position": [3], "rotation": [3]},
    "labels": {"corners": [2, 2], "mass": [1]},
    "auxiliary": {"keys": ["mass"]},
    "locator": {"key": "corners", "camera": "top", "view": [[0, 0], [9, 9]], "channels": [4], "strides": [2]},
    "action_dim": 7,
    "transforms": {
        "still": {"name": "history_dropout", "probability": 0.5},
        "6d": {"name": "rotation_6d", "format": "euler_xyz", "actions": [3], "observations": {"rotation": [0]}},
        "pose": {"name": "relative_pose", "position": "position", "rotation": "rotation"},
    },
}
STREAMING = EVERYTHING | {"locator": None, "labels": {"mass": [1]}}


def observation(spec, seed):
    random, shapes = np.random.default_rng(seed), spec.obs_shapes
    high = {key: 255 if spec.modalities[key].dtype == np.uint8 else 2 for key in shapes}
    values = {
        key: random.uniform(0, high[key], shape).astype(spec.modalities[key].dtype) for key, shape in shapes.items()
    }
    return values | {"task": "push"}


@pytest.mark.parametrize("design", [EVERYTHING, STREAMING], ids=["locator", "streaming"])
def test_predict_the_agents_and_a_session_agree(design):
    policy = tiny_policy(**design)
    observations = [observation(policy.spec, seed) for seed in range(7)]
    first = policy.predict({key: np.stack([value] * 2)[None] for key, value in observations[0].items()}, seed=0)[0]
    np.testing.assert_allclose(Session(policy, seed=0).infer(observations[0])["actions"], first, atol=1e-4)
    agents = policy.agent(0), RealTimeAgent(policy, 0, 0, "plain"), RealTimeAgent(policy, 0, 2, "rtc")
    plain, queued, joined = (np.stack([agent.act(each) for each in observations]) for agent in agents)
    np.testing.assert_allclose(plain[:3], first, atol=1e-4)
    np.testing.assert_allclose(queued, plain, atol=1e-3)
    assert np.isfinite(joined).all()


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_cuda)])
def test_nothing_is_left_on_the_cpu(device):
    """The meta device, like a GPU, refuses to compute with a tensor from elsewhere."""
    policy, generator = tiny_policy(**EVERYTHING).to(device), torch.Generator().manual_seed(0)
    spec, frames = policy.spec, torch.zeros(3, 2, 3, 12, 12, dtype=torch.uint8)
    vectors = {key: torch.rand(3, 2, *shape) for key, shape in (spec.vectors | spec.labels | {"task": [2]}).items()}
    extras = {"top": frames[:, 0], "corners": torch.rand(3, 2, 2)}
    filmed, clouds = dict.fromkeys(["wrist", "depth"], frames), {"cloud": torch.rand(3, 2, 4, 3)}
    batch = Batch(vectors, filmed, torch.rand(3, 8, 7), torch.ones(3, 8, dtype=torch.bool), {}, clouds, extras)
    loss_of(policy.train().requires_grad_(), batch, noise_draws=2, mask_padding=True).backward()
    assert {parameter.grad.device.type for parameter in policy.parameters()} == {device}

    shapes = [(key, kind.tensor_shape) for key, kind in spec.modalities.items()]
    obs = {key: torch.from_numpy(np.ones((1, 2, *shape), spec.modalities[key].dtype)) for key, shape in shapes}
    with torch.inference_mode():
        policy = tiny_policy(**EVERYTHING).to(device)
        encoded = policy.encode_obs(policy.preprocessor.prepare(obs))
        actions = policy.decode(policy.sample(encoded, policy.draw_noise([generator]), None), encoded, 3)
    assert (actions.device.type, actions.shape) == (device, (1, 3, 7))


def test_noise_may_be_a_tensor(recwarn):
    policy, obs, noise = tiny_policy(), {"joints": np.ones((1, 2, 4))}, torch.randn(1, 6, 2, requires_grad=True)
    np.testing.assert_array_equal(policy.predict(obs, noise=noise), policy.predict(obs, noise=noise.tolist()))
    assert not recwarn


def test_committed_actions_do_not_hold_an_inpainting_policys_future_observations_still():
    appended = {"inpainting": {"name": "append_observation", "key": "joints"}}
    policy = tiny_policy(denoiser=UNET | {"name": "inpainting_unet", "observed": 4}, transforms=appended)
    samples, decode = [], policy.preprocessor.decode_actions
    policy.preprocessor.decode_actions = lambda sample, encoded: samples.append(sample) or decode(sample, encoded)
    committed = np.float32([[1, 2], [3, 4], [5, 6]])
    (chunk,) = policy.plan({"joints": torch.ones(1, 2, 4)}, [torch.Generator()], [ChunkRequest(5, committed, 3)])
    np.testing.assert_allclose(chunk[:3], committed, atol=1e-4)
    foreseen = samples[0][0, 2:4, 2:]
    assert (foreseen[0] - foreseen[1]).abs().max() > 0.01
