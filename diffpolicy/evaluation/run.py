"""Evaluates a saved policy: in its simulator, or else against recorded actions."""

import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from diffpolicy.config.settings import EvalConfig
from diffpolicy.data.arrays import Episodes
from diffpolicy.data.outcomes import CANDIDATE
from diffpolicy.evaluation.offline.report import compare_offline
from diffpolicy.evaluation.overlay import write_overlays
from diffpolicy.evaluation.recordings import held_out_by_both, open_recordings, score_offline
from diffpolicy.evaluation.report import FORMAT_VERSION, check_env, evaluate_rollouts
from diffpolicy.evaluation.rollout import new_controller
from diffpolicy.evaluation.statistics import compare
from diffpolicy.policy import Policy
from diffpolicy.policy.collecting import SEEDS, Collector, load_for_trials
from diffpolicy.policy.io.storage import find_policy
from diffpolicy.registry import ENVS, Component
from diffpolicy.utils.console import HEADING, log
from diffpolicy.utils.device import choose_device
from diffpolicy.utils.errors import UserError, memory_errors_as_user_errors, require
from diffpolicy.utils.files import new_folder, new_output_folder, write_json
from diffpolicy.utils.text import listed


class Result(NamedTuple):
    file: Path
    summary: str


def evaluate(config: EvalConfig, arrays: Episodes | None = None) -> dict[str, Any]:
    """Returns the contents of the `results.json` or `offline.json` that it writes."""
    files = []
    for file, summary in evaluations(config, arrays):
        log.info(summary)
        files.append(file)
    return json.loads(files[0].read_bytes())


def evaluations(config: EvalConfig, arrays: Episodes | None = None) -> Iterator[Result]:
    """Each policy's result as soon as it is known, then their comparison."""
    require(config.checkpoint, "Say which policy to evaluate: checkpoint=RUN_DIR")
    require(
        config.eval.record or not config.eval.collect, "eval.collect needs a folder for the trials: eval.record=DIR"
    )
    require(config.eval.episodes, "eval.episodes=0 leaves nothing to evaluate. Use 1 or more.")
    with memory_errors_as_user_errors("Lower eval.n_envs, or choose fewer data.episodes."):
        sources = [find_policy(path) for path in (config.checkpoint, config.compare) if path]
        changes = {name: _given(getattr(config, name)) for name in ("policy", "continuity", "process", "robot")}
        device = str(choose_device(config.device))  # and not the one that is quickest for a single robot
        loaded = [load_for_trials(source, device, config.eval.collect, **changes) for source in sources]
        policies, collectors = zip(*loaded, strict=True)
        env = (policies[0].spec.env or {}) | _given(config.env)
        if "name" in env and arrays is None and not _given(dict(config.data)):
            yield from _roll_out(sources, policies, collectors, ENVS.check(env), config)
        else:
            changed = [name for name, value in config.eval if value != getattr(EvalConfig().eval, name)]
            if unused := [f"eval.{name}" for name in changed if name not in ("overlay", "videos")]:
                log.warning(f"Only rollouts in a simulator read {listed(unused)}. This evaluation is offline.")
            yield from _score(sources, policies, arrays, config)


def _score(
    sources: Sequence[Path], policies: Sequence[Policy], arrays: Episodes | None, config: EvalConfig
) -> Iterator[Result]:
    opened = [open_recordings(config.data, arrays, *each) for each in zip(sources, policies, strict=True)]
    opened = held_out_by_both(sources, opened) if config.compare else opened
    folder, reports = _output_folder(config, sources[0], "offline"), []
    places = folder, folder / "compared"
    for source, policy, recordings, place in zip(sources, policies, opened, places, strict=False):
        reports.append(report := score_offline(source, policy, recordings, place))
        files = f"Results   {place / 'offline.json'}\nReport    {place / 'report.png'}"
        if config.eval.overlay:
            videos = write_overlays(policy, recordings.dataset, recordings.episodes[: config.eval.videos], place)
            files += "".join(f"\nVideo     {video}" for video in videos)
        yield Result(place / "offline.json", f"{files}\n\n{report.describe()}")
    if config.compare:
        yield Result(folder / "comparison.json", compare_offline(reports[0], reports[1], folder))


def _roll_out(
    sources: Sequence[Path],
    policies: Sequence[Policy],
    collectors: Sequence[Collector],
    env: Component,
    config: EvalConfig,
) -> Iterator[Result]:
    for policy in policies:
        check_env(policy.spec, env)
        new_controller(policy, config.eval.latency, config.eval.join)
    settings, episodes = config.eval, []
    if settings.collect and settings.seed == EvalConfig().eval.seed:  # else every round would have the test's starts
        settings = settings.model_copy(update={"seed": random.SystemRandom().choice(SEEDS)})
    folder = _output_folder(config, sources[0], f"seed_{settings.seed}")
    for source, policy, collector, subfolder in zip(sources, policies, collectors, ("", "compared"), strict=False):
        log.info(f"Policy    {source.with_name(CANDIDATE) if collector.is_candidate else source}", extra=HEADING)
        place, record = folder / subfolder, settings.record and settings.record / subfolder
        report = evaluate_rollouts(
            policy, env, place, settings, settings.latency, settings.join, record=record, collector=collector
        )
        assert report
        if not settings.collect:
            report.add_to_card(source, policy)
        episodes.append(report.episodes)
        videos = "".join(f"Video     {video}\n" for video in report.videos)
        yield Result(place / "results.json", f"{report.describe()}\nResults   {place / 'results.json'}\n{videos}")
    if config.compare:
        differences = compare(episodes[0], episodes[1])
        content = {name: asdict(difference) for name, difference in differences.items()}
        write_json(folder / "comparison.json", {"format_version": FORMAT_VERSION, **content})
        score, success = differences["score"].describe("+.3f"), differences["success"].describe("+.1%")
        summary = f"First minus second, seed by seed\nScore     {score}\nSuccess   {success}"
        yield Result(folder / "comparison.json", summary)


def _output_folder(config: EvalConfig, policy_folder: Path, label: str) -> Path:
    checkpoint = policy_folder.parent
    try:
        if folder := config.output_dir:
            is_used = any((folder / name).exists() for name in ("results.json", "offline.json"))
            require(not is_used, f"{folder} already holds results. Choose another output_dir.")
            folder.mkdir(parents=True, exist_ok=True)
            return folder
        if checkpoint.parent.name == "checkpoints":
            return new_folder(checkpoint.parents[1] / "eval", f"{checkpoint.name}_{label}")
        return new_output_folder("eval")
    except OSError as error:
        fix = "Name a folder that you may write to with output_dir=DIR."
        raise UserError(f"Cannot keep the results in {error.filename}: {error.strerror}. {fix}") from error


def _given(overrides: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in overrides.items() if value is not None}
