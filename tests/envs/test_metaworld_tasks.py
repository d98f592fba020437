import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from diffpolicy.cli.main import main
from diffpolicy.envs.metaworld import many
from diffpolicy.envs.metaworld.env import task_classes
from diffpolicy.envs.metaworld.sentences import SENTENCES
from tests.helpers import TINY

pytest.importorskip("metaworld")


def test_every_task_has_a_sentence_of_its_own():
    assert SENTENCES.keys() == task_classes().keys()
    assert len(set(SENTENCES.values())) == 50
    assert [len(many.task_names(name)) for name in ("mt50", "ml45", "mt10", "reach-v3")] == [50, 45, 10, 1]


def test_a_stopped_recording_goes_on_and_rollouts_are_reported_by_task_and_group(monkeypatch, capsys):
    tasks = ["drawer-close-v3", "push-v3", "reach-v3"]
    monkeypatch.setattr(many, "task_names", lambda name: tasks if name == "mt10" else [name])
    monkeypatch.setattr("diffpolicy.modalities.text._embed", lambda model, sentences: np.eye(len(sentences), 3))
    command = ["train", "task=metaworld_mt10", "data.demos=1", "data.obs_keys=[hand,task]", *TINY]
    assert main([*command, "run_dir=first"]) == 0
    shutil.rmtree(next(Path("data").glob("*/reach-v3.zarr")))
    capsys.readouterr()
    assert main([*command, "run_dir=run"]) == 0
    printed = capsys.readouterr().out
    assert [f"Recording 1 {task}" in printed for task in tasks] == [False, False, True]

    def only_reaching_succeeds(self, action):
        return many.Outcome(0.0, self.task == "reach-v3", done=True)

    monkeypatch.setattr(many.MetaWorldTasks, "step", only_reaching_succeeds)
    assert main(["eval", "checkpoint=run", "eval.episodes=3", "eval.n_envs=1", "eval.videos=0", "output_dir=out"]) == 0
    results = json.loads(Path("out/results.json").read_text())
    assert results["tasks"] == {SENTENCES[task]: task == "reach-v3" for task in tasks}
    assert results["groups"] == {"easy": 0.5, "hard": 0, "mean of the groups": 0.25}
