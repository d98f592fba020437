"""diffpolicy.train, evaluate and inspect, as a script or a notebook calls them."""

import json
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hydra
import numpy as np
import pytest
import torch
from hydra.core.global_hydra import GlobalHydra

import diffpolicy
from diffpolicy import UserError
from diffpolicy.cli.main import main
from diffpolicy.registry import DENOISERS
from tests.helpers import assert_same_checkpoint, robot_data

SETTINGS = {"task": "custom", "train.steps": 2, "train.batch_size": 4, "policy.obs_mlp": [16], "device": "cpu"}


@pytest.fixture
def episodes():
    """What the `robot` dataset holds."""
    return [{key: values[a:b] for key, values in robot_data().items()} for a, b in ((0, 8), (8, 14), (14, 20))]


@pytest.mark.parametrize("form", ["arrays", "path", "npz"])
def test_python_gives_the_weights_that_the_command_does(train, robot, episodes, form):
    Path("npz").mkdir()
    for number, episode in enumerate(episodes):
        np.savez(f"npz/{number}.npz", **episode)
    data = {"arrays": episodes, "path": robot, "npz": "npz"}[form]
    policy = diffpolicy.train(data, SETTINGS | {"denoiser": "transformer", "image.crop": (12, 16)}, run_dir="python")
    assert_same_checkpoint(Path("python"), train("denoiser=transformer", "image.crop=[12,16]"))
    torch.testing.assert_close(policy.state_dict(), diffpolicy.load("python").state_dict(), rtol=0, atol=0)


def test_a_run_from_arrays_resumes_with_the_same_arrays_only(episodes, refused):
    diffpolicy.train(episodes, SETTINGS, run_dir="unbroken")
    diffpolicy.train(episodes, SETTINGS | {"train.stop_at": 1}, run_dir="run")
    assert "trained on arrays" in refused("train", "resume=run")
    with pytest.raises(UserError, match="dataset has changed"):
        diffpolicy.train([each | {"joints": each["joints"] + 1} for each in episodes], {"resume": "run"})
    with pytest.raises(UserError, match="already holds a run"):
        diffpolicy.train(episodes, SETTINGS, run_dir="run")
    diffpolicy.train(episodes, {"resume": Path("run")})
    assert_same_checkpoint(Path("run"), Path("unbroken"))
    assert not Path("data").exists()  # arrays have no files to know a cache by


def test_evaluate_and_inspect_return_what_the_commands_write(episodes, robot, train, pusht, capsys):
    diffpolicy.train(episodes, SETTINGS, run_dir="arm")
    assert diffpolicy.evaluate("arm", {"output_dir": "a"}, episodes) == json.loads(Path("a/offline.json").read_text())
    with pytest.raises(UserError, match="data=episodes"):
        diffpolicy.evaluate("arm")
    short = {"eval.episodes": 2, "env.max_steps": 5, "eval.videos": 0, "output_dir": "b"}
    results = diffpolicy.evaluate(train("task=pusht_state", f"data.path={pusht}"), short)
    assert results == json.loads(Path("b/results.json").read_text())
    capsys.readouterr()
    assert main(["inspect", str(robot), "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert diffpolicy.inspect(robot) == printed == diffpolicy.inspect(episodes) | {"format": "zarr"}


def test_the_callers_state_is_left_as_it_was(episodes, tmp_path, monkeypatch):
    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        switches = torch.is_grad_enabled(), torch.get_num_threads(), torch.backends.cudnn.deterministic
        return handlers, generators, switches, GlobalHydra.instance().hydra

    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    with hydra.initialize_config_dir(str(tmp_path), version_base=None), torch.inference_mode():
        before = state()
        diffpolicy.train(episodes, SETTINGS)
        assert state() == before


def test_it_trains_from_a_thread_and_more_than_once(episodes):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(diffpolicy.train, episodes, SETTINGS, "thread").result()
    diffpolicy.train(episodes, SETTINGS, "main")
    assert_same_checkpoint(Path("thread"), Path("main"))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"train.stesp": 5}, "Did you mean 'train.steps'"),
        ({"train": {"stesp": 5}}, "train.stesp is not a setting"),
        ({"train.steps": 0}, "train.steps=0"),
        ({"denoiser": "transfomer"}, "Did you mean 'transformer'"),
        ({"denoiser.widht": 3}, "denoiser.widht is not a setting"),
        ({"seed": object()}, "cannot be a object"),
        ({"data.path": "elsewhere"}, "not both"),
        ({"run_dir": "/dev/null/run"}, "Check the path"),
    ],
)
def test_a_mistake_raises_a_user_error(episodes, settings, named):
    with pytest.raises(UserError, match=named):
        diffpolicy.train(episodes, SETTINGS | settings)


def test_values_are_taken_as_they_are(episodes):
    key = "a, ${b} 'c'"
    renamed = [{"action": each["action"], key: each["joints"]} for each in episodes]
    settings = SETTINGS | {"data.obs_keys": [key], "seed": np.int64(3), "denoiser": {"name": "mlp", "depth": 1}}
    policy = diffpolicy.train(renamed, settings | {"policy.horizon": 10, "train.stop_at": 1}, run_dir="run")
    assert (list(policy.spec.obs_shapes), policy.spec.denoiser["horizon"]) == ([key], 10)
    assert list(diffpolicy.train(renamed, {"resume": "run"}).spec.obs_shapes) == [key]


class Linear(torch.nn.Module):
    def __init__(self, input_dim: int, global_cond_dim: int, bias: bool = True) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(global_cond_dim, input_dim, bias)

    def forward(self, sample, timestep, global_cond):
        return sample + self.layer(global_cond)[:, None]


def test_a_component_from_the_callers_script_trains_and_is_missed_elsewhere(episodes, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(DENOISERS._factories, "mine", Linear)
        policy = diffpolicy.train(episodes, SETTINGS | {"denoiser": "mine", "denoiser.bias": False}, run_dir="run")
    assert policy.denoiser.layer.bias is None
    with pytest.raises(UserError, match=r"(?s)no denoiser named 'mine'.*register\('mine'\)"):
        diffpolicy.load("run")
