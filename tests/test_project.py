"""The scripts stay in step with the code."""

import os
import platform
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

from tests.helpers import ROOT, TINY, make_policy, run_script


@pytest.mark.parametrize(("rows", "widths", "size"), [(5, "[16,24,40]", 5), (37, "[32,64]", 3)])
def test_the_unet_equals_the_benchmarks_plain_one(robot, rows, widths, size, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from benchmarks.plain_unet import plain_twin

    policy = make_policy(robot, f"denoiser.down_dims={widths}", f"denoiser.kernel_size={size}").requires_grad_()
    inputs = torch.randn(rows, 16, 3), torch.randint(100, (rows,)), torch.randn(rows, policy.encoder.output_dim)
    results = []
    for unet in (policy.denoiser, plain_twin(policy)):
        output = unet(*inputs)
        output.square().mean().backward()
        results.append({"output": output} | {name: parameter.grad for name, parameter in unet.named_parameters()})
    torch.testing.assert_close(*results, rtol=0, atol=1e-5)


@pytest.mark.skipif(platform.system() != "Linux", reason="other systems get PyPI's build")
@pytest.mark.parametrize(
    ("cards", "build"),
    [
        ("580.65.06, 8.9", ""),
        ("580.65.06, 6.1\n580.65.06, 12.0", ""),
        ("580.65.06, 7.0", "cu126"),
        ("535.104.05, 8.6", "cu126"),
        ("570.86.10, 12.0", "cu129"),
        ("550.54.15, [N/A]", "cu126"),
        ("515.48.07, 8.6", "cpu"),
        ("580.65.06, 3.7", "cpu"),
        ("GPU 0: Orin (nvgpu)", "cpu"),
    ],
)
def test_setup_picks_a_torch_that_the_driver_and_the_newest_card_can_run(cards, build, tmp_path):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{cards}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    result = subprocess.run([ROOT / "scripts/torch_build"], env=variables, capture_output=True, text=True, check=True)
    assert (result.stdout.strip(), bool(result.stderr)) == (build, build == "cpu")


def test_the_gpu_check_runs_on_a_cpu_without_video_simulators_or_codecs(tmp_path, monkeypatch, robot):
    absent = ["av", "cv2", "gym_pusht", "gymnasium", "imagecodecs", "mujoco", "pygame", "pymunk", "shapely", "wandb"]
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({absent}))")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    run_script("scripts/gpu_check.py", "device=cpu", "stop_at=20", "seconds=0.01", "report=report.md")
    report = Path("report.md").read_text()
    assert (report.count(": passed in"), report.count(": not run, since it needs a")) == (5, 2)
    assert report.count("| diffpolicy |") == 3
    assert str(ROOT) not in report
    run_script("train.py", f"data.path={robot}", "run_dir=run", *TINY)


def imported_by(code):
    command = [sys.executable, "-c", f"import sys\n{code}\nprint(*sys.modules)"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


def test_help_and_a_misspelt_setting_do_not_wait_for_torch():
    commands = [["train", "--help"], ["train", "train.stpes=1"], ["train", "task=pushy"], ["eval", "chekpoint=x"]]
    code = f"from diffpolicy.cli.main import main\nassert [*map(main, {commands})] == [0, 2, 2, 2]"
    assert "torch" not in imported_by(code)


def test_pusht_is_simulated_without_torch_and_its_transforms_are_found_without_the_simulator():
    assert "torch" not in imported_by("from diffpolicy.registry import ENVS\nENVS['pusht']")
    code = "from diffpolicy.registry import OBJECTIVES, TRANSFORMS\nTRANSFORMS['mirror'], OBJECTIVES['locator']"
    assert not {"gymnasium", "pygame", "shapely"} & set(imported_by(code))


def test_a_first_action_imports_no_heavy_library(train):
    obs = "{'joints': [0] * 4, 'wrist.rgb': numpy.ones((16, 20, 3), 'u1')}"
    modules = imported_by(f"import diffpolicy, numpy\ndiffpolicy.load({str(train())!r}).agent().act({obs})")
    assert not {"diffusers", "hydra", "matplotlib", "zarr", "pyarrow", "torch._dynamo", "sympy"} & set(modules)


@pytest.mark.parametrize("task", sorted(path.stem for path in (ROOT / "conf/task").glob("*.yaml")))
def test_the_train_script_installs_the_extra_of_its_task(task, tmp_path):
    for stand_in in (tmp_path / "scripts/setup", tmp_path / ".venv/bin/python"):
        stand_in.parent.mkdir(parents=True)
        stand_in.write_text('#!/bin/sh\necho "$@"\n')
        stand_in.chmod(0o755)
    script = shutil.copy(ROOT / "scripts/train", tmp_path / "scripts")
    installed, trained = subprocess.check_output([script, "seed=1", f"task={task}"], text=True).splitlines()
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"].keys()
    assert extras & {task.split("_")[0]} <= set(filter(None, installed.split(","))) <= extras
    assert trained == f"./train.py seed=1 task={task}"
