"""Evaluates a policy into a folder: `results.json` and videos."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from diffpolicy.console import warn
from diffpolicy.envs.environment import Environment, close_env
from diffpolicy.errors import UserError
from diffpolicy.evaluation.rollout import Episode, check_compatible, roll_out
from diffpolicy.evaluation.statistics import Estimate, bootstrap_mean, success_rate
from diffpolicy.evaluation.video import replay, write_video
from diffpolicy.files import write_json
from diffpolicy.policy import Policy
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.registry import ENVS

FORMAT_VERSION = 1

Share = Callable[[Callable[[Sequence[int]], list[Episode]], Sequence[int]], list[Episode] | None]
"""Divides seeds among processes: (what rolls seeds out, all seeds) -> all episodes on the writer, None elsewhere."""


@dataclass(frozen=True)
class Report:
    episodes: list[Episode]
    score: Estimate
    success: Estimate
    videos: list[Path]
    """The worst episode's comes last."""

    def describe(self) -> str:
        return (
            f"Episodes  {len(self.episodes)}, seeds {self.episodes[0].seed} to {self.episodes[-1].seed}\n"
            f"Score     {self.score.describe('.3f')}\n"
            f"Success   {self.success.describe('.1%')}"
        )


def evaluate(
    policy: Policy,
    env: Mapping[str, Any],
    folder: Path,
    *,
    episodes: int,
    seed: int,
    n_envs: int,
    processes: int | None,
    videos: int,
    share: Share | None = None,
) -> Report | None:
    """Roll out the seeds from `seed` upwards, and film the worst episode and the first few."""
    check_env(policy.spec, env)
    roll_out_seeds = partial(roll_out, policy, env, n_envs=n_envs, processes=processes)
    seeds = range(seed, seed + episodes)
    results = share(roll_out_seeds, seeds) if share else roll_out_seeds(seeds)
    if results is None:
        return None
    score, success = bootstrap_mean([e.score for e in results]), success_rate([e.success for e in results])
    write_json(
        folder / "results.json",
        {
            "format_version": FORMAT_VERSION,
            "env": dict(env),
            "n_action_steps": policy.n_action_steps,
            "process": policy.spec.process,
            "score": score.mean,
            "score_interval": [score.low, score.high],
            "success_rate": success.mean,
            "success_interval": [success.low, success.high],
            "episodes": [
                {"seed": e.seed, "score": e.score, "success": e.success, "steps": len(e.actions)} for e in results
            ],
        },
    )
    return Report(results, score, success, _film(env, results, folder, videos) if videos else [])


def check_env(spec: PolicySpec, env: Mapping[str, Any]) -> None:
    """Refuse a simulator that does not give what the policy observes, or take its actions."""
    with opened(env) as simulator:
        check_compatible(spec, simulator)


@contextmanager
def opened(env: Mapping[str, Any]) -> Iterator[Environment]:
    simulator = ENVS.build(env)
    try:
        yield simulator
    finally:
        close_env(simulator)


def _film(env: Mapping[str, Any], episodes: Sequence[Episode], folder: Path, count: int) -> list[Path]:
    worst = min(episodes, key=lambda episode: (episode.score, -len(episode.actions)))
    filmed = [*[e for e in episodes if e is not worst][: count - 1], worst]
    paths = [folder / f"{'worst_' if e is worst else ''}seed_{e.seed}.mp4" for e in filmed]
    with opened(env) as simulator:
        try:
            for episode, path in zip(filmed, paths, strict=True):
                write_video(path, replay(simulator, episode), simulator.fps)
        except UserError as error:
            warn(f"There are no videos. {error}")
            return []
    return paths
