"""An export takes seconds, so a few policies each carry many features. DIFFPOLICY_EXPORT_ALL=1 adds the rest."""

import json
import os
import subprocess
import sys
from base64 import b64encode

import numpy as np
import pytest
import torch

import diffpolicy
from diffpolicy.cli.main import main
from diffpolicy.core import resize
from diffpolicy.policy.io.storage import load_policy, save_policy
from diffpolicy.processes.flow import FlowMatching
from diffpolicy.registry import DENOISERS, PROCESSES
from tests.helpers import ROOT
from tests.policies import CNN, DDIM, FLOW, IMAGE, POLICY, UNET, tiny_policy

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
ir = pytest.importorskip("onnxscript").ir

from diffpolicy.deploy.export import writing  # noqa: E402
from diffpolicy.deploy.export.tracing import ExactOperations, steps_of  # noqa: E402

SENTENCE = np.array([0.6, 0.0, -0.8], "<f4")
STATE = {
    "denoiser": UNET,
    "process": DDIM,
    "vectors": {"state": [5]},
    "env": {"name": "pusht"},
    "transforms": {
        "split": {"name": "split", "key": "state", "into": {"agent": 2, "block": 3}},
        "relative": {"name": "relative_actions", "anchor": "agent"},
    },
}
SENSORS = {
    "image": IMAGE | {"resize": [12, 12], "letterbox": True, "crop": [10, 8], "shared_encoder": True},
    "cameras": {"observation.images/top": [18, 24, 3], "depth": [12, 12, 1]},
    "depth_ranges": {"depth": [0.5, 2.0]},
    "clouds": {"v0": [9, 4]},
    "cloud": {"points": 4, "channels": [4], "features": 4},
    "texts": {"task": {"size": 3, "known": {"push it": b64encode(SENTENCE.tobytes()).decode()}}},
    "vectors": {"actions": [2]},
}


def export(policy, folder, *options):
    save_policy(policy, folder / "policy")
    assert main(["export", str(folder / "policy"), "--output", str(folder / "policy.onnx"), *options]) == 0
    return folder


def assert_same_actions(policy, path, rows):
    spec, random = policy.spec, np.random.default_rng(100)
    obs = {}
    for key, shape in [(key, kind.tensor_shape) for key, kind in spec.modalities.items()]:
        dtype = spec.modalities[key].dtype
        obs[key] = random.uniform(0, 255 if dtype == np.uint8 else 2, (rows, policy.n_obs_steps, *shape)).astype(dtype)
    noise = random.standard_normal((rows, policy.horizon, policy.sample_dim), np.float32)
    session = onnxruntime.InferenceSession(path)
    (actions,) = session.run(None, obs | {"noise": noise})
    np.testing.assert_allclose(actions, policy.predict(obs, noise=noise), atol=2e-4)  # the spreads are 2 or more
    assert np.abs(actions - session.run(None, obs | {"noise": -noise})[0]).max() > 0.01


def read_metadata(path):
    return {entry.key: json.loads(entry.value) for entry in onnx.load(path).metadata_props}


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    return export(tiny_policy(**STATE), tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="module")
def sensors(tmp_path_factory):
    return export(tiny_policy(**SENSORS, process=DDIM | {"noise_scale": 0.0}), tmp_path_factory.mktemp("sensors"))


@pytest.fixture
def already_traced(state, monkeypatch):
    """Whatever is exported, its graph is the state policy's."""
    monkeypatch.setattr(writing, "to_onnx", lambda *_: ir.load(state / "policy.onnx"))


@pytest.mark.parametrize("rows", [1, 3, 7])
@pytest.mark.parametrize("kind", ["state", "sensors"])
def test_onnx_runtime_gives_the_policys_actions(request, kind, rows):
    folder = request.getfixturevalue(kind)
    assert_same_actions(diffpolicy.load(folder / "policy", "cpu"), folder / "policy.onnx", rows)


def test_the_file_is_valid_and_describes_itself(sensors):
    path = sensors / "policy.onnx"
    onnx.checker.check_model(path, full_check=True)
    session, metadata = onnxruntime.InferenceSession(path), read_metadata(path)
    shapes = {
        "observation.images/top": ["batch", 2, 18, 24, 3],
        "depth": ["batch", 2, 12, 12, 1],
        "v0": ["batch", 2, 9, 4],
        "actions": ["batch", 2, 2],
        "task": ["batch", 2, 3],
        "noise": ["batch", 6, 2],
    }
    assert {given.name: given.shape for given in session.get_inputs()} == shapes
    assert [(result.name, result.shape) for result in session.get_outputs()] == [("next_actions", ["batch", 3, 2])]
    assert {key: entry["shape"] for key, entry in metadata["inputs"].items()} == shapes
    assert [entry["dtype"] for entry in metadata["inputs"].values()] == ["uint8"] + 5 * ["float32"]
    assert metadata["noise_scale"] == 0
    assert metadata["sentences"] == {"task": {"push it": SENTENCE.tolist()}}
    assert str(ROOT).encode() not in path.read_bytes()


def test_the_denoiser_stands_once_in_a_loop_and_the_encoder_before_it(sensors):
    nodes = onnx.load(sensors / "policy.onnx").graph.node
    (loop,) = (node for node in nodes if node.op_type == "Loop")
    inside = [node.op_type for node in loop.attribute[0].g.node]
    assert "Conv" in [node.op_type for node in nodes]
    assert "Conv" not in inside
    assert inside.count("Mish") == 1


def test_the_manuals_loop_runs_without_torch(state):
    loop = (ROOT / "docs/export.md").read_text().partition("```python\n")[2].partition("```")[0]
    command = [sys.executable, "-c", f"import sys; sys.modules['torch'] = None\n{loop}"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=state)
    assert len(result.stdout.splitlines()) == 50, result.stderr


@pytest.mark.parametrize(
    "process",
    [
        FLOW,
        DDIM | {"prediction_type": "epsilon", "clip_sample_range": 0.5, "inference_steps": 7},
        DDIM | {"prediction_type": "sample", "clip_sample": False, "inference_steps": 1},
        DDIM | {"sampler": "ddpm", "noise_scale": 0.0, "inference_steps": 100},
    ],
)
def test_the_repeated_step_is_the_processs_sampler(process):
    def denoiser(x, timestep, cond):
        return (2 * x + timestep / 50).sin()

    process, limit = PROCESSES.build(process), torch.tensor(0.9)
    x = noise = torch.randn(2, 6, 2, generator=torch.Generator().manual_seed(0))
    steps = steps_of(process)
    for row in steps.table:
        x = steps.advance(x, denoiser(x, row[0], None), row[1:], limit)
    torch.testing.assert_close(x, process.sample(denoiser, None, noise, lambda: 0 * noise, limit))


def test_the_substitutes_equal_what_they_stand_for():
    values = torch.tensor([-2.0, -1e-30, -0.0, 0.0, 1e-30, 3.0])
    y, x = torch.cartesian_prod(values, values).T
    images = torch.rand(2, 3, 48, 21, generator=torch.Generator().manual_seed(0))
    with ExactOperations():
        actual = torch.atan2(y, x), resize(images, (13, 30))
    torch.testing.assert_close(actual, (torch.atan2(y, x), resize(images, (13, 30))))


def test_a_failed_check_leaves_no_file_and_keeps_the_old_one(already_traced, refused, tmp_path):
    policy = tiny_policy(**STATE)
    policy.action_normalizer.center += 0.01  # a few thousandths of a normalised unit
    save_policy(policy, tmp_path / "policy")
    assert "nothing was written" in refused("export", "policy")
    assert [path.name for path in tmp_path.iterdir()] == ["policy"]
    (tmp_path / "policy.onnx").write_text("mine")
    assert "--overwrite" in refused("export", "policy")
    assert "--tolerance" in refused("export", "policy", "--overwrite")
    assert (tmp_path / "policy.onnx").read_text() == "mine"
    assert main(["export", "policy", "--overwrite", "--tolerance", "0.01"]) == 0


def test_ddpm_is_exported_as_ddim_and_says_so(already_traced, tmp_path, capsys):
    policy = tiny_policy(**STATE | {"process": DDIM | {"sampler": "ddpm", "inference_steps": 100}})
    export(policy, tmp_path, "--inference-steps", "4")
    assert "process.inference_steps=4 process.sampler=ddim" in capsys.readouterr().out


def test_weights_too_large_for_the_file_go_beside_it(already_traced, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "MAX_SINGLE_FILE_BYTES", 0)
    policy = tiny_policy(**STATE)
    export(policy, tmp_path)
    assert (tmp_path / "policy.onnx.data").stat().st_size > 0
    assert_same_actions(policy, tmp_path / "policy.onnx", 2)


def test_a_plugins_process_is_traced_whole_unless_it_draws_noise(tmp_path, monkeypatch, refused):
    class Jittery(FlowMatching):
        def sample(self, denoiser, cond, noise, fresh_noise, *rest):
            return super().sample(denoiser, cond, noise, fresh_noise, *rest) + fresh_noise().reshape(len(noise), 6, 2)

    monkeypatch.setitem(PROCESSES._factories, "jittery", Jittery)
    process = {"name": "jittery", "inference_steps": 2}
    save_policy(tiny_policy(process=process | {"noise_scale": 1.0}), tmp_path / "noisy")
    assert "fresh noise" in refused("export", "noisy")
    policy = tiny_policy(process=process | {"noise_scale": 0.0})
    assert_same_actions(policy, export(policy, tmp_path) / "policy.onnx", 4)


def test_a_plugins_denoiser_may_call_len_but_never_fixes_the_batch_size(tmp_path, monkeypatch, refused):
    class Linear(torch.nn.Module):
        def __init__(self, input_dim: int, global_cond_dim: int, row_by_row: bool):
            super().__init__()
            self.layer, self.row_by_row = torch.nn.Linear(global_cond_dim, 6 * input_dim), row_by_row

        def forward(self, sample, timestep, cond):
            shift = torch.stack([self.layer(row) for row in cond]) if self.row_by_row else self.layer(cond)
            return sample / 2 + shift.view(len(sample), 6, 2)

    monkeypatch.setitem(DENOISERS._factories, "linear", Linear)
    policy = tiny_policy(**SENSORS, process=DDIM, denoiser={"name": "linear", "row_by_row": False})
    assert_same_actions(policy, export(policy, tmp_path) / "policy.onnx", 4)
    save_policy(tiny_policy(denoiser={"name": "linear", "row_by_row": True}), tmp_path / "looping")
    assert "x.shape[0]" in refused("export", "looping", "--output", "looping.onnx")


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["nowhere"], "does not exist"),
        (["policy", "--output", "."], "is a folder"),
        (["policy", "--tolerance", "nan"], "--tolerance"),
        (["policy", "--inference-steps", "0"], "inference_steps"),
        (["policy"], "a key named 'noise'"),
    ],
)
def test_mistakes_are_refused(tmp_path, refused, arguments, named):
    save_policy(tiny_policy(vectors={"noise": [1]}), tmp_path / "policy")
    assert named in refused("export", *arguments)


def rotations(format, width):
    return {
        "vectors": {"position": [3], "rotation": [width]},
        "action_dim": 4 + width,
        "transforms": {
            "6d": {"name": "rotation_6d", "format": format, "actions": [3], "observations": {"rotation": [0]}},
            "pose": {"name": "relative_pose", "position": "position", "rotation": "rotation"},
        },
    }


THE_REST = {
    "causal": {
        "denoiser": {"name": "causal_unet", "diffusion_step_embed_dim": 8, "down_dims": [8, 8], "kernel_size": 3},
        "encoder": CNN | {"name": "causal_video"},
        "policy": POLICY | {"n_obs_steps": 4, "horizon": 7, "action_delay": 1},
        "image": IMAGE | {"resize": [20, 14]},
        "cameras": {"grey": [9, 31, 1]},
    },
    "transformer_resnet": {
        "denoiser": {"name": "transformer", "diffusion_step_embed_dim": 8, "width": 8, "depth": 1, "heads": 2},
        "encoder": {"name": "resnet18", "keypoints": 4, "norm": "batch"},
        "image": IMAGE | {"resize": [40, 40], "history": 1},
        "cameras": {"rgba": [48, 64, 4]},
    },
    "imported_resnet": {
        "encoder": {"name": "resnet18", "keypoints": None, "norm": "frozen", "standardize": True}
        | {"resize": [21, 27], "antialias": False, "center_crop": [18, 22]},
        "cameras": {"image": [48, 64, 3]},
    },
    "dinov2": {
        "encoder": {"name": "dinov2", "pretrained": "unread", "freeze": True, "keypoints": 4}
        | {"width": 16, "depth": 1, "heads": 2},
        "cameras": {"image": [30, 44, 3]},
    },
    "locator": {
        "denoiser": UNET | {"padding_mode": "circular"},
        "cameras": {"image": [16, 16, 3]},
        "vectors": {},
        "labels": {"points": [2, 2]},
        "locator": {"key": "points", "camera": "image", "view": [[0, 0], [9, 9]], "channels": [4], "strides": [2]},
    },
    "planar": {
        "vectors": {"points": [3, 2]},
        "transforms": {
            "pose": {"name": "pose_from_points", "key": "points", "into": "at", "template": [[0, 0], [1, 0], [0, 2]]},
            "goal": {"name": "goal", "key": "at", "into": "goal", "value": [1, 2, 3], "hindsight": True},
            "frame": {"name": "planar_frame", "origin": "at", "poses": ["goal"]}
            | {"fine_length": 1, "fine_angle": 0.1, "keep_world": True},
        },
    },
    "inpainting": {
        "denoiser": UNET | {"name": "inpainting_unet", "observed": 4},
        "transforms": {"inpainting": {"name": "append_observation", "key": "joints"}},
    },
    "axis_angle": rotations("axis_angle", 3),
    "quaternion": rotations("quaternion_wxyz", 4),
    "euler": rotations("euler_xyz", 3),
}


@pytest.mark.skipif(not os.environ.get("DIFFPOLICY_EXPORT_ALL"), reason="takes minutes: set DIFFPOLICY_EXPORT_ALL=1")
@pytest.mark.parametrize("name", THE_REST)
def test_every_other_component_exports(tmp_path, name):
    export(tiny_policy(**THE_REST[name]), tmp_path)
    assert_same_actions(load_policy(tmp_path / "policy", "cpu"), tmp_path / "policy.onnx", 5)
