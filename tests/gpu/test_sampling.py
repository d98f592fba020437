from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import diffpolicy
from diffpolicy import UserError
from diffpolicy.core.fused.build import load_kernel
from diffpolicy.policy.io.storage import save_policy
from diffpolicy_client.controller import ChunkRequest
from tests.helpers import needs_tracing, random_obs
from tests.policies import DDIM, UNET, tiny_policy
from tests.policy.test_combinations import STREAMING, observation

PLANAR = {
    "vectors": {"hand": [2], "corners": [3, 2], "joints": [3]},
    "action_dim": 3,
    "continuity": {"steps": 2, "smoothing": 1},
    "robot": {
        "columns": [
            {"name": "x", "kind": "position", "state": ["hand", 0], "tolerance": 0.1, "max_lead": 2, "max_step": 1},
            {"name": "turn", "kind": "position", "wrap": [6, 0]},
            {"name": "gear", "kind": "discrete", "values": [-1, 0, 1]},
        ]
    },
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
DESIGNS["critic"] = {"sampler": {"name": "critic", "samples": 2, "variants": 2, "steps": 3, "plain_noise_scale": 0}}


def assert_agree(on_gpu, on_cpu, calls=2, rows=1):
    for seed in range(calls):
        obs = random_obs(on_cpu, rows, 2, seed=seed)
        np.testing.assert_allclose(on_gpu.predict(obs, seed=seed), on_cpu.predict(obs, seed=seed), atol=1e-3)


def twins(**design):
    return tiny_policy(**design).to("cuda"), tiny_policy(**design)


@pytest.mark.parametrize("design", DESIGNS)
def test_a_gpu_gives_the_cpus_actions(gpu, design):
    on_gpu, on_cpu = twins(**DESIGNS[design])
    assert_agree(on_gpu, on_cpu)


def test_an_agent_with_cameras_acts_as_on_the_cpu(gpu):
    policies = twins(**STREAMING)
    agents = [policy.agent(0) for policy in policies]
    observations = [observation(policies[0].spec, seed) for seed in range(10)]
    np.testing.assert_allclose(*([agent.act(each) for each in observations] for agent in agents), atol=2e-3)


def test_real_time_chunks_continue_what_each_call_has_committed(gpu):
    policies = twins(**PLANAR, process=DDIM)
    for seed, latency in enumerate([2, 1]):
        obs = {key: torch.tensor(values).float() for key, values in random_obs(policies[0], 1, 2, seed=seed).items()}
        request = ChunkRequest(5, np.full((3, 3), seed, np.float32), latency)
        chunks = (policy.plan(obs, [torch.Generator().manual_seed(seed)], [request]) for policy in policies)
        np.testing.assert_allclose(*chunks, atol=1e-3)


@pytest.mark.parametrize("committed", [None, np.ones((3, 3), np.float32)], ids=["plain", "rtc"])
def test_a_chunk_waits_only_for_its_actions(stand_in, committed):
    policy = tiny_policy(**DESIGNS["ddpm"], **PLANAR).to("cuda")
    obs = {key: torch.rand(2, 2, *shape) for key, shape in policy.spec.vectors.items()}
    stand_in.counts.clear()
    policy.plan(obs, [torch.Generator()] * 2, [ChunkRequest(3, committed, 2)] * 2)
    assert stand_in.counts["downloads"] == stand_in.counts["waits"] == 1


def test_running_out_of_memory_names_the_setting(stand_in, monkeypatch):
    def fail(*inputs):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    policy = tiny_policy().to("cuda")
    monkeypatch.setattr(policy.denoiser, "forward", fail)
    with pytest.raises(UserError, match=r"memory on the GPU.*eval\.n_envs"):
        policy.predict(random_obs(policy, 1, 2))


@pytest.mark.skipif(load_kernel() is None, reason="needs a C++ compiler")
def test_a_small_policy_acts_on_the_cpu_unless_a_gpu_is_asked_for(gpu, tmp_path):
    save_policy(tiny_policy(), tmp_path / "small")
    save_policy(tiny_policy(denoiser=UNET | {"down_dims": [512]}), tmp_path / "large")
    asked = [("small", "auto"), ("small", "cuda"), ("large", "auto")]
    assert [diffpolicy.load(*each).device.type for each in asked] == ["cpu", "cuda", "cuda"]


def test_loading_a_small_policy_leaves_the_gpu_alone(stand_in, tmp_path):
    save_policy(tiny_policy(), tmp_path / "small")
    diffpolicy.load(tmp_path / "small")
    assert not stand_in.counts


@needs_tracing
@pytest.mark.parametrize(
    "design", [{}, *(DESIGNS[name] for name in ("ddpm", "critic"))], ids=["flow", "ddpm", "critic"]
)
def test_a_chunk_compiles_as_one_graph_before_the_robot_moves(design):
    plain, compiled, graphs = tiny_policy(**design), tiny_policy(**design), []
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=lambda graph, inputs: graphs.append(graph) or graph.forward):
        compiled.compile()
        assert len(graphs) == 1
        for rows, latency in [(1, 0), (1, 1), (1, 2), (3, 0)]:
            obs = {"joints": torch.rand(rows, 2, 4)}
            requests = [ChunkRequest(3, np.ones((3, 2), np.float32) if latency else None, latency)] * rows
            chunks = (each.plan(obs, [torch.Generator().manual_seed(0)] * rows, requests) for each in (plain, compiled))
            np.testing.assert_allclose(*chunks, atol=1e-4)
    assert len(graphs) == 1


@needs_tracing
def test_threads_that_share_a_compiled_policy_get_their_own_chunks():
    plain, compiled = tiny_policy(), tiny_policy()
    observations = [random_obs(plain, 1, 2, seed=seed) for seed in range(200)]
    with torch.compiler.set_stance(force_backend="eager"), ThreadPoolExecutor(4) as pool:
        compiled.compile()
        chunks = list(pool.map(lambda obs: compiled.predict(obs, seed=0), observations))
    np.testing.assert_allclose(chunks, [plain.predict(obs, seed=0) for obs in observations], atol=1e-4)


@needs_tracing
def test_a_compiled_agent_streams_its_cameras_without_compiling_again():
    plain, compiled, graphs = tiny_policy(**STREAMING), tiny_policy(**STREAMING), []
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=lambda graph, inputs: graphs.append(graph) or graph.forward):
        compiled.compile()
        assert len(graphs) == 2  # the other is `predict`'s, which encodes the frames
        agents, observations = (plain.agent(0), compiled.agent(0)), [observation(plain.spec, n) for n in range(10)]
        np.testing.assert_allclose(*([agent.act(each) for each in observations] for agent in agents), atol=1e-4)
        obs = {
            key: np.stack([each[key] for each in observations[: plain.n_obs_steps]])[None] for key in observations[0]
        }
        np.testing.assert_allclose(compiled.predict(obs, seed=0), plain.predict(obs, seed=0), atol=1e-4)
    assert len(graphs) == 2
