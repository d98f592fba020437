import numpy as np
import pytest
import torch

import diffpolicy
from diffpolicy.training import neighbours
from diffpolicy.training.neighbours import find_neighbours
from tests.helpers import assert_same_checkpoint
from tests.recipe.recordings import arm_episodes, auto_trainer, following

FRAMES = 40


def detours(sides, seed=0):
    """Each passes an obstacle on its side, at a pace of its own."""
    random, episodes = np.random.default_rng(seed), []
    for side in sides:
        forward = np.linspace(0, 1, FRAMES)[:, None] ** random.uniform(0.8, 1.25)
        path = np.hstack([forward, side * random.uniform(0.25, 0.35) * np.sin(np.pi * forward)])
        episodes.append({"state": following(path), "action": path})
    return episodes


def windows_of(episodes):
    return auto_trainer(episodes, data__val_fraction=0, data__trim_idle=False).windows


@pytest.mark.parametrize(("left", "right"), [(28, 12), (35, 5), (7, 3), (15, 1)])
def test_neighbours_are_like_moments_of_other_episodes_that_go_the_same_way(left, right):
    sides = torch.tensor([1] * left + [-1] * right)
    found = find_neighbours(windows_of(detours(sides.tolist())))
    own = torch.arange(len(found))[:, None].expand_as(found)
    is_mixed, before_obstacle = found != own, own % FRAMES < FRAMES // 2
    assert is_mixed.float().mean() > 0.6
    assert (found // FRAMES != own // FRAMES)[is_mixed].all()
    assert (found % FRAMES - own % FRAMES).abs().max() < FRAMES // 4
    assert (sides[found // FRAMES] == sides[own // FRAMES])[before_obstacle].all()


def test_a_large_dataset_is_matched_in_runs_of_whole_episodes(monkeypatch):
    monkeypatch.setattr(neighbours, "WINDOWS_AT_ONCE", 10 * FRAMES)
    found = find_neighbours(windows_of(detours([1] * 30)))
    own = torch.arange(30 * FRAMES)[:, None]
    assert (found // (10 * FRAMES) == own // (10 * FRAMES)).all()
    assert (found != own).float().mean() > 0.6


def test_it_is_left_out_for_few_or_dense_episodes_and_for_a_choice_among_several_values():
    choices = [each | {"action": np.c_[each["action"], np.arange(90) // 25]} for each in arm_episodes(20)]
    filmed = [each | {"camera": np.full((90, 16, 16, 3), 120, np.uint8)} for each in arm_episodes(10)]
    used = [auto_trainer(each).config.train.mixup for each in (arm_episodes(20), arm_episodes(10), filmed * 3, choices)]
    assert used == [True, False, False, False]


def test_it_is_left_out_beside_a_users_own_transform():
    own = {"name": "relative_actions", "anchor": "state", "columns": 1}
    assert not auto_trainer(arm_episodes(20), transforms={"own": own}).config.train.mixup


def test_a_resumed_run_draws_the_same_neighbours(tmp_path):
    episodes, settings = (
        arm_episodes(20, 30),
        {"train.steps": 4, "train.batch_size": 7, "eval.every": 0, "device": "cpu"},
    )
    diffpolicy.train(episodes, settings, "whole")
    diffpolicy.train(episodes, settings | {"train.stop_at": 2}, "parts")
    diffpolicy.train(episodes, {"resume": "parts"})
    assert "mixup: true" in (tmp_path / "parts/config.yaml").read_text()
    assert_same_checkpoint(tmp_path / "whole", tmp_path / "parts")
