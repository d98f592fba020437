"""Measure `improve` as a robot would use it, with Push-T standing in for the robot.

    python scripts/robot_trials.py outcomes RUN_DIR OUTPUT      # four rounds of 50 rollouts, each with one flag
    python scripts/robot_trials.py corrections RUN_DIR OUTPUT   # 30 corrected episodes, beside fresh demonstrations

The policy must observe `state`. Every figure is from the 500 test episodes.
"""

from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Iterable
from contextlib import closing
from itertools import count
from pathlib import Path

import diffpolicy
from diffpolicy.data.io.recorder import Recorder, Step
from diffpolicy.envs.pusht.env import PushT
from diffpolicy.envs.pusht.expert import expert_action
from diffpolicy.policy import Policy

FIRST_SEED = 500_000
PATIENCE, TAKEOVER = 30, 30  # steps without a better score, and steps that the expert then drives


def outcomes(source: Path, output: Path) -> dict[str, Path]:
    run_dir = source
    for number in range(4):
        rollouts = {"eval.record": output / f"rollouts_{number}", "eval.episodes": 50, "process.noise_scale": 1}
        diffpolicy.evaluate(run_dir, rollouts | {"eval.seed": FIRST_SEED + 50 * number, "eval.videos": 0})
        diffpolicy.improve(run_dir, run_dir=(run_dir := output / f"round_{number}"), data=output / f"rollouts_{number}")
    return {"after 200 rollouts": run_dir}


def corrections(source: Path, output: Path) -> dict[str, Path]:
    """The fresh demonstrations are learnt in the same way, as takeovers that last the whole episode."""
    policy = diffpolicy.load(source)
    corrected = [episode(policy, FIRST_SEED + number) for number in range(30)]
    frames = left = sum(step["intervention"] for steps in corrected for step in steps)
    fresh, seeds = [], count(FIRST_SEED)
    while left:
        fresh.append(episode(None, next(seeds))[:left])
        left -= len(fresh[-1])
    runs = {}
    for name, episodes in {"corrections": corrected, "demonstrations": fresh}.items():
        record(output / name, episodes)
        runs[f"{frames} frames of {name}"] = run_dir = output / f"with_{name}"
        diffpolicy.improve(source, run_dir=run_dir, data=output / name)
    return runs


def episode(policy: Policy | None, seed: int) -> list[Step]:
    """Without a policy, the expert drives throughout."""
    env, agent, steps = PushT(), policy and policy.agent(seed), list[Step]()
    env.reset(seed)
    best, waited, done = 0.0, 0, False
    while not done:
        observation, is_expert = env.observe(["state"]), waited >= PATIENCE or not agent
        action = agent.act(observation) if agent and not is_expert else expert_action(observation["state"])
        score, _, done = env.step(action)
        steps.append({**observation, "action": action.astype("float32"), "intervention": is_expert})
        waited, best = 0 if score > best and not is_expert else waited + 1, max(best, score)
        if agent and waited == PATIENCE + TAKEOVER:
            agent.reset()
            best, waited = score, 0
    return steps


def record(folder: Path, episodes: Iterable[list[Step]]) -> None:
    with closing(Recorder(folder, PushT.fps, {"state": None, "action": None})) as recorder:
        for steps in episodes:
            recorder.add(steps)


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("trial", choices=["outcomes", "corrections"])
    parser.add_argument("source", type=Path)
    parser.add_argument("output", type=Path)
    options = parser.parse_args()
    trial = outcomes if options.trial == "outcomes" else corrections
    made = {"source": options.source} | trial(options.source, options.output)
    results = {name: diffpolicy.evaluate(run_dir, {"eval.videos": 0}) for name, run_dir in made.items()}
    for name, result in results.items():
        print(f"| {name} | {result['success_rate']:.1%} | {result['score']:.3f} |")
