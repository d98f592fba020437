"""500 evaluation episodes, against a plain loop that steps stock gym-pusht with the same policy's agent."""

import time
from collections.abc import Sequence

import gymnasium
import numpy as np

import diffpolicy
from benchmarks.timing import Bench, print_table
from diffpolicy.envs.pusht.env import start_state
from diffpolicy.evaluation.rollout import roll_out
from diffpolicy.policy import Policy

SEEDS = range(100_000, 100_500)
PLAIN_EPISODES = 10  # a round; its time is scaled to all the steps of the 500, which would take many minutes
ROUNDS = 2


def run(bench: Bench) -> None:
    for path in bench.policies:
        policy = diffpolicy.load(path, str(bench.device))
        times: dict[str, list[float]] = {"Plain loop": [], "diffpolicy": []}
        for number in range(ROUNDS):
            started = time.perf_counter()
            episodes = roll_out(policy, {"name": "pusht"}, SEEDS, n_envs=128)
            between = time.perf_counter()
            plain_steps = _plain_loop(policy, SEEDS[number * PLAIN_EPISODES :][:PLAIN_EPISODES])
            all_steps = sum(len(episode.actions) for episode in episodes)
            times["Plain loop"].append((time.perf_counter() - between) * all_steps / plain_steps)
            times["diffpolicy"].append(between - started)
        print_table(f"{len(SEEDS)} episodes from {', '.join(policy.spec.obs_shapes)}", times)


def _plain_loop(policy: Policy, seeds: Sequence[int]) -> int:
    """Returns the number of steps taken."""
    env = gymnasium.make(
        "gym_pusht:gym_pusht/PushT-v0", obs_type="pixels_agent_pos" if policy.spec.cameras else "state"
    )
    steps = 0
    for seed in seeds:
        agent, done = policy.agent(seed), False
        obs, _ = env.reset(options={"reset_to_state": start_state(seed)})
        while not done:
            named = {"state": obs} if isinstance(obs, np.ndarray) else obs | {"image": obs["pixels"]}
            obs, _, terminated, truncated, _ = env.step(agent.act(named))
            steps, done = steps + 1, terminated or truncated
    return steps
