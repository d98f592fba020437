import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from diffpolicy import UserError
from diffpolicy.data.windows import Batch
from diffpolicy.envs.pusht.env import PushT
from diffpolicy.envs.pusht.transforms.history_dropout import HistoryDropout
from diffpolicy.envs.pusht.transforms.planar import Goal, Mirror, PlanarFrame, rotate
from diffpolicy.policy.transforms.relative import RelativeActions
from tests.core.strategies import seeded
from tests.helpers import loss_of, make_policy, make_trainer

FRAME = PlanarFrame("block", 8, 0.1, keep_world=False, points=["hand"], poses=["goal"])


def scene(seed):
    torch.manual_seed(seed)
    obs = {"hand": torch.randn(3, 2, 2), "block": torch.randn(3, 2, 3), "goal": torch.randn(3, 2, 3)}
    return obs, torch.randn(3, 5, 3)


def batch_of(obs, actions, frames=None, final_obs=None):
    return Batch(obs, frames or {}, actions, torch.ones(actions.shape[:2], dtype=torch.bool), final_obs or {})


@seeded(40)
@given(st.sampled_from([FRAME, RelativeActions("hand"), RelativeActions("block", 1)]), st.integers(0, 999))
def test_decoding_undoes_encoding_and_a_gripper_is_left_alone(transform, seed):
    obs, actions = scene(seed)
    encoded = transform.encode(actions, obs)
    assert not torch.allclose(encoded, actions)
    assert torch.equal(encoded[..., 2], actions[..., 2])
    torch.testing.assert_close(transform.decode(encoded, obs), actions)


@seeded(40)
@given(st.integers(0, 999), st.floats(-7, 7))
def test_the_frame_hides_where_the_scene_lies(seed, angle):
    def moved(values, turn=angle):
        return torch.cat([rotate(values[..., :2], torch.tensor(angle)) + 3, values[..., 2:] + turn], dim=-1)

    obs, actions = scene(seed)
    elsewhere = {key: moved(values) for key, values in obs.items()}
    torch.testing.assert_close(FRAME.observe(elsewhere), FRAME.observe(obs), rtol=0, atol=1e-3)
    torch.testing.assert_close(FRAME.encode(moved(actions, 0), elsewhere), FRAME.encode(actions, obs))


def test_hindsight_aims_at_the_ending_and_prediction_at_the_goal():
    obs, actions = scene(0)
    goal, final_obs = Goal("block", "aim", [1, 2, 3], hindsight=True), {"block": torch.randn(3, 1, 3)}
    trained = goal.observe(goal.augment(batch_of(obs, actions, final_obs=final_obs), torch.Generator()).vectors)
    assert torch.equal(trained["aim"][:, -1], final_obs["block"][:, 0])
    assert goal.observe(obs)["aim"][2, 1].tolist() == [1, 2, 3]


def test_the_pusht_mirror_maps_the_task_onto_itself(pusht):
    mirror = next(
        t
        for t in make_policy(pusht, "task=pusht_state", "recipe=best").preprocessor.transforms
        if isinstance(t, Mirror)
    )
    obs = {"agent_pos": [10.0, 30], "block": [100.0, 50, 0.5], "goal": [256, 256, math.pi / 4]}
    batch = batch_of({k: torch.tensor(v).expand(200, 1, -1) for k, v in obs.items()}, torch.zeros(200, 1, 2))
    mirrored = mirror.augment(batch, torch.Generator().manual_seed(0))
    chosen = mirrored.actions[:, 0, 0] == 512
    assert 70 < chosen.sum() < 130
    expected = {"agent_pos": [482, 502], "block": [462, 412, math.pi / 2 - 0.5], "goal": obs["goal"]}
    for key, values in mirrored.vectors.items():
        np.testing.assert_allclose(values[chosen, 0], np.tile(expected[key], (chosen.sum(), 1)), atol=1e-4)
        assert torch.equal(values[~chosen], batch.vectors[key][~chosen])


@pytest.mark.parametrize("degrees", [0, 45, 90, 135])
def test_a_mirrored_picture_follows_its_mirrored_point(degrees):
    frames = torch.zeros(20, 1, 3, 7, 7, dtype=torch.uint8)
    frames[..., 1, 2] = 255
    batch = batch_of({}, torch.tensor([2.0, 1.0]).expand(20, 1, 2), {"camera": frames})
    mirrored = Mirror((3, 3), degrees).augment(batch, torch.Generator().manual_seed(0))
    x, y = mirrored.actions[:, 0].round().long().T
    assert len(mirrored.actions.unique(dim=0)) == 2
    assert (mirrored.frames["camera"][torch.arange(20), 0, 0, y, x] == 255).all()


def test_history_dropout_freezes_all_keys_of_some_samples():
    obs, frames = {"joints": torch.randn(400, 3, 2)}, {"camera": torch.rand(400, 2, 3, 4, 4)}
    dropped = HistoryDropout(0.25).augment(batch_of(obs, torch.zeros(400, 1, 2), frames), torch.Generator())
    chosen = (dropped.vectors["joints"] == obs["joints"][:, -1:]).flatten(1).all(1)
    assert 70 < chosen.sum() < 130
    assert torch.equal(dropped.vectors["joints"][~chosen], obs["joints"][~chosen])
    assert torch.equal((dropped.frames["camera"] == frames["camera"][:, -1:]).flatten(1).all(1), chosen)


def test_keypoints_give_back_the_pose(pusht):
    transform, env = make_policy(pusht, "task=pusht_keypoints", "recipe=best").preprocessor.transforms[0], PushT()
    for seed in range(10):
        env.reset(seed)
        obs = env.observe(["keypoint", "state"])
        pose = transform.observe({"keypoint": torch.tensor(obs["keypoint"])[None, None]})["block"]
        np.testing.assert_allclose(pose[0, 0], obs["state"][2:], atol=1e-3)


def test_prediction_undoes_all_that_training_applied(pusht):
    """A process that returns the training target must make `predict` return the demonstrated actions."""
    trainer = make_trainer(pusht, "task=pusht_state", "recipe=best", "transforms.mirror=null")
    policy, batch, seen = trainer.policy, trainer.windows.batch(torch.tensor([3, 40, 90])), []
    policy.process.noised = lambda actions, *rest: seen.append(actions) or (actions, 0, actions)
    policy.process.sample = lambda *arguments: seen[0]
    loss_of(policy, batch)
    np.testing.assert_allclose(
        policy.predict(batch.vectors), batch.actions[:, 1:][:, : policy.n_action_steps], atol=1e-3
    )


def test_clouds_stand_still_with_the_rest_and_are_never_left_unmirrored():
    clouds = {"cloud": torch.randn(4, 2, 9, 3)}
    batch = replace(batch_of({}, torch.zeros(4, 1, 2)), others=clouds)
    frozen = HistoryDropout(1).augment(batch, torch.Generator()).others["cloud"]
    assert torch.equal(frozen[:, 0], clouds["cloud"][:, 1])
    with pytest.raises(UserError, match=r"cannot reflect \['cloud'"):
        Mirror((0, 0), 90).augment(batch, torch.Generator())
