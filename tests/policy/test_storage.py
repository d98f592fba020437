"""Damaged policy folders: each is refused with its cause, or else loads as a policy that predicts."""

import copy
import errno
import json
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import diffpolicy
from diffpolicy import UserError
from diffpolicy.policy.io.storage import save_policy
from diffpolicy.registry import DENOISERS
from diffpolicy.utils.tensor_files import read_tensors, write_tensors
from tests.helpers import random_obs
from tests.limits import limited, little_memory
from tests.policies import DDIM, IMAGE, MLP, POLICY, UNET, observations, tiny_policy

WRONG_VALUES = [None, True, -1, 0, 1, 3, 9, 0.5, 16_000, 10**9, 10**30, 1e38, float("nan"), "", "text", [], [[]], {}]
TRIALS = int(os.environ.get("DIFFPOLICY_FUZZ_TRIALS", 120))
ROBOT = {
    "columns": [
        {"name": "elbow", "kind": "position", "state": ["joints", 0], "tolerance": 0.1, "max_lead": 2, "wrap": [6, 0]},
        {"name": "claw", "kind": "discrete", "low": 0, "high": 1, "values": [0, 1]},
    ]
}
DESIGNS = {
    "waypoints": {
        "policy": POLICY | {"waypoint_stride": 2, "n_obs_steps": 3},
        "continuity": {"steps": 2, "smoothing": 1},
        "robot": ROBOT,
    },
    "mlp": {"transforms": {"split": {"name": "split", "key": "joints", "into": {"a": 2, "b": 2}}}},
    "camera": {
        "denoiser": UNET,
        "process": DDIM,
        "cameras": {"wrist": [12, 12, 3]},
        "image": IMAGE | {"resize": [10, 10], "crop": [8, 8]},
        "transforms": {"goal": {"name": "goal", "key": "joints", "into": "g", "value": [0] * 4, "hindsight": False}},
    },
}


@pytest.fixture
def folder(tmp_path):
    save_policy(tiny_policy(), tmp_path / "policy")
    return tmp_path / "policy"


def change_config(folder, **sections):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | sections))


def load_or_refusal(folder):
    try:
        return diffpolicy.load(folder, "cpu")
    except UserError as error:
        assert len(str(error)) < 2000
        assert str(folder) in str(error)
        return None


def places(tree, path=()):
    children = tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ()
    for key, child in children:
        yield (*path, key)
        yield from places(child, (*path, key))


@pytest.mark.parametrize("design", DESIGNS)
def test_any_wrong_setting_is_refused_or_harmless(tmp_path, design):
    folder = tmp_path / "policy"
    save_policy(tiny_policy(**DESIGNS[design]), folder)
    original = json.loads((folder / "config.json").read_text())
    damages = [(place, value) for place in places(original) for value in WRONG_VALUES]
    random.Random(0).shuffle(damages)
    crashes, refusals = [], 0
    for place, value in damages[:TRIALS]:
        config = section = copy.deepcopy(original)
        for key in place[:-1]:
            section = section[key]
        section[place[-1]] = value
        (folder / "config.json").write_text(json.dumps(config))
        try:
            with little_memory():
                policy = load_or_refusal(folder)
                refusals += policy is None
                if policy and value != 16_000:  # frames that large are allowed, and slow
                    policy.predict(random_obs(policy, 1, policy.n_obs_steps))
        except Exception as error:
            crashes.append(f"{place} = {value}: {error!r:.150}")
    assert not crashes, "\n".join(crashes)
    assert refusals > min(TRIALS, len(damages)) / 2


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_cut_and_flipped_files_never_load_as_other_weights(folder, name):
    path, draw = folder / name, random.Random(0)
    original, weights = path.read_bytes(), tiny_policy().state_dict()
    for _ in range(TRIALS // 2):
        at = draw.randrange(len(original) - 1)
        path.write_bytes(original[:at])
        assert load_or_refusal(folder) is None
        path.write_bytes(original[:at] + bytes([original[at] ^ 1 << draw.randrange(8)]) + original[at + 1 :])
        with little_memory():
            policy = load_or_refusal(folder)
        if policy:
            torch.testing.assert_close(policy.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    "sections",
    [
        {"denoiser": MLP | {"width": 10**6}},
        {"denoiser": MLP | {"width": 10**30}},
        {"denoiser": MLP | {"depth": 10**9}},
        {"denoiser": MLP | {"diffusion_step_embed_dim": 10**12}},
        {"denoiser": UNET | {"down_dims": [8] * 10**5}},
        {"observations": observations({"joints": [16_000] * 3})},
    ],
)
def test_an_enormous_model_is_refused_before_it_is_built(folder, sections):
    change_config(folder, **sections)
    with little_memory(), pytest.raises(UserError, match="far larger model"):
        diffpolicy.load(folder)


@pytest.mark.parametrize("sections", [{"policy": POLICY | {"horizon": 8}}, {"image": IMAGE | {"crop": [1, 8]}}])
def test_sizes_that_no_weight_records_are_checked_too(tmp_path, sections):
    save_policy(tiny_policy(cameras={"wrist": [12, 12, 3]}), tmp_path / "policy")
    change_config(tmp_path / "policy", **sections)
    with pytest.raises(UserError, match="does not suit its networks"):
        diffpolicy.load(tmp_path / "policy")


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("config.json", b"[" * 10**5, "Cannot read"),
        ("config.json", b" " * (2**24 + 1), "over 16 MiB"),
        ("model.safetensors", b"\xff" * 64, "Cannot read"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=["nested", "huge", "header", "pointer"],
)
def test_other_content_is_named(folder, name, content, named):
    (folder / name).write_bytes(content)
    with pytest.raises(UserError, match=named):
        diffpolicy.load(folder)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda values: values * torch.nan, "NaN"),
        (lambda values: values.double() * 1e300, "infinity"),
        (lambda values: values.long(), "int64"),
        (lambda values: values[1:], r"is \[15\]"),
    ],
)
def test_wrong_weights_are_named(folder, change, named):
    weights = tiny_policy().state_dict()
    save_file(weights | {"denoiser.stem.bias": change(weights["denoiser.stem.bias"])}, folder / "model.safetensors")
    with pytest.raises(UserError, match=rf"denoiser\.stem\.bias.*{named}"):
        diffpolicy.load(folder)


def test_weights_that_their_owner_halved_still_load(folder):
    policy = tiny_policy()
    save_file({name: values.half() for name, values in policy.state_dict().items()}, folder / "model.safetensors")
    obs = random_obs(policy, 1, 2)
    np.testing.assert_allclose(diffpolicy.load(folder).predict(obs, seed=0), policy.predict(obs, seed=0), atol=0.05)


def test_tensor_files_are_plain_safetensors_with_the_users_permissions(tmp_path):
    tensors = {"t": torch.rand(3, 2).T, "b": torch.ones((), dtype=torch.bfloat16), "e": torch.zeros(0, 2).bool()}
    write_tensors(tmp_path / "file", tensors)
    torch.testing.assert_close(read_tensors(tmp_path / "file"), tensors)
    torch.testing.assert_close(load_file(tmp_path / "file"), tensors)
    (tmp_path / "plain").touch()
    assert (tmp_path / "file").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_a_write_that_does_not_fit_is_an_os_error(tmp_path):
    with pytest.raises(OSError, match="file") as caught, limited("RLIMIT_FSIZE", 1000):
        write_tensors(tmp_path / "file", {"t": torch.zeros(1000)})
    assert caught.value.errno == errno.EFBIG


class Masked(torch.nn.Module):
    """As a plugin may be: it holds an attention mask, and takes only the float timesteps of its flow."""

    def __init__(self, input_dim, global_cond_dim):
        super().__init__()
        self.time, self.out = torch.nn.Linear(1, input_dim), torch.nn.Linear(global_cond_dim, input_dim)
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))

    def forward(self, sample, timestep, cond):
        return sample * self.mask.softmax(0)[0] + (self.time(timestep.reshape(-1, 1)) + self.out(cond))[:, None]


def test_a_plugin_with_a_mask_and_float_timesteps_trains_and_loads(train, monkeypatch):
    monkeypatch.setitem(DENOISERS._factories, "masked", Masked)
    Path("mine/denoiser").mkdir(parents=True)
    Path("mine/denoiser/masked.yaml").write_text("name: masked")
    policy = diffpolicy.load(train("--config-dir=mine", "denoiser=masked", "process=flow", "data.obs_keys=[joints]"))
    assert np.isfinite(policy.predict(random_obs(policy, 1, 2))).all()


@pytest.mark.parametrize(
    ("sections", "named"),
    [
        ({"texts": {"task": {"size": 3, "known": {"push": "AAAA"}}}}, "embedding of 'push'"),
        ({"texts": {"task": {"size": 3, "known": {"push": "AAAAAA=="}}}}, "embedding of 'push'"),
        ({"cameras": {"depth": [8, 8, 1]}, "depth_ranges": {"depth": [1, 1]}}, "near < far"),
        ({"vectors": {"joints": [4]}, "depth_ranges": {"joints": [1, 2]}}, "one-channel camera"),
        ({"clouds": {"cloud": [99, 2]}}, "x, y and z"),
    ],
)
def test_damaged_descriptions_of_text_depth_and_clouds_are_named(folder, sections, named):
    change_config(folder, observations=observations(**sections))
    with pytest.raises(UserError, match=named):
        diffpolicy.load(folder)


def test_unusual_sizes_that_the_first_release_could_store_still_load(tmp_path):
    sizes = {"policy": POLICY | {"obs_mlp": [20_000, *[4] * 40]}, "process": DDIM | {"num_train_timesteps": 20_000}}
    save_policy(tiny_policy(**sizes), tmp_path / "policy")
    assert diffpolicy.load(tmp_path / "policy").spec.policy.obs_mlp[0] == 20_000


@pytest.mark.parametrize(
    "settings",
    [
        "denoiser.down_dims=[80000,160000]",
        "denoiser=transformer denoiser.width=1000000000000",
        "encoder.channels=[16,100000,100000] encoder.strides=[1,1,1]",
        "policy.obs_mlp=[8,100000,100000]",
    ],
)
def test_an_enormous_model_is_not_trained_either(robot, refused, settings):
    with little_memory():
        assert "a model of over" in refused("train", "task=custom", f"data.path={robot}", *settings.split())
