"""Roll a policy out with and without latency, joining chunks in each way, and print a Markdown table.

python scripts/latency.py RUN_DIR --latency 3
"""

import sys
from argparse import ArgumentParser, RawTextHelpFormatter
from contextlib import redirect_stdout

import diffpolicy
from diffpolicy.evaluation.rollout import check_latency, roll_out
from diffpolicy.evaluation.smoothness import jumps
from diffpolicy.evaluation.statistics import bootstrap_mean, success_rate
from diffpolicy.utils.errors import require
from diffpolicy_client.schedule import Join


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawTextHelpFormatter)
    parser.add_argument("policy", help="a run folder, a checkpoint or a policy folder")
    parser.add_argument("--latency", type=int, default=3, help="in steps (default: %(default)s)")
    parser.add_argument("--episodes", type=int, default=500)
    parser.add_argument("--seed", type=int, default=100_000, help="the first (default: that of the test seeds)")
    options = parser.parse_args()
    require(options.episodes > 0, "--episodes must be 1 or more.")
    policy = diffpolicy.load(options.policy)
    require(policy.spec.env, f"{options.policy} was trained without a simulator.")
    check_latency(policy, options.latency, None)

    print("| Latency | Join | Score | Success (95% interval) | Jump at boundaries | Jump within chunks |")
    print("| --- " * 6 + "|")
    seeds = range(options.seed, options.seed + options.episodes)
    joins: list[Join] = ["plain", "blend", "rtc"]
    for latency, join in [(0, joins[0]), *((options.latency, join) for join in joins)]:
        with redirect_stdout(sys.stderr):  # progress stays out of the table
            episodes = roll_out(policy, policy.spec.env or {}, seeds, n_envs=128, latency=latency, join=join)
        score, success = bootstrap_mean([e.score for e in episodes]), success_rate([e.success for e in episodes])
        cells = [
            f"{latency} | `{join}` | {score.mean:.3f}",
            f"{success.mean:.1%} ({100 * success.low:.1f} to {100 * success.high:.1f})",
            *("none" if jump is None else f"{jump:.3g}" for jump in jumps(episodes)),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    try:
        main()
    except diffpolicy.UserError as error:
        sys.exit(f"Error: {error}")
