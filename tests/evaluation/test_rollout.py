from functools import partial

import numpy as np
import pytest

from diffpolicy.envs.pusht import PushT
from diffpolicy.envs.pusht_expert import expert_action
from diffpolicy.evaluation.rollout import roll_out
from tests.helpers import make_policy

SEEDS = list(range(200_000, 200_007))


def test_a_scripted_policy_scores_the_same_however_many_episodes_share_a_batch(pusht):
    policy = make_policy(pusht, "task=pusht_state")
    policy.plan = lambda obs, generators: np.stack([expert_action(s) for s in obs["state"][:, -1].numpy()])[:, None]
    one, three, eight = (roll_out(policy, PushT, SEEDS, n_envs) for n_envs in (1, 3, 8))
    assert one == three == eight
    assert [episode.seed for episode in one] == SEEDS
    assert all(episode.success and episode.score == 1 for episode in one)


@pytest.mark.parametrize(
    "options",
    [
        ["task=pusht_state", "process.sampler=ddpm"],
        ["task=pusht_keypoints", "policy.n_action_steps=1"],
        ["task=pusht_image"],
    ],
)
def test_an_episode_goes_as_a_lone_agent_with_its_seed_would_drive_it(pusht, options):
    policy = make_policy(pusht, *options, "process.noise_scale=1")
    episode = roll_out(policy, partial(PushT, max_steps=12), SEEDS[:3], n_envs=2)[1]
    env, agent = PushT(), policy.agent(seed=SEEDS[1])
    env.reset(SEEDS[1])
    for action in episode.actions:
        np.testing.assert_allclose(agent.act(env.observe(env.obs_shapes)), action, atol=0.01)
        env.step(action)
    assert len(episode.actions) == 12
