from contextlib import closing

import numpy as np
import pytest

from diffpolicy import UserError
from diffpolicy.envs.pool import EnvPool
from diffpolicy.envs.pusht.env import PushT
from diffpolicy.envs.pusht.expert import expert_action
from diffpolicy.evaluation.rollout import roll_out
from tests.helpers import make_policy

SEEDS = list(range(200_000, 200_007))


def test_a_scripted_policy_scores_the_same_however_many_episodes_share_a_batch(pusht):
    policy = make_policy(pusht, "task=pusht_state", "policy.bounded=false", "continuity.steps=0")
    policy.plan = lambda obs, *_, **__: np.stack([expert_action(s) for s in obs["state"][:, -1].numpy()])[:, None]
    one, three, eight = (roll_out(policy, {"name": "pusht"}, SEEDS, *sizes) for sizes in [(1, 1), (3, 2), (8, 1)])
    assert one == three == eight
    assert [episode.seed for episode in one] == SEEDS
    assert all(episode.success and episode.score == 1 for episode in one)


@pytest.mark.parametrize(
    "options",
    [
        ["task=pusht_state", "recipe=best", "process.sampler=ddpm"],
        ["task=pusht_keypoints", "policy.n_action_steps=1"],
        ["task=pusht_image"],
    ],
)
def test_an_episode_goes_as_a_lone_agent_with_its_seed_would_drive_it(pusht, options):
    policy = make_policy(pusht, *options, "process.noise_scale=1")
    episode = roll_out(policy, {"name": "pusht", "max_steps": 12}, SEEDS[:3], n_envs=2)[1]
    env, agent = PushT(), policy.agent(seed=SEEDS[1])
    env.reset(SEEDS[1])
    for action in episode.actions:
        np.testing.assert_allclose(agent.act(env.observe(env.obs_shapes)), action, atol=0.01)
        env.step(action)
    assert len(episode.actions) == 12


def test_a_dead_worker_is_reported():
    with closing(EnvPool({"name": "pusht"}, {"state": range(1)}, processes=2)) as pool:
        pool._workers[0].kill()
        with pytest.raises(UserError, match="process died"):
            pool.reset({0: 5, 1: 6})


def test_only_frames_that_the_policy_sees_are_rendered():
    with closing(EnvPool({"name": "pusht"}, {"state": range(0, 3, 2), "image": range(1)}, processes=1)) as pool:
        pool.reset({0: 5})
        transitions = pool.step({0: np.full((8, 2), 256.0)})[0]
    assert [list(obs) for obs in transitions.observations] == [[]] * 5 + [["state"], [], ["state", "image"]]
