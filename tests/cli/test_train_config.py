import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import diffpolicy
from diffpolicy.cli.main import main
from diffpolicy.config.compose import Overrides
from diffpolicy.training.run_config import new_config, saved_form
from tests.helpers import robot_data, write_zarr

SMALL = ["data.val_fraction=0", "train.batch_size=4", "device=cpu", "train.steps=2"]


def saved(run_dir):
    return yaml.safe_load(Path(run_dir, "config.yaml").read_bytes())


def test_init_from_brings_the_design_keys_and_weights_under_the_overrides(train, robot, capsys):
    source = train("denoiser=mlp", "policy.horizon=12", "data.obs_keys=[joints]", *SMALL, name="a source, 1")
    width = saved(source)["denoiser"]["width"]
    arguments = ["train", "task=custom", f"data.path={robot}", "init_from=a source, 1", "run_dir=tuned", *SMALL]
    arguments += [f"denoiser.width={width}", "policy.n_action_steps=3", "optimizer.muon_lr=1e-9", "seed=1"]
    assert main([*arguments, "train.stop_at=1"]) == 0
    config = saved("tuned")
    assert (config["denoiser"], config["init_from"]) == (saved(source)["denoiser"], str(source))
    assert config["policy"] == saved(source)["policy"] | {"n_action_steps": 3}
    assert config["data"]["obs_keys"] == ["joints"]
    assert config["optimizer"]["lr"] == saved(source)["optimizer"]["lr"]  # on its own data, it has nothing to forget
    assert config["optimizer"]["muon_lr"] == 1e-9
    assert "Starts    from a source, 1" in capsys.readouterr().out
    weights = (dict(diffpolicy.load(path).named_parameters()) for path in (source, "tuned"))
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)

    other = shutil.copytree(robot, "other.zarr")
    assert main(["train", "task=custom", f"data.path={other}", f"init_from={source}", "run_dir=other_run", *SMALL]) == 0
    assert saved("other_run")["optimizer"]["lr"] == pytest.approx(saved(source)["optimizer"]["lr"] / 10)

    source.rename("gone")
    assert main([*arguments, "resume=tuned"]) == 0


def test_a_fine_tuned_run_keeps_its_sources_depth_range_across_a_resume(train, tmp_path):
    depth = np.random.default_rng(0).uniform(0.5, 1, size=(20, 32, 40, 1)).astype(np.float32)
    near, far = (
        write_zarr(tmp_path / f"{scale}.zarr", {"action": robot_data()["action"], "depth": scale * depth}, [20])
        for scale in (1, 2)
    )
    source = train(f"data.path={near}", *SMALL, name="source")
    train(f"data.path={far}", "init_from=source", *SMALL, "train.stop_at=1")
    assert main(["train", "resume=run"]) == 0
    assert diffpolicy.load("run").spec.observations == diffpolicy.load(source).spec.observations


@pytest.mark.parametrize("name", ["my runs/a,b", "~/données [1]", "実験=${x}"])
def test_a_run_folder_may_have_any_name(train, tmp_path, monkeypatch, name):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    train("data.obs_keys=[joints]", *SMALL, "train.stop_at=1", name=name)
    assert main(["train", f"resume={name}"]) == 0
    assert (Path(name).expanduser() / "checkpoints/step_00000002").exists()


def test_a_hub_address_is_not_made_absolute():
    line = Overrides.parse(["task=custom", "data.path=hf://a/b", "data.more_paths=[hf://c/d,here]"])
    data = saved_form(new_config(line))["data"]
    assert [data["path"], *data["more_paths"]] == ["hf://a/b", "hf://c/d", str(Path("here").absolute())]


TASK = "# @package _global_\ndefaults: [custom, _self_]\ndata: {path: démos}\noptimizer:\n  lr: 1e-4\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("arm.yaml", f"# Our arm\n{TASK}".encode()),
        ("arm.yml", f"---\n{TASK}".encode("utf-8-sig")),
        ("arm.YAML", TASK.replace("\n", "\r\n").encode("utf-16")),
        ("arm.yaml", TASK.partition("\n")[2].replace("\n", "\r").encode()),
    ],
    ids=["comment", "marker", "windows", "no package"],
)
def test_a_task_file_is_read_however_it_was_saved(name, content):
    Path("mine/task").mkdir(parents=True)
    Path("mine/task", name).write_bytes(content)
    Path("mine/task/._arm.yaml").write_bytes(b"\0\5\x16\7\xff")  # as macOS leaves beside a copied file
    config = new_config(Overrides.parse(["--config-dir", "mine", "task=arm"]))
    assert (config.data.path, config.optimizer.lr) == ("démos", 1e-4)


def test_a_slip_in_a_task_file_is_shown_at_its_own_line(refused):
    Path("mine/task").mkdir(parents=True)
    Path("mine/task/arm.yaml").write_text("optimizer:\n\tlr: 1\n")
    message = refused("train", "--config-dir", "mine", "task=arm")
    assert f"{Path('mine/task/arm.yaml')} is not valid YAML" in message
    assert "line 2" in message
