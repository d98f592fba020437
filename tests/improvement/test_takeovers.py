from pathlib import Path

import numpy as np
import pytest
import torch

import diffpolicy
from diffpolicy.config.settings import RecordingSettings
from diffpolicy.data.corrections import WithCorrections
from diffpolicy.improvement.recordings import Recordings
from tests.behaviour.plants import ease, episode, hold
from tests.data import writers

HOME, GOAL, LEADER = np.array([0.0, 0.0]), np.array([1.0, 0.5]), np.array([0.7, 0.1])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("arm")
    paths = [ease(HOME, GOAL * random.uniform(0.9, 1.1, 2), 60) for _ in range(8)]
    writers.write_npz(folder / "demos", [episode(path, HOME) for path in paths])
    diffpolicy.train(folder / "demos", {"train.steps": 1, "data.fps": 30, "device": "cpu"}, folder / "run")
    return folder / "run"


def learnt(policy, trial):
    """Every window that `improve` draws from a trial, as its newest states, its actions, and which of those count."""
    writers.write_npz(Path("trials"), [trial])
    rollouts, imitated = Recordings(RecordingSettings(path="trials"), policy).corrections(policy)
    windows = WithCorrections(rollouts, rollouts, imitated, repeats=1)
    batch = windows.batch(torch.arange(len(rollouts), len(windows)))
    return batch.vectors["state"][:, -1].numpy(), batch.actions.numpy(), batch.action_mask.numpy()


def test_the_leap_to_a_leader_arm_is_not_learnt_and_loosens_no_limit(source):
    path = np.vstack([ease(HOME, 0.2 * GOAL, 20), hold(LEADER, 5), ease(LEADER, GOAL, 50)])
    policy = diffpolicy.load(source)
    states, actions, _ = learnt(policy, episode(path, HOME) | {"intervention": np.arange(len(path)) >= 20})
    assert 30 < len(states) < 55
    assert np.abs(actions[:, policy.first_action] - states).max() < 0.05
    improved = diffpolicy.improve(source, {"improve.steps": 1}, "improved", "trials")
    assert improved.spec.robot == policy.spec.robot


def test_no_window_spans_a_reset_or_the_policys_own_turn(source):
    attempt, helped = episode(ease(HOME, GOAL, 60), HOME), np.ones(120, bool)
    helped[80:86] = False
    trial = {key: np.concatenate([values, values]) for key, values in attempt.items()} | {"intervention": helped}
    policy = diffpolicy.load(source)
    states, actions, counts = learnt(policy, trial)
    assert len(states) == helped.sum()
    assert (np.diff(actions, axis=1) >= 0).all()
    reached = np.where(counts, actions[..., 0], 0).max(1)
    assert reached[:60].max() == pytest.approx(GOAL[0])
    assert reached[60:80].max() <= trial["action"][79, 0] + 1e-6


def test_a_takeover_that_is_all_leap_is_refused_before_a_run_is_made(source):
    path = np.vstack([ease(HOME, 0.2 * GOAL, 20), hold(LEADER, 2)])
    writers.write_npz(Path("trials"), [episode(path, HOME) | {"intervention": np.arange(len(path)) >= 20}])
    with pytest.raises(diffpolicy.UserError, match="No takeover is left"):
        diffpolicy.improve(source, {}, "improved", "trials")
    assert not Path("improved").exists()
