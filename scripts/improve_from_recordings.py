"""Measures `diffpolicy improve` from recordings, as an owner would use it, on the simulated SO-101.

    python train.py task=so101_state data.demos=10 run_dir=outputs/few
    python scripts/improve_from_recordings.py outputs/few trials outputs/trials
    python scripts/improve_from_recordings.py outputs/few takeovers outputs/takeovers

`trials` records four rounds of 50 with outcomes alone, and up to four more until a candidate is adopted. `takeovers`
has the scripted demonstrator rescue 20 episodes of a policy from state, and compares that with as many frames of new
demonstrations.
"""

import argparse
import json
from contextlib import closing
from itertools import count
from pathlib import Path

import diffpolicy
from diffpolicy.data.io.recorder import Recorder, Step
from diffpolicy.envs.so101.demonstrator import GRIPPER, SQUEEZE, Demonstrator
from diffpolicy.envs.so101.demos import MAX_STEPS
from diffpolicy.envs.so101.env import SO101
from diffpolicy.policy import Policy
from diffpolicy.policy.metadata import names_by_key

ROUNDS, TRIALS, TAKEOVERS, TESTS = 4, 50, 20, 200
FIRST_SEED, PATIENCE = 500_000, 300  # steps
ROLLOUTS = {"eval.videos": 0, "eval.processes": 1}


def from_trials(run: Path, folder: Path) -> dict[str, Path]:
    policies, is_adopted = {}, False
    for number in range(1, 2 * ROUNDS + 1):
        if not (trials := folder / f"trials_{number - 1}").exists():
            settings = {"eval.episodes": TRIALS, "eval.seed": FIRST_SEED + (number - 1) * TRIALS, "eval.collect": True}
            diffpolicy.evaluate(run, ROLLOUTS | settings | {"eval.record": trials, "output_dir": f"{trials}_results"})
        diffpolicy.improve(run, {}, run := folder / f"round_{number}", trials)
        is_adopted |= not json.loads((run / "improvement.json").read_text())["kept_source"]
        if number == ROUNDS:
            policies[f"untried candidate after {number * TRIALS} trials"] = next(run.glob("checkpoints/*1/candidate"))
        if number >= ROUNDS and is_adopted:
            return policies | {f"adopted by {number * TRIALS} trials": run}
    return policies


def episode(policy: Policy, seed: int, is_demonstration: bool) -> list[Step]:
    """The operator takes over for good once the gripper has closed on nothing, or the policy is taking too long."""
    env, agent, steps = SO101(max_steps=MAX_STEPS), policy.agent(seed), list[Step]()
    env.reset(seed)
    operator, was_open = Demonstrator(env, seed) if is_demonstration else None, False
    while True:
        opening, observation = env.joints()[GRIPPER], env.observe(policy.spec.modalities)
        was_open |= opening > 2 * SQUEEZE[1]
        has_missed = was_open and opening < SQUEEZE[1] + 1 and not env.is_placed(env.target)
        if not operator and (has_missed or len(steps) == PATIENCE):
            operator = Demonstrator(env, seed)
        if (action := next(operator, None) if operator else agent.act(observation)) is None:
            return steps
        outcome = env.step(action)
        steps.append(observation | {"action": action, "intervention": bool(operator)})
        if outcome.done:
            return steps


def from_takeovers(run: Path, folder: Path) -> dict[str, Path]:
    policy, seeds = diffpolicy.load(run), count(FIRST_SEED)
    helped = [episode(policy, next(seeds), False) for _ in range(TAKEOVERS)]
    shown, frames = list[list[Step]](), sum(step["intervention"] for steps in helped for step in steps)
    while sum(map(len, shown)) < frames:
        shown.append(episode(policy, next(seeds), True))
    for name, episodes in {"takeovers": helped, "demonstrations": shown}.items():
        with closing(Recorder(folder / name, policy.fps, names_by_key(policy.spec))) as recorder:
            for steps in episodes:
                recorder.add(steps)
        diffpolicy.improve(run, {}, folder / f"with_{name}", folder / name)
    return {
        f"{frames} frames of takeovers": folder / "with_takeovers",
        f"{len(shown)} demonstrations": folder / "with_demonstrations",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("experience", choices=["trials", "takeovers"])
    parser.add_argument("output", type=Path)
    options = parser.parse_args()
    improve = from_trials if options.experience == "trials" else from_takeovers
    rates = {}
    for number, (name, run) in enumerate(({"source": options.run} | improve(options.run, options.output)).items()):
        settings = ROLLOUTS | {"eval.episodes": TESTS, "output_dir": options.output / f"test_{number}"}
        rates[name] = diffpolicy.evaluate(run, settings)["success_rate"]
    (options.output / "success.json").write_text(json.dumps(rates))
    print(rates)


if __name__ == "__main__":
    main()
