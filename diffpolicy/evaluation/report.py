"""Evaluates a policy into a folder: `results.json` and videos."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffpolicy.evaluation.rollout import Episode, check_compatible, roll_out
from diffpolicy.evaluation.statistics import Estimate, bootstrap_mean, success_rate
from diffpolicy.evaluation.video import replay, write_video
from diffpolicy.files import write_json
from diffpolicy.policy import Policy
from diffpolicy.registry import ENVS

FORMAT_VERSION = 1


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
) -> Report:
    """Roll out the seeds from `seed` upwards, and film the worst episode and the first few."""
    filmed_env = ENVS.build(env)
    check_compatible(policy.spec, filmed_env)
    folder.mkdir(parents=True, exist_ok=True)
    results = roll_out(policy, env, range(seed, seed + episodes), n_envs, processes)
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

    worst = min(results, key=lambda episode: (episode.score, -len(episode.actions)))
    filmed = [*[e for e in results if e is not worst][: videos - 1], worst] if videos else []
    paths = [folder / f"{'worst_' if e is worst else ''}seed_{e.seed}.mp4" for e in filmed]
    for episode, path in zip(filmed, paths, strict=True):
        write_video(path, replay(filmed_env, episode), filmed_env.fps)
    return Report(results, score, success, paths)
