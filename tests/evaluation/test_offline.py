import json
import shutil

import h5py
import numpy as np
import pytest
import torch

import diffpolicy
from diffpolicy.cli.main import main
from diffpolicy.config.compose import Overrides
from diffpolicy.evaluation.offline import evaluate_offline
from diffpolicy.training.metrics import read_metrics
from diffpolicy.training.run_config import resumed_config
from diffpolicy.training.summary import next_steps
from tests.helpers import TINY, build, newest_checkpoint, robot_data, write_zarr


@pytest.mark.plots
def test_errors_are_in_the_robots_units_by_step_and_column(tmp_path):
    frames = np.arange(24.0)[:, None]
    path = write_zarr(tmp_path / "ramp.zarr", {"action": frames * [1, 10], "position": frames}, [12, 24])
    trainer, held = build(path, "policy.horizon=6", "policy.n_action_steps=2")
    policy, steps = trainer.ema.policy, torch.arange(5.0)[:, None]
    # Exact in the first column. In the second, 3 off at the first step, 6 at the next, and so on.
    held.dataset.source.columns = {"action": ["a $x^", "b"]}
    policy.decode = lambda sample, encoded, count: (
        ((encoded.stages[0]["position"][:, -1:] + steps) * torch.tensor([1, 10]) + (steps + 1) * torch.tensor([0, 3]))
        * sample.any()
    )  # a blank sample is the average plan, which knows nothing
    report = evaluate_offline(policy, held.dataset, held.held_out, tmp_path).as_json()
    assert report["policy"]["by_step_and_column"] == [[0, 3 * step] for step in range(1, 6)]  # padding is left out
    assert report["policy"]["by_column"] == pytest.approx([0, (12 * 3 + 11 * 6) / 23])
    assert report["hold_still"]["by_step_and_column"][0] == pytest.approx([11 / 12, 110 / 12])  # the first has no past
    assert [each["mean"] for each in report["by_phase"].values()] == pytest.approx([2.25, 2.25, 2.25, 2.1])
    assert (tmp_path / "report.png").read_bytes().startswith(b"\x89PNG")
    assert [each["name"] for each in report["findings"]] == ["unproven"]
    policy.decode = lambda sample, encoded, count: torch.full((len(sample), count, 2), 500.0)
    assert evaluate_offline(policy, held.dataset, held.held_out, tmp_path).findings[0].name == "inaccurate"


@pytest.mark.plots
def test_a_run_without_a_simulator_is_scored_offline_and_eval_agrees(train, tmp_path, capsys):
    run_dir = train()
    logged = read_metrics(run_dir)[-1]
    assert (run_dir / "offline/step_00000002/report.png").exists()
    assert (run_dir / "curves.png").exists()
    assert main(["eval", f"checkpoint={run_dir}", "output_dir=out"]) == 0
    assert "hold still" in capsys.readouterr().out
    assert json.loads((tmp_path / "out/offline.json").read_text())["action_error"] == pytest.approx(
        logged["action_error"]
    )
    reports = (
        json.loads(path.read_text()) for path in (tmp_path / "out/offline.json", *run_dir.glob("offline/*/*.json"))
    )
    assert next(reports) == next(reports)
    assert "hold still error" in (newest_checkpoint(run_dir) / "policy/README.md").read_text()


def test_a_lone_policy_is_scored_on_the_dataset_given(train, robot, refused, tmp_path):
    shutil.copytree(newest_checkpoint(train("data.obs_keys=[joints]")) / "policy", tmp_path / "lone")
    assert "data.path=PATH" in refused("eval", "checkpoint=lone")
    other = write_zarr(tmp_path / "other.zarr", robot_data() | {"joints": np.zeros((20, 5))}, [20])
    assert "trained on (4,)" in refused("eval", "checkpoint=lone", f"data.path={other}")
    assert main(["eval", "checkpoint=lone", f"data.path={robot}", "output_dir=out"]) == 0
    renamed = write_zarr(
        tmp_path / "renamed.zarr", {"action": robot_data()["action"], "q": robot_data()["joints"]}, [20]
    )
    assert main(["eval", "checkpoint=lone", f"data.path={renamed}", "data.aliases={joints:q}", "data.stride=2"]) == 0
    assert len(json.loads((tmp_path / "out/offline.json").read_text())["policy"]["by_column"]) == 3


def test_the_advice_follows_the_held_out_error(train):
    run_dir = train("checkpoint.every=1")
    shutil.rmtree(run_dir / "offline")  # whose findings have their own remedies
    expected = {"It overfitted": (1.0, 2.0), "Train for longer": (2.0, 1.0)}
    for idea, errors in expected.items():
        lines = [json.dumps({"step": step, "action_error": error}) for step, error in enumerate(errors, start=1)]
        (run_dir / "metrics.jsonl").write_text("\n".join(lines))
        ideas = next_steps(run_dir, resumed_config(Overrides(), run_dir))
        assert [each[: len(idea)] for each in ideas if each.startswith(tuple(expected))] == [idea]


def test_a_fine_tune_shows_where_it_started_and_what_it_forgot(train, tmp_path, capsys):
    source = train(name="source")
    error = read_metrics(source)[-1]["action_error"]
    capsys.readouterr()
    train(f"init_from={source}")
    printed = capsys.readouterr().out
    assert f"Step 0:  action_error {error:.3f}" in printed
    assert f"Old data  action_error {error:.3g} before fine-tuning" in printed
    train(f"init_from={shutil.copytree(newest_checkpoint(source) / 'policy', tmp_path / 'lone')}", name="other")
    assert "not at hand" in capsys.readouterr().out


def test_one_short_episode_with_every_shape_of_key_goes_from_training_to_acting(tmp_path, capsys):
    random = np.random.default_rng(0)
    obs = {
        "obs/arm.left/width": random.random(5),
        "obs/force": random.random((5, 1)),
        "obs/closed": random.random((5, 2)) > 0.5,
        "obs/grey": random.integers(256, size=(5, 12, 16, 1), dtype=np.uint8),
        "obs/wrist": random.random((5, 3, 16, 20)).astype(np.float16),
        "obs/depth": random.random((5, 1, 36, 40)),
        "obs/cloud": random.random((5, 400, 3)),
    }
    with h5py.File(tmp_path / "d.hdf5", "w") as file:
        file.create_group("data/demo_0").update(obs | {"actions": random.random(5)})
    assert main(["train", "task=custom", "data.path=d.hdf5", "run_dir=run", *TINY, "train.stop_at=1"]) == 0
    assert main(["train", "resume=run"]) == 0
    assert main(["eval", "checkpoint=run", "output_dir=out"]) == 0
    assert "held no episodes out" in capsys.readouterr().out
    assert len(json.loads((tmp_path / "out/offline.json").read_text())["policy"]["by_step"]) == 5

    policy = diffpolicy.load("run")
    obs["obs/wrist"] = (255 * obs["obs/wrist"]).astype(np.uint8).transpose(0, 2, 3, 1)
    other_axes = {key: obs[key][..., 0] for key in ("obs/force", "obs/grey")}
    other_axes["obs/arm.left/width"] = obs["obs/arm.left/width"][:, None]
    first = policy.predict({key: values[None, [0] * policy.n_obs_steps] for key, values in obs.items()}, seed=0)[0, 0]
    acted = policy.agent(seed=0).act({key: values[0] for key, values in (obs | other_axes).items()})
    np.testing.assert_allclose(acted, first, atol=1e-5)
