from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import numpy as np
import pytest
import torch

from diffpolicy import UserError
from diffpolicy.policy.chunking import plan_chunks
from diffpolicy.policy.on_device import sampler_of
from diffpolicy.policy.transforms import Transform
from diffpolicy_client.schedule import ChunkRequest
from tests.gpu.stand_in import Graph
from tests.helpers import needs_cuda, random_obs
from tests.policies import DDIM, POLICY, UNET, tiny_policy
from tests.policy.test_combinations import STREAMING, observation

PLANAR = {
    "vectors": {"hand": [2], "corners": [3, 2], "joints": [3]},
    "action_dim": 3,
    "policy": POLICY | {"min_speed": [2, 2, 2]},
    "continuity": {"steps": 2, "columns": [{"action": 0, "momentum": [0.5], "state": ["hand", 0]}]},
    "transforms": {
        "pose": {"name": "pose_from_points", "key": "corners", "into": "block", "template": [[0, 0], [1, 0], [0, 2]]},
        "ignored": {"name": "ignore_columns", "columns": {"joints": [1]}},
        "goal": {"name": "goal", "key": "block", "into": "goal", "value": [1, 2, 3], "hindsight": False},
        "distance": {"name": "goal_distance", "columns": [["joints", 0, 1, 0.1, 6]]},
        "relative": {"name": "relative_actions", "anchor": "joints", "absolute": [2]},
        "frame": {"name": "planar_frame", "origin": "block", "fine_length": 1, "fine_angle": 1, "keep_world": True},
    },
}
DESIGNS = {"transforms": PLANAR, "ddpm": {"denoiser": UNET, "process": DDIM | {"sampler": "ddpm"}}}
DESIGNS["critic"] = {"critic": {"samples": 2, "variants": 2, "steps": 3, "plain_noise_scale": 0}}


def assert_agree(on_gpu, on_cpu, calls=5, rows=1):
    for seed in range(calls):
        obs = random_obs(on_cpu, rows, 2, seed=seed)
        np.testing.assert_allclose(on_gpu.predict(obs, seed=seed), on_cpu.predict(obs, seed=seed), atol=1e-3)


def twins(**design):
    return tiny_policy(**design).to("cuda"), tiny_policy(**design)


@pytest.mark.parametrize("design", DESIGNS)
def test_the_graph_gives_the_cpus_actions_for_new_observations_and_noise(gpu, design):
    on_gpu, on_cpu = twins(**DESIGNS[design])
    assert_agree(on_gpu, on_cpu)
    assert sampler_of(on_gpu).replays == 2


def test_an_agent_with_cameras_acts_as_on_the_cpu(gpu):
    policies = twins(**STREAMING)
    agents = [policy.agent(0) for policy in policies]
    observations = [observation(policies[0].spec, seed) for seed in range(10)]
    np.testing.assert_allclose(*([agent.act(each) for each in observations] for agent in agents), atol=2e-3)
    assert sampler_of(policies[0]).replays


def test_real_time_chunks_continue_what_each_call_has_committed(gpu):
    policies = twins(**PLANAR, process=DDIM)
    for seed, latency in enumerate([2, 2, 2, 1, 2]):
        obs = {key: torch.tensor(values).float() for key, values in random_obs(policies[0], 1, 2, seed=seed).items()}
        request = ChunkRequest(5, np.full((3, 3), seed, np.float32), latency)
        chunks = (plan_chunks(policy, obs, [torch.Generator().manual_seed(seed)], [request]) for policy in policies)
        np.testing.assert_allclose(*chunks, atol=1e-3)
    assert sampler_of(policies[0]).replays == 1


@pytest.mark.parametrize("rows", [1, 6], ids=["graphed", "too many rows to graph"])
@pytest.mark.parametrize("committed", [None, np.ones((3, 3), np.float32)], ids=["plain", "rtc"])
def test_a_chunk_makes_one_transfer_each_way(stand_in, rows, committed):
    policy = tiny_policy(**DESIGNS["ddpm"], **PLANAR).to("cuda")
    obs = {key: torch.rand(rows, 2, *shape) for key, shape in policy.spec.vectors.items()}
    for _ in range(4):
        stand_in.counts.clear()
        plan_chunks(policy, obs, [torch.Generator()] * rows, [ChunkRequest(3, committed, 2)] * rows)
    assert stand_in.counts == {"uploads": 1, "downloads": 1, "waits": 1}
    assert sampler_of(policy).replays == (rows == 1)


def test_changes_to_the_policy_reach_its_actions(gpu):
    policies, other = twins(), tiny_policy()
    other.denoiser.stem.weight.mul_(2)
    for change in (
        lambda policy: None,
        lambda policy: policy.load_state_dict(other.state_dict()),
        lambda policy: setattr(policy.process, "inference_steps", 2),
        lambda policy: setattr(policy, "denoiser", deepcopy(tiny_policy().denoiser).to(policy.device)),
        lambda policy: policy.denoiser.register_forward_hook(lambda module, inputs, output: -output),
    ):
        for policy in policies:
            change(policy)
        assert_agree(*policies, calls=4)


class Waits(Transform):
    def observe(self, obs):
        return obs | {"joints": obs["joints"] / float(obs["joints"].abs().max())}


class Counts(Transform):
    calls = 0

    def observe(self, obs):
        self.calls += 1
        return obs | {"joints": obs["joints"] * (self.calls == 3)}  # the capture is the third


def test_a_transform_that_waits_is_named_once_and_runs_plainly(gpu, capsys):
    policies = twins()
    for policy in policies:
        policy.preprocessor.transforms.append(Waits())
    assert_agree(*policies)
    (warning,) = capsys.readouterr().out.splitlines()
    assert "Sampling runs without a CUDA graph" in warning
    assert "test_sampling.py" in warning


def test_a_graph_that_differs_is_never_acted_on(gpu, capsys):
    on_gpu, on_cpu = twins()
    on_gpu.preprocessor.transforms.append(Counts())
    on_cpu.preprocessor.transforms.append(never := Counts())
    never.calls = 3
    assert_agree(on_gpu, on_cpu)
    assert "differs" in capsys.readouterr().out


@pytest.mark.parametrize("broken", ["__enter__", "replay"])
def test_a_graph_that_fails_steps_aside(stand_in, monkeypatch, capsys, broken):
    def fail(graph):
        raise RuntimeError("CUDA error: operation not permitted\nCompile with more checks.")

    monkeypatch.setattr(Graph, broken, fail)
    assert_agree(*twins())
    assert capsys.readouterr().out.count("operation not permitted. DIFFPOLICY_CUDA_GRAPHS=0") == 1


def test_graphs_are_off_by_default(gpu, monkeypatch, capsys):
    monkeypatch.delenv("DIFFPOLICY_CUDA_GRAPHS")
    on_gpu, on_cpu = twins()
    assert_agree(on_gpu, on_cpu)
    assert (sampler_of(on_gpu).replays, capsys.readouterr().out) == (0, "")


def test_running_out_of_memory_names_the_setting(stand_in, monkeypatch):
    def fail(*inputs):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    policy = tiny_policy().to("cuda")
    monkeypatch.setattr(policy.denoiser, "forward", fail)
    with pytest.raises(UserError, match=r"memory on the GPU.*eval\.n_envs"):
        policy.predict(random_obs(policy, 1, 2))


@needs_cuda
def test_threads_share_a_cuda_graph():
    on_gpu, on_cpu = twins()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: assert_agree(on_gpu, on_cpu, calls=20), range(4)))
    assert sampler_of(on_gpu).replays == 77
