import json

import av
import numpy as np
import pytest

from diffpolicy.cli.main import main

SHORT = ["eval.episodes=7", "env.max_steps=16", "eval.videos=0"]


@pytest.fixture
def run_dir(train, pusht):
    return train("task=pusht_state", f"data.path={pusht}", "process.noise_scale=1")


def test_results_record_every_episode_and_repeat(run_dir):
    for _ in range(2):
        assert main(["eval", f"checkpoint={run_dir}", *SHORT, "eval.n_envs=3", "process.inference_steps=2"]) == 0
    first, second = (json.loads(path.read_text()) for path in run_dir.glob("eval/*/results.json"))
    assert first == second
    assert [episode["seed"] for episode in first["episodes"]] == list(range(100_000, 100_007))
    assert first["score"] == pytest.approx(np.mean([episode["score"] for episode in first["episodes"]]))
    assert first["score_interval"][0] < first["score"] < first["score_interval"][1]
    assert first["process"]["inference_steps"] == 2


def test_the_worst_episode_is_filmed(run_dir, tmp_path):
    assert main(["eval", f"checkpoint={run_dir}", *SHORT, "eval.videos=2", "output_dir=out"]) == 0
    worst = min(json.loads((tmp_path / "out/results.json").read_text())["episodes"], key=lambda e: e["score"])
    assert len(list(tmp_path.glob("out/*.mp4"))) == 2
    with av.open(tmp_path / f"out/worst_seed_{worst['seed']}.mp4") as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    assert len(frames) == 16
    assert not np.array_equal(frames[0], frames[-1])


def test_a_policy_does_not_differ_from_itself(run_dir, tmp_path, capsys):
    assert main(["eval", f"checkpoint={run_dir}", f"compare={run_dir}", *SHORT, "output_dir=out"]) == 0
    assert capsys.readouterr().out.count("within noise") == 2
    assert json.loads((tmp_path / "out/comparison.json").read_text())["score"]["estimate"]["mean"] == 0


MISTAKES = [
    ("", "checkpoint=RUN_DIR"),
    ("checkpoint=nowhere", "does not exist"),
    ("checkpoint=.", "holds no policy"),
    ("checkpoint=run env.name=pusht", "PushT offers"),
    ("checkpoint=run eval.episodes=0", "nothing to evaluate"),
    ("checkpoint=run process.inference_steps=0", "process.inference_steps=0"),
]


def test_mistakes_are_named(train, refused):
    train("data.obs_keys=[joints]")
    for arguments, named in MISTAKES:
        assert named in refused("eval", *arguments.split())
