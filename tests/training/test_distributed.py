"""Several real processes, joined by gloo on the loopback interface."""

import json
import os
import signal
import sys
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed.run
from safetensors.torch import load_file

from diffpolicy import UserError
from diffpolicy.cli.main import main
from diffpolicy.data.windows import Windows
from diffpolicy.training.checkpoints import Checkpoints
from diffpolicy.training.distributed import Distributed
from diffpolicy.training.metrics import read_metrics
from diffpolicy.training.optimizer import Optimizer
from tests.helpers import ROOT, TINY, assert_same_checkpoint, build, newest_checkpoint, robot_data, write_zarr
from tests.training.processes import before, command, free_port, needs_posix, run, started

pytestmark = needs_posix


def note(kind, value):
    with Path(f"{kind}_{os.environ['RANK']}.jsonl").open("a") as file:
        print(json.dumps(value), file=file)


def noted(kind, rank):
    path = Path(f"{kind}_{rank}.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def keep_first_gradient(name):
    def keep(optimizer, step):
        if step == 1:
            parts = optimizer._parameters
            gradient = torch.cat([p.grad.flatten() for p in parts])
            torch.save((gradient, torch.cat([p.detach().flatten() for p in parts])), f"{name}_{os.environ['RANK']}.pt")

    before(Optimizer, "step", keep)


def weights(run_dir, part="state"):
    tensors = load_file(newest_checkpoint(run_dir) / part / "model.safetensors")
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def test_two_processes_match_one_and_a_run_begun_on_two_finishes_on_one(robot, train, tmp_path, capsys):
    options = ["train.steps=6", "train.batch_size=5", "train.mask_padding=true", "train.noise_draws=2"]
    options += ["image.crop=[12,16]", "image.shift=2", "train.log_every=1", "eval.every=3", "optimizer.warmup_steps=1"]
    run(command(robot, *options, name="one"), partial(keep_first_gradient, "one"))
    two = command(robot, *options, "train.accumulation=2", "train.stop_at=3")
    first, other = run(two, partial(keep_first_gradient, "two"), processes=2)
    assert "Processes 2" in first
    assert "Step 3" not in other

    (alone, start), (one, _), (another, _) = (torch.load(f"{name}.pt") for name in ("one_0", "two_0", "two_1"))
    assert torch.equal(one, another)
    assert (one - alone).norm() < 1e-5 * alone.norm()

    assert main(["train", "resume=run", "train.accumulation=1"]) == 0
    assert "was 2 x 2 and is now 1 x 1" in capsys.readouterr().out
    initial = weights(train(*options, "optimizer.lr=1e-30", "optimizer.muon_lr=1e-30", "train.steps=1", name="still"))
    update = weights(tmp_path / "one") - initial
    assert update.norm() > 0.01 * start.norm()
    assert (weights(tmp_path / "run") - initial - update).norm() < 0.03 * update.norm()
    for shared, single in zip(read_metrics(tmp_path / "run"), read_metrics(tmp_path / "one"), strict=True):
        assert shared | {"seconds": 0} == pytest.approx(single | {"seconds": 0}, rel=0.01)


def note_samples_and_saves():
    before(Windows, "batch", lambda _, indices, without, rows=None: rows and note("rows", indices[rows].tolist()))
    before(Checkpoints, "save", lambda _, step, *rest: note("saves", step))


def test_two_processes_match_one_once_the_cameras_are_frozen(robot):
    options = ["train.steps=4", "train.frozen_share=0.5", "train.batch_size=3", "train.log_every=1", "image.shift=2"]
    run(command(robot, *options, name="one"))
    run(command(robot, *options, "train.accumulation=2"), processes=2)
    one, two = ([record["loss"] for record in read_metrics(Path(name))] for name in ("one", "run"))
    assert len(two) == 4 and two == pytest.approx(one, rel=1e-3)


def test_a_resumed_group_sees_the_samples_of_one_unbroken_process(tmp_path):
    data = write_zarr(tmp_path / "ten.zarr", robot_data(10), [10])
    options = ["train.steps=6", "data.obs_keys=[joints]", "data.val_fraction=0", "train.log_every=1"]
    run(command(data, *options, name="one"), note_samples_and_saves)
    expected = noted("rows", 0)
    assert len(expected) == 6
    for path in tmp_path.glob("*.jsonl"):
        path.unlink()

    run(command(data, *options, "train.stop_at=1"), note_samples_and_saves, processes=2)
    run(["resume=run"], note_samples_and_saves, processes=2)
    assert [first + second for first, second in zip(noted("rows", 0), noted("rows", 1), strict=True)] == expected
    assert (noted("saves", 0), noted("saves", 1)) == ([1, 6], [])
    assert [r["lr"] for r in read_metrics(tmp_path / "run")] == [r["lr"] for r in read_metrics(tmp_path / "one")]
    run(command(data, *options, name="unbroken"), processes=2)
    assert_same_checkpoint(tmp_path / "run", tmp_path / "unbroken")


def test_rollouts_are_shared_and_a_network_may_sit_a_share_out(pusht, tmp_path):
    options = ["task=pusht_image", "recipe=best", "eval.episodes=3", "env.max_steps=9", "eval.videos=1"]
    run(command(pusht, *options, "train.batch_size=2"), processes=2)
    scored = ["eval.episodes=3", "eval.seed=200000", "eval.videos=0", "output_dir=alone"]
    assert main(["eval", "checkpoint=run", *scored]) == 0
    shared, alone = (json.loads(next(Path(f).rglob("results.json")).read_text()) for f in ("run/rollouts", "alone"))
    assert [episode["seed"] for episode in shared["episodes"]] == [200000, 200001, 200002]
    assert shared["episodes"] == [pytest.approx(episode, abs=1e-3) for episode in alone["episodes"]]
    assert len(list(tmp_path.glob("run/rollouts/*/*.mp4"))) == 1


ENDLESS = ["train.steps=100000", "train.log_every=1", "data.obs_keys=[joints]", "eval.every=0"]


def test_a_signal_to_any_process_stops_all_at_one_saved_step(robot, tmp_path):
    with started(command(robot, *ENDLESS, "checkpoint.every=0"), processes=2) as (first, other):
        first.wait_for_step(tmp_path / "run", 2)
        other.process.terminate()
        (code, output), (other_code, _) = first.finish(), other.finish()
    assert code == other_code == 128 + signal.SIGTERM
    assert "resume=run" in output
    assert newest_checkpoint(tmp_path / "run").name == f"step_{read_metrics(tmp_path / 'run')[-1]['step'] + 1:08d}"


def hang_in_any_teardown():
    torch.distributed.destroy_process_group = threading.Event().wait
    threading.Thread(target=threading.Event().wait).start()


@pytest.mark.parametrize("victim", [0, 1])
def test_a_dead_rank_is_reported_and_costs_no_checkpoint(robot, tmp_path, victim):
    with started(command(robot, *ENDLESS, "checkpoint.every=2"), hang_in_any_teardown, processes=2) as commands:
        commands[0].wait_for_step(tmp_path / "run", 3)
        commands[victim].process.kill()
        code, output = commands[1 - victim].finish()
    assert code == 2
    assert "lost touch" in output
    assert "GLOO_SOCKET_IFNAME" in output
    assert "Traceback" not in output
    step = int(newest_checkpoint(tmp_path / "run").name.removeprefix("step_"))
    assert main(["train", "resume=run", f"train.stop_at={step + 1}"]) == 0


@pytest.mark.parametrize(
    ("option", "named"), [("train.batch_size=1", "all 2 processes together"), ("device=cuda:0", "cannot share")]
)
def test_settings_that_do_not_suit_a_group_are_refused(robot, option, named):
    assert named in run(command(robot, option), processes=2, code=2)[0]


def test_an_automatic_batch_may_be_too_small_for_a_group(robot):
    with pytest.raises(UserError, match="batch_size=32 is the batch of all 64"):
        build(robot, "train.batch_size=auto", distributed=Distributed(0, 64))


def test_a_stray_world_size_is_explained(robot, refused, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "torchrun" in refused("train", *command(robot))


def torchrun(script, *arguments):
    """The real launcher, told to fork its workers, which spares each the import of torch."""
    flags = ["--nproc-per-node=2", "--max-restarts=1", "--run-path", "--start-method=fork"]
    flags += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={free_port()}"]
    torch.distributed.run.main([*flags, str(script), *arguments])
    sys.exit()


DIES_ONCE = """
import os, runpy, signal
from diffpolicy.training.ema import Ema

if os.environ["RANK"] == "1" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    update = Ema.update
    Ema.update = lambda ema, step: os.kill(os.getpid(), signal.SIGKILL) if step == 3 else update(ema, step)
runpy.run_path({script!r}, run_name="__main__")
"""


def test_torchrun_restarts_a_group_that_then_continues_by_itself(robot, tmp_path):
    options = ["task=custom", f"data.path={robot}", *TINY, "train.steps=4", "checkpoint.every=2", "train.log_every=1"]
    options += ["data.obs_keys=[joints]", "data.val_fraction=0", "process=flow"]
    Path("dies_once.py").write_text(DIES_ONCE.format(script=str(ROOT / "train.py")))
    with started([], partial(torchrun, tmp_path / "dies_once.py", *options)) as (launcher,):
        code, output = launcher.finish()
    assert code == 0, output
    assert "resumed at step 2" in output
    (run_dir,) = (tmp_path / "outputs").iterdir()
    run([*options, "run_dir=unbroken"], processes=2)
    assert_same_checkpoint(run_dir, tmp_path / "unbroken")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_two_gpus_match_one(robot, tmp_path):
    options = ["device=cuda", "train.precision=fp32", "train.log_every=1"]
    run(command(robot, *options, name="one"))
    run(command(robot, *options), processes=2)
    losses = [[record["loss"] for record in read_metrics(tmp_path / name)] for name in ("run", "one")]
    assert losses[0] == pytest.approx(losses[1], rel=0.01)
