import csv
import os
import statistics
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from diffpolicy.cli.main import main
from diffpolicy.training.metrics import read_metrics
from tests.helpers import assert_same_checkpoint, robot_data, write_zarr
from tests.training.processes import LOOPBACK, command, free_port, needs_posix

SMALL = ["data.obs_keys=[joints]", "data.val_fraction=0", "process=flow", "denoiser.down_dims=[16]"]


def table(folder):
    return list(csv.DictReader((folder / "results.csv").read_text(encoding="utf-8").splitlines()))


def test_a_sweep_averages_over_seeds_and_can_be_widened(robot, train, capsys):
    folder = Path("a sweep, l'été")
    arguments = ["train", "--multirun", *command(robot, *SMALL, name=folder), "optimizer.lr=1e-4,1e-2"]
    assert main([*arguments, "seed=0"]) == 0
    assert main([*arguments, "seed=range(2)"]) == 0

    rows = table(folder)
    assert [(row["optimizer.lr"], row["seeds"]) for row in rows] == [("0.0001", "2"), ("0.01", "2")]
    losses = [read_metrics(folder / f"optimizer.lr=0.01,seed={seed}")[-1]["loss"] for seed in (0, 1)]
    assert float(rows[1]["loss_mean"]) == pytest.approx(statistics.mean(losses))
    assert float(rows[1]["loss_std"]) == pytest.approx(statistics.stdev(losses))
    output = capsys.readouterr().out
    assert f"{statistics.mean(losses):.3f} +- {statistics.stdev(losses):.3f}" in output
    assert output.count("resumed at step 2") == 2
    assert_same_checkpoint(folder / "optimizer.lr=0.01,seed=1", train(*SMALL, "optimizer.lr=0.01", "seed=1"))


def test_datasets_and_own_groups_are_swept_and_a_failed_job_spares_the_others(robot, tmp_path, capsys):
    write_zarr(tmp_path / "données 1.zarr", robot_data(), [20])
    Path("mine/recipe").mkdir(parents=True)
    Path("mine/recipe/own_slow.yaml").write_bytes("optimizer:\r\n  lr: 1e-4\r\n".encode("utf-8-sig"))
    arguments = command("absent.zarr,données 1.zarr", *SMALL, "recipe=glob(own_*)")
    assert main(["train", "-m", "--config-dir", "mine", *arguments]) == 2
    assert "1 of 2 jobs did not finish" in capsys.readouterr().err
    rows = [(row["data.path"], row["recipe"], row["seeds"]) for row in table(tmp_path / "run")]
    assert rows == [("absent.zarr", "own_slow", "0"), ("données 1.zarr", "own_slow", "1")]
    (config,) = tmp_path.glob("run/*/config.yaml")
    assert yaml.safe_load(config.read_bytes())["optimizer"]["lr"] == 1e-4


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["seed=0,1"], "--multirun"),
        (["hydra/launcher=submitit_slurm"], "--multirun"),
        (["-m", "train.batch_size=4,0"], "In the job train.batch_size=0"),
        (["-m", "train.stesp=1,2"], "Did you mean 'train.steps'"),
        (["-m", "seed=range(1000000000)"], "1000 jobs"),
        (["-m", "seed=interval(0,1)"], "List the values"),
        (["-m", "data.obs_keys=a b,é"], "quote"),
        (["-m", "resume=run"], "run_dir="),
        (["-m", "hydra/launcher=submitit_slurm"], "login node"),
        (["-m", "hydra/launcher=slurm"], "submitit_slurm"),
        (["-m", "hydra.launcher.partition=gpu"], "partition"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_job(robot, refused, monkeypatch, arguments, named):
    monkeypatch.setenv("PATH", "")
    assert named in refused("train", *command(robot), *arguments)
    assert not Path("run").exists()


def test_a_clusters_settings_can_live_in_a_file(robot, refused, monkeypatch):
    Path("mine/hydra/launcher").mkdir(parents=True)
    Path("mine/hydra/launcher/ours.yaml").write_text("defaults: [submitit_slurm]\npartition: gpu\n")
    monkeypatch.setenv("PATH", "")
    assert "login node" in refused("train", "-m", *command(robot), "--config-dir", "mine", "hydra/launcher=ours")


# Runs the submitted script's tasks here, and again whenever a task has called `scontrol requeue`.
SBATCH = """\
#!/bin/bash
cp "$1" submitted.sh
export SLURM_JOB_ID=41 SLURM_NTASKS=1 SLURM_JOB_NUM_NODES=1 SLURM_NODEID=0 SLURM_PROCID=0 SLURM_LOCALID=0
(bash submitted.sh; [ -e requeued ] && SLURM_RESTART_COUNT=1 bash submitted.sh; touch over) >> job.log 2>&1 &
echo "Submitted batch job 41"
"""
# Starts the task, and at its first attempt pre-empts it once it has logged a step.
SRUN = """\
#!/bin/bash
while [ "$1" != "{python}" ]; do shift; done
"${{@//%j/41}}" &
while [ -z "$SLURM_RESTART_COUNT" ] && kill -0 $! && [ ! -s run/seed=0/metrics.jsonl ]; do sleep 0.02; done
[ -z "$SLURM_RESTART_COUNT" ] && kill -USR2 $!
wait
"""
SACCT = """\
#!/bin/sh
echo "JobID|State|NodeList"
[ -e over ] && echo "41|COMPLETED|here" || echo "41|RUNNING|here"
"""


@needs_posix
def test_a_slurm_job_is_pre_empted_requeued_and_finishes(robot, train, tmp_path, monkeypatch):
    Path("bin").mkdir()
    stand_ins = {"sbatch": SBATCH, "srun": SRUN.format(python=sys.executable)}
    for name, script in (stand_ins | {"scontrol": "#!/bin/sh\ntouch requeued", "sacct": SACCT}).items():
        Path("bin", name).write_text(script)
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    options = [*SMALL, "train.steps=150", "checkpoint.every=0"]
    slurm = ["hydra/launcher=submitit_slurm", "hydra.launcher.partition=gpu"]
    assert main(["train", "-m", *command(robot, *options), "seed=range(1)", *slurm]) == 0, Path("job.log").read_text()
    assert "#SBATCH --partition=gpu" in Path("submitted.sh").read_text()
    assert "resumed at step" in Path("job.log").read_text()
    assert_same_checkpoint(tmp_path / "run/seed=0", train(*options, name="unbroken"))


@needs_posix
@pytest.mark.parametrize(
    ("given", "taken"), [("", ["4", "5", "6", "7", "4"]), ("0,1", ["4,5", "6,7", "4,5", "6,7", "4,5"])]
)
def test_each_local_job_takes_gpus_of_its_own(robot, monkeypatch, given, taken):
    """The launcher's part is played here: it shows every job the same GPUs."""
    seen = []

    def launch(launcher, run, jobs, folder):
        for job in jobs:
            monkeypatch.setenv("SUBMITIT_EXECUTOR", "local")
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", given)
            run(job)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.setattr("diffpolicy.config.multirun.Launcher.launch", launch)

    def train(overrides):
        seen.append(os.environ["CUDA_VISIBLE_DEVICES"])
        return SimpleNamespace(is_main=False)

    monkeypatch.setattr("diffpolicy.training.sweep.train", train)
    main(["train", "-m", *command(robot, *SMALL), "seed=range(5)"])
    assert seen == taken


def test_the_tasks_of_a_submitit_job_train_as_one_team(robot, tmp_path, monkeypatch):
    for name, value in (LOOPBACK | {"MASTER_PORT": str(free_port())}).items():
        monkeypatch.setenv(name, value)
    launcher = ["hydra/launcher=submitit_local", "hydra.launcher.tasks_per_node=2"]
    assert main(["train", "-m", *command(robot, *SMALL), *launcher]) == 0
    assert [row["seeds"] for row in table(tmp_path / "run")] == ["1"]
    assert "Processes 2" in next(tmp_path.glob("run/.submitit/*/*_0_log.out")).read_text()
