"""Evaluates a policy into a folder: `results.json`, videos, and if asked the rollouts as a dataset."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from diffpolicy.config.settings import RolloutSettings
from diffpolicy.data.io.recorder import EPISODES, Recorder, Step
from diffpolicy.envs.environment import Environment, close_env
from diffpolicy.evaluation.overlay import annotated_replay
from diffpolicy.evaluation.rollout import Episode, roll_out
from diffpolicy.evaluation.smoothness import jumps
from diffpolicy.evaluation.statistics import Estimate, bootstrap_mean, success_rate
from diffpolicy.evaluation.video import replay, write_video
from diffpolicy.policy import Policy
from diffpolicy.policy.collecting import AS_IT_IS, Collector
from diffpolicy.policy.io.model_card import Facts, add_result
from diffpolicy.policy.metadata import names_by_key
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.registry import ENVS
from diffpolicy.utils.console import log
from diffpolicy.utils.errors import UserError, require
from diffpolicy.utils.files import write_json
from diffpolicy_client.controller import Join
from diffpolicy_client.protocol import ACTION, SUCCESS

FORMAT_VERSION = 1
MEAN = "mean of the groups"

Share = Callable[[Callable[[Sequence[int]], list[Episode]], Sequence[int]], list[Episode] | None]
"""Divides seeds among processes: (what rolls seeds out, all seeds) -> all episodes on rank 0, None elsewhere."""


@dataclass(frozen=True)
class Report:
    episodes: list[Episode]
    score: Estimate
    success: Estimate
    videos: list[Path]
    """The worst episode's comes last."""
    conditions: Facts
    by_task: dict[str, dict[str, float]]
    """Success rates: of the `tasks`, if there are several, and of any `groups` that the simulator puts them in."""

    def add_to_card(self, policy_folder: Path, policy: Policy) -> None:
        measures = {"score": self.score.describe(".3f"), "success": self.success.describe(".1%")}
        add_result(policy_folder, policy, self.conditions, measures)

    def describe(self) -> str:
        labels = {"tasks": "Task ", "groups": "Group"}
        rates = [(labels[part], *pair) for part, own in self.by_task.items() for pair in own.items()]
        return "".join(f"{label}     {rate:6.1%}  {name}\n" for label, name, rate in rates) + (
            f"Episodes  {len(self.episodes)}, seeds {self.episodes[0].seed} to {self.episodes[-1].seed}\n"
            f"Score     {self.score.describe('.3f')}\n"
            f"Success   {self.success.describe('.1%')}"
        )


def evaluate_rollouts(
    policy: Policy,
    env: Mapping[str, Any],
    folder: Path,
    settings: RolloutSettings,
    latency: int = 0,
    join: Join | None = None,
    share: Share | None = None,
    record: Path | None = None,
    collector: Collector = AS_IT_IS,
) -> Report | None:
    """Roll out the seeds from `settings.seed` upwards, and film the worst episode and the first few."""
    seeds = range(settings.seed, settings.seed + settings.episodes)
    with _recording(record, policy.spec, env, collector) if record else nullcontext() as on_finished:

        def roll_out_seeds(own: Sequence[int]) -> list[Episode]:
            return roll_out(
                policy, env, own, settings.n_envs, settings.processes, latency, join, on_finished, collector=collector
            )

        results = share(roll_out_seeds, seeds) if share else roll_out_seeds(seeds)
    if results is None:
        return None
    score, success = bootstrap_mean([e.score for e in results]), success_rate([e.success for e in results])
    by_task = _success_by_task(results, getattr(ENVS[env["name"]], "task_groups", {}))
    content = {
        "format_version": FORMAT_VERSION,
        "env": dict(env),
        "n_action_steps": policy.n_action_steps,
        "process": policy.spec.process,
        "latency": latency,
        "join": join,
        "jumps": jumps(results)._asdict(),
        "score": score.mean,
        "score_interval": [score.low, score.high],
        "success_rate": success.mean,
        "success_interval": [success.low, success.high],
        **by_task,
        "episodes": [
            {"seed": e.seed, "score": e.score, "success": e.success, "steps": len(e.actions)}
            | ({"task": e.task} if e.task else {})
            for e in results
        ],
    }
    write_json(folder / "results.json", content)
    filmed = _film(policy, env, results, folder, settings) if settings.videos else []
    conditions = {
        "simulator": env.get("id", env["name"]),
        "task": env.get("task") or env.get("tasks") or (env.get("kwargs") or {}).get("task"),
        "step limit": env.get("max_steps"),
        "seeds": f"{seeds[0]} to {seeds[-1]}",
        "inference steps": policy.process.inference_steps,
        "noise scale": policy.process.noise_scale,
        "action steps": policy.n_action_steps,
        "latency": latency or None,
        "join": join,
    }
    return Report(results, score, success, filmed, conditions, by_task)


def _success_by_task(episodes: Sequence[Episode], group_of: Mapping[str, str]) -> dict[str, dict[str, float]]:
    def means(pairs: Iterable[tuple[str, float]]) -> dict[str, float]:
        values = defaultdict(list)
        for name, value in pairs:
            values[name].append(value)
        return {name: float(np.mean(own)) for name, own in sorted(values.items())}

    if len(tasks := means((episode.task, episode.success) for episode in episodes)) < 2:
        return {}
    groups = means((group_of[task], rate) for task, rate in tasks.items() if task in group_of)
    return {"tasks": tasks} | ({"groups": groups | means((MEAN, x) for x in groups.values())} if groups else {})


def check_env(spec: PolicySpec, env: Mapping[str, Any]) -> None:
    """Refuse a simulator that does not give what the policy observes, or take its actions."""
    with opened(env) as simulator:
        name = getattr(simulator, "id", type(simulator).__name__)
        offered, width = simulator.obs_shapes, simulator.action_dim
    require(not spec.origins, f"{name} gives float32, which loses the motion of {list(spec.origins)}. Leave out task.")
    fix = "For data that is not from this simulator, leave out task."
    for key, shape in spec.obs_shapes.items():
        fits = offered.get(key) == shape
        require(fits, f"The policy observes '{key}' of shape {shape}, but {name} offers {offered}. {fix}")
    fits = spec.action_dim == width
    require(fits, f"The policy's actions have {spec.action_dim} columns, but {name} takes {width}. {fix}")


@contextmanager
def opened(env: Mapping[str, Any]) -> Iterator[Environment]:
    simulator = ENVS.build(env)
    try:
        yield simulator
    finally:
        close_env(simulator)


def _film(
    policy: Policy, env: Mapping[str, Any], episodes: Sequence[Episode], folder: Path, settings: RolloutSettings
) -> list[Path]:
    worst = min(episodes, key=lambda episode: (episode.score, -len(episode.actions)))
    filmed = [*[e for e in episodes if e is not worst][: settings.videos - 1], worst]
    paths = [folder / f"{'worst_' if e is worst else ''}seed_{e.seed}.mp4" for e in filmed]
    frames_of: Any = partial(annotated_replay, policy=policy) if settings.overlay else replay
    with opened(env) as simulator:
        try:
            for episode, path in zip(filmed, paths, strict=True):
                write_video(path, frames_of(simulator, episode), simulator.fps)
        except UserError as error:
            log.warning(f"There are no videos. {error}")
            return []
    return paths


@contextmanager
def _recording(
    folder: Path, spec: PolicySpec, env: Mapping[str, Any], collector: Collector
) -> Iterator[Callable[[Episode], None]]:
    """Yields what records a finished episode: the policy's observations, and any of its labels that `env` has.

    A rollout observes only what its policy needs, so each is played again.
    """
    require(not (folder / EPISODES).exists(), f"{folder} already holds rollouts. Choose another eval.record.")
    with opened(env) as simulator:
        keys = [key for key in (*spec.modalities, *spec.labels) if key in simulator.obs_shapes]
        columns = dict.fromkeys(keys) | names_by_key(spec)
        with closing(Recorder(folder, spec.fps or simulator.fps, columns)) as recorder:
            yield lambda episode: recorder.add(_recorded_steps(simulator, episode, keys, collector))


def _recorded_steps(simulator: Environment, episode: Episode, keys: list[str], collector: Collector) -> list[Step]:
    simulator.reset(episode.seed)
    steps, flags = [], collector.flags(episode.seed)
    for action in episode.actions:
        observation: Step = simulator.observe(keys)
        steps.append(observation | flags | {ACTION: action, SUCCESS: bool(simulator.step(action).success)})
    return steps
