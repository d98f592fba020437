from itertools import count
from types import SimpleNamespace

import pytest
import yaml

import diffpolicy
from diffpolicy.training import budget, frozen
from tests.helpers import assert_same_checkpoint
from tests.recipe.recordings import auto_trainer, velocity_episodes
from tests.recipe.test_colours import filmed

SETTINGS = {"train.batch_size": 4, "data.val_fraction": 0, "device": "cpu"}


def take_seconds_a_step(monkeypatch, seconds):
    clock = count(step=seconds * budget.STEPS_PER_ROUND)
    monkeypatch.setattr(budget, "time", SimpleNamespace(perf_counter=clock.__next__))


def test_minutes_become_steps_once_and_the_timing_leaves_no_trace(tmp_path, monkeypatch):
    episodes = velocity_episodes()
    take_seconds_a_step(monkeypatch, 15)
    diffpolicy.train(episodes, SETTINGS | {"train.minutes": 2, "train.stop_at": 3}, "budget")
    saved = yaml.safe_load((tmp_path / "budget/config.yaml").read_text())
    assert (saved["train"]["steps"], saved["eval"]["every"]) == (8, 2)

    take_seconds_a_step(monkeypatch, 1)
    diffpolicy.train(episodes, {"resume": "budget", "train.minutes": 2})
    diffpolicy.train(episodes, SETTINGS | {"train.steps": 8}, "steps")
    assert_same_checkpoint(tmp_path / "budget", tmp_path / "steps")


def test_frozen_steps_and_their_encoding_are_timed_too(monkeypatch):
    paces = {False: 0.1, True: 0.02}
    monkeypatch.setattr(budget, "_pace", lambda trainer: paces[trainer.state.step >= trainer.frozen_after])
    trainer = auto_trainer(filmed(), train__minutes=0.2, train__frozen_share=0.75)
    encoding = frozen.ENCODING_SHARE * 0.1 * trainer.frozen.encodings / 32
    assert encoding > 2
    assert trainer.config.train.steps * (0.25 * 0.1 + 0.75 * 0.02) + encoding == pytest.approx(12, rel=0.03)
    # The estimate of the time left counts it too, or it would take the wait for the pace of every frozen step.
    first = trainer.work_until(trainer.frozen_after + 1) - trainer.work_until(trainer.frozen_after)
    assert 0.1 * first == pytest.approx(encoding + 0.1 * frozen.COST)


def test_minutes_and_steps_together_are_refused():
    with pytest.raises(diffpolicy.UserError, match="not both"):
        diffpolicy.train(velocity_episodes(), {"train.minutes": 2, "train.steps": 8})
