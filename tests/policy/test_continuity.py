import numpy as np
import pytest
import torch

from diffpolicy.policy.continuity import Continuity, coasting_weights
from tests.recipe.recordings import ARM_ORDER, arm_episodes, auto_trainer


@pytest.fixture(scope="module")
def policy():
    """Untrained, so that its plans are rough and far from the arm."""
    return auto_trainer(arm_episodes(), data__fps=30, policy__bounded=False).ema.policy


def observed(episode, frame):
    return {"state": episode["state"][None, frame - 2 : frame + 1]}


def test_coasting_carries_the_last_changes_on():
    weights = coasting_weights(torch.tensor([[0, 0.5], [0, 0]]), 3)
    assert weights[1].tolist() == [[0.5, 0.75, 0.875], [0, 0, 0]]
    assert not weights[0].any()


def test_a_chunk_sets_off_from_the_previous_commands_at_their_speed(policy):
    episode = arm_episodes(seed=1)[0]
    previous = episode["action"][37:40]
    chunk = policy.predict(observed(episode, 40) | {"previous_action": previous[None]}, seed=0)[0]
    speed = np.diff(previous, axis=0).mean(0)[:4]
    np.testing.assert_allclose(chunk[0, :4] - previous[-1, :4], speed, atol=0.35 * np.abs(speed).max())


def test_without_previous_commands_it_sets_off_from_the_joints_that_they_drive(policy):
    episode = arm_episodes(seed=1)[0]
    still = {"state": episode["state"][None, [40, 40, 40]]}
    np.testing.assert_allclose(policy.predict(still, seed=0)[0, 0, :4], episode["state"][40, ARM_ORDER], atol=0.3)


def test_the_network_never_sees_previous_commands_and_a_switch_is_left_alone(policy):
    episode = arm_episodes(seed=1)[0]
    chunks = [
        policy.predict(observed(episode, 40) | {"previous_action": episode["action"][None, n : n + 3]}, seed=0)
        for n in (0, 80)
    ]
    np.testing.assert_array_equal(chunks[0][..., 4], chunks[1][..., 4])


def test_an_agent_goes_on_from_its_own_commands_or_from_those_that_a_limit_changed(policy):
    agent, observation = policy.agent(seed=0), {"state": arm_episodes(seed=1)[0]["state"][40]}
    actions = np.stack([agent.act(observation) for _ in range(3 * policy.n_action_steps)])[:, :4]
    steps = np.abs(np.diff(actions, axis=0)).max(1)
    assert steps[policy.n_action_steps - 1 :: policy.n_action_steps].max() <= steps.max() / 1.01
    agent.reset()
    held = np.append(observation["state"][ARM_ORDER] + 1, 0)
    limited = [agent.act(observation | {"previous_action": held}) for _ in range(policy.n_action_steps + 1)]
    np.testing.assert_allclose(limited[-1][:4], held[:4], atol=0.3)
    agent.reset()
    np.testing.assert_array_equal(agent.act(observation)[:4], actions[0])


def test_an_angle_crosses_its_seam_the_short_way(policy):
    column = policy.spec.continuity.columns[0].model_copy(update={"wrap": (360.0, 0.0), "momentum": [0, 1]})
    settings = policy.spec.continuity.model_copy(update={"columns": [column]})
    continuity = Continuity(policy.spec.model_copy(update={"continuity": settings}), 10)
    path = ((torch.arange(13.0) * 2 + 170 + 180) % 360 - 180)[None, :, None].expand(1, 13, 5)
    chunk = continuity(path[:, 2:], path[:, :3], {"state": torch.zeros(1, 3, 5)})
    assert ((chunk - path[:, 3:] + 180) % 360 - 180).abs().max() < 0.01
    assert chunk.abs().max() <= 180
