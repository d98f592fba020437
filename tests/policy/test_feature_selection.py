"""Each of several tasks learns to ignore the objects of the others."""

import numpy as np
import pytest
import torch

import diffpolicy
from diffpolicy.policy.objectives.selection import SPEED, START
from tests.recipe.recordings import auto_trainer
from tests.training.test_frozen import pointing

TASKS = ("red", "blue")
SETTINGS = {"device": "cpu", "data.val_fraction": 0, "eval.every": 0}


@pytest.fixture(autouse=True)
def _no_language_model(monkeypatch):
    monkeypatch.setattr("diffpolicy.modalities.text._embed", lambda model, sentences: np.eye(4)[: len(sentences)])


def reaching(count=12, tasks=TASKS):
    """A joint is driven to the object that the instruction names."""
    random, episodes = np.random.default_rng(0), []
    for number, task in enumerate(tasks):
        for *objects, start in random.uniform(-1, 1, (count, 3)):
            path = objects[number] + (start - objects[number]) * 0.9 ** np.arange(33.0)[:, None]
            seen = {"joint": path[:-1], "objects": np.tile(objects, (32, 1)), "action": path[1:]}
            episodes.append({key: values.astype(np.float32) for key, values in seen.items()} | {"task": task})
    return episodes


def chosen(episodes, **settings):
    return auto_trainer(episodes, data__val_fraction=0, **settings).config.objectives["selection"]


def test_it_takes_objects_and_frozen_cameras_of_several_tasks_and_never_the_robots_own_state():
    assert chosen(reaching())["keys"] == ["objects"]
    assert chosen(pointing((2, 2)), train__frozen_share=0.5)["keys"] == ["camera"]
    assert not chosen(pointing((2, 2)))
    assert not chosen(reaching(tasks=["red"]))
    assert not chosen(reaching(), data__obs_keys=["joint", "task"])


def test_each_task_gives_up_the_other_object_and_still_goes_to_its_own():
    small = {"denoiser": "mlp", "train.batch_size": 32, "policy.n_obs_steps": 1, "policy.horizon": 4}
    policy = diffpolicy.train(reaching(), SETTINGS | small | {"train.steps": 500})
    noise_shares = (START + SPEED * policy.objective_0.logits[0].view(2, 2)).sigmoid()
    assert noise_shares.diagonal().max() < 0.015 and noise_shares.fliplr().diagonal().min() > 0.2  # from 0.018
    objects = np.random.default_rng(1).uniform(-0.7, 0.7, (64, 1, 2)).astype(np.float32)
    for own, task in enumerate(TASKS):
        plans = policy.predict({"joint": np.zeros((64, 1, 1), np.float32), "objects": objects, "task": task}, seed=0)
        assert np.corrcoef(plans[:, -1, 0], objects[:, 0, own])[0, 1] > 0.95


def test_micro_batches_add_up_to_the_batch():
    trainer = auto_trainer(reaching(), data__val_fraction=0, train__batch_size=8)
    batch = trainer.policy.preprocessor.transform_batch(trainer.load_batch(0), torch.Generator())
    whole, *parts = (
        trainer.policy.compute_loss(batch, torch.Generator().manual_seed(0), rows)
        for rows in (slice(None), slice(2), slice(2, None))
    )
    torch.testing.assert_close(sum(parts), whole)


def test_fine_tuning_starts_with_every_feature_and_with_no_selection_for_one_task():
    source = diffpolicy.train(reaching(), SETTINGS | {"train.steps": 5}, "source")
    assert source.objective_0.logits[0].any()
    tuned = auto_trainer(reaching(tasks=TASKS[::-1]), data__val_fraction=0, init_from="source").policy
    assert not tuned.objective_0.logits[0].any()
    assert not chosen(reaching(tasks=["red"]), init_from="source")


@pytest.mark.parametrize(
    ("wrong", "message"), [({"instruction": "joint"}, "is no observed text"), ({"keys": ["task"]}, "camera or vector")]
)
def test_keys_of_the_wrong_kind_are_refused(wrong, message):
    with pytest.raises(diffpolicy.UserError, match=message):
        chosen(
            reaching(), objectives__selection={"name": "feature_selection", "instruction": "task", "keys": []} | wrong
        )
