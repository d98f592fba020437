"""Tasks that share a scene are taught to ignore each other's objects."""

from pathlib import Path

import numpy as np
import pytest
import torch

import diffpolicy
from tests.helpers import assert_same_checkpoint
from tests.recipe.recordings import auto_trainer
from tests.training.test_frozen import picture

TASKS = ("red", "blue")
SETTINGS = {"device": "cpu", "data.val_fraction": 0, "eval.every": 0}


@pytest.fixture(autouse=True)
def _no_language_model(monkeypatch):
    monkeypatch.setattr("diffpolicy.modalities.text._embed", lambda model, sentences: np.eye(4)[: len(sentences)])


def reaching(count=20, tasks=TASKS, seed=0, slip=0.0):
    """A joint is driven to the object that the instruction names, at any pace. The state has it and both objects."""
    random, episodes = np.random.default_rng(seed), []
    for number, task in enumerate(tasks):
        for *objects, start in random.uniform(-1, 1, (count, 3)):
            goal = objects[number] + slip * random.normal()
            path = goal + (start - goal) * random.uniform(0.8, 0.92) ** np.arange(33.0)[:, None]
            seen = {"state": np.hstack([path[:-1], np.tile(objects, (32, 1))]), "action": path[1:]}
            episodes.append({key: values.astype(np.float32) for key, values in seen.items()} | {"task": task})
    return episodes


def filmed(episodes):
    def frames(state):
        return np.stack([picture(*np.rint(10 + 9 * state[0, 1:]).astype(int))] * len(state))

    return [each | {"state": each["state"][:, :1], "camera": frames(each["state"])} for each in episodes]


def masks(episodes):
    return auto_trainer(episodes, data__val_fraction=0).distractors.masks


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("units", [1e-3, 1e3])
def test_the_other_object_is_found_in_any_units_and_never_the_robot_or_its_own(seed, units):
    episodes = [each | {key: units * each[key] for key in ("state", "action")} for each in reaching(seed=seed)]
    assert masks(episodes)["state"].tolist() == [[False, False, True], [False, True, False]]


def test_goals_that_only_the_start_or_the_end_of_an_episode_depends_on_are_kept():
    def with_second_goal(episode, goal):
        onward = goal + (episode["action"][-1] - goal) * 0.8 ** np.arange(1.0, 17)[:, None]
        actions = np.vstack([episode["action"], onward], dtype=np.float32)
        joint = np.vstack([episode["state"][:1, :1], actions[:-1]])
        return episode | {"state": np.hstack([joint, episode["state"][[0] * 48, 1:]]), "action": actions}

    episodes = [with_second_goal(each, each["state"][0, 2 - TASKS.index(each["task"])]) for each in reaching()]
    assert not masks(episodes)


def test_a_reading_that_no_task_follows_is_kept():
    random = np.random.default_rng(0)
    episodes = [each | {"force": np.full((32, 1), random.normal(), np.float32)} for each in reaching()]
    assert set(masks(episodes)) == {"state"}


def test_tasks_in_different_scenes_and_two_wordings_of_one_task_lose_nothing():
    elsewhere = [each | {"state": each["state"] + np.float32([0, 3, 0])} for each in reaching()[20:]]
    assert not masks(reaching()[:20] + elsewhere)
    assert not masks([each | {"task": TASKS[n % 2]} for n, each in enumerate(reaching(40, ["red"]))])


def test_one_task_or_few_episodes_or_a_robot_without_a_state_lose_nothing():
    assert not auto_trainer(reaching(tasks=["red"]), data__val_fraction=0).distractors
    assert not masks(reaching(count=10))
    assert not masks([{key: each[key] for key in ("camera", "action", "task")} for each in filmed(reaching())])


def test_a_batch_keeps_its_joints_goals_and_actions_and_gets_other_samples_distractors():
    trainer = auto_trainer(reaching(), data__val_fraction=0)
    batch = trainer.load_batch(0)
    shuffled = trainer.distractors.shuffled(batch, torch.Generator())
    before, after = (each.vectors["state"][:, -1] for each in (batch, shuffled))
    is_red = batch.vectors["task"][:, -1, 0] > 0.5
    for rows, own, other in ((is_red, 1, 2), (~is_red, 2, 1)):
        assert torch.equal(after[rows][:, [0, own]], before[rows][:, [0, own]])
        assert (after[rows, other] != before[rows, other]).float().mean() > 0.8
        assert torch.isin(after[rows, other], before[:, other]).all()
    assert torch.equal(shuffled.actions, batch.actions)


def test_training_differs_only_where_there_is_a_distractor():
    def losses(episodes):
        trainers = (auto_trainer(episodes, **SETTINGS, train__ignore_distractors=each) for each in ("auto", False))
        return {trainer.train_step(trainer.load_batch(0)) for trainer in trainers}

    assert len(losses(reaching())) == 2
    alone = [each | {"state": each["state"][:, [0, 1 + TASKS.index(each["task"])]]} for each in reaching()]
    assert len(losses(alone)) == 1


def test_plans_go_to_their_own_object_and_depend_less_on_the_other_by_which_slips_could_be_memorised():
    def influence(ignore_distractors):
        settings = {"denoiser": "mlp", "train.steps": 400, "train.batch_size": 64, "policy.n_obs_steps": 1}
        settings |= {"policy.horizon": 16, "policy.n_action_steps": 16, "train.ignore_distractors": ignore_distractors}
        policy = diffpolicy.train(reaching(slip=0.2), SETTINGS | settings, f"run_{ignore_distractors}")
        states = np.random.default_rng(1).uniform(-0.8, 0.8, (256, 1, 3)).astype(np.float32)
        moved = np.concatenate([states[..., :2], states[::-1, :, 2:]], axis=2)
        before, after = (policy.predict({"state": each, "task": "red"}, seed=0)[:, -1, 0] for each in (states, moved))
        assert np.corrcoef(before, states[:, 0, 1])[0, 1] > 0.9
        return np.abs(after - before).mean()

    assert influence("auto") < 0.7 * influence(False)


def test_frozen_keypoints_on_the_other_object_are_found_and_a_resume_finds_the_same():
    episodes, settings = filmed(reaching()), {"train.steps": 60, "train.frozen_share": 0.1, "train.batch_size": 8}
    settings |= {"optimizer.warmup_steps": 2}
    trainer = auto_trainer(episodes, **SETTINGS | settings)
    for step in range(55):
        assert "camera" not in trainer.distractors.masks
        trainer.train_step(trainer.load_batch(step))
    red, blue = trainer.distractors.masks["camera"]
    assert (red & ~blue).any() and (blue & ~red).any()

    diffpolicy.train(episodes, SETTINGS | settings, "whole")
    diffpolicy.train(episodes, SETTINGS | settings | {"train.stop_at": 57}, "stopped")
    diffpolicy.train(episodes, {"resume": "stopped"}, "stopped")
    assert_same_checkpoint(Path("whole"), Path("stopped"))
