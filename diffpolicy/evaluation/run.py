"""Evaluates a saved policy: in its simulator, or else against recorded actions."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from diffpolicy.config.settings import EvalConfig
from diffpolicy.data.arrays import Episodes
from diffpolicy.evaluation.recordings import open_recordings, score_offline
from diffpolicy.evaluation.report import FORMAT_VERSION, Report, check_env, evaluate_rollouts
from diffpolicy.evaluation.rollout import check_latency
from diffpolicy.evaluation.statistics import compare
from diffpolicy.policy import Policy
from diffpolicy.policy.io.storage import find_policy, load_policy
from diffpolicy.registry import ENVS, Component
from diffpolicy.utils.console import say, warn
from diffpolicy.utils.errors import UserError, memory_errors_as_user_errors, require
from diffpolicy.utils.files import new_folder, new_output_folder, write_json
from diffpolicy.utils.text import listed


@memory_errors_as_user_errors("Lower eval.n_envs, or choose fewer data.episodes.")
def evaluate(config: EvalConfig, arrays: Episodes | None = None) -> dict[str, Any]:
    """Returns the contents of the `results.json` or `offline.json` that it writes."""
    require(config.checkpoint, "Say which policy to evaluate: checkpoint=RUN_DIR")
    require(config.eval.episodes, "eval.episodes=0 leaves nothing to evaluate. Use 1 or more.")
    sources = [find_policy(path) for path in (config.checkpoint, config.compare) if path]
    changes = {"policy": _given(config.policy), "process": _given(config.process)}
    policies = [load_policy(source, config.device, **changes) for source in sources]
    env = (policies[0].spec.env or {}) | _given(config.env)
    if "name" in env and arrays is None and not _given(dict(config.data)):
        results = _roll_out(sources, policies, ENVS.check(env), config) / "results.json"
    else:
        if unused := [f"eval.{name}" for name, value in config.eval if value != getattr(EvalConfig().eval, name)]:
            warn(f"Only rollouts in a simulator read {listed(unused)}. This evaluation is offline.")
        recordings = open_recordings(config.data, arrays, sources[0], policies[0])
        results = _output_folder(config, sources[0], "offline") / "offline.json"
        for source, policy, subfolder in zip(sources, policies, ("", "compared"), strict=False):
            score_offline(source, policy, recordings, results.parent / subfolder)
    return json.loads(results.read_bytes())


def _roll_out(sources: Sequence[Path], policies: Sequence[Policy], env: Component, config: EvalConfig) -> Path:
    for policy in policies:
        check_env(policy.spec, env)
        check_latency(policy, config.eval.latency, config.eval.join)
    folder = _output_folder(config, sources[0], f"seed_{config.eval.seed}")
    first = _score(sources[0], policies[0], env, folder, config, config.eval.record)
    if config.compare:
        record = config.eval.record and config.eval.record / "compared"
        second = _score(sources[1], policies[1], env, folder / "compared", config, record)
        differences = compare(first.episodes, second.episodes)
        content = {name: asdict(difference) for name, difference in differences.items()}
        write_json(folder / "comparison.json", {"format_version": FORMAT_VERSION, **content})
        say("First minus second, seed by seed", style="bold")
        say(f"Score     {differences['score'].describe('+.3f')}")
        say(f"Success   {differences['success'].describe('+.1%')}")
    return folder


def _score(
    source: Path, policy: Policy, env: Component, folder: Path, config: EvalConfig, record: Path | None
) -> Report:
    say(f"Policy    {source}", style="bold")
    report = evaluate_rollouts(policy, env, folder, config.eval, config.eval.latency, config.eval.join, record=record)
    assert report
    report.add_to_card(source, policy)
    say(f"{report.describe()}\nResults   {folder / 'results.json'}")
    say("".join(f"Video     {video}\n" for video in report.videos))
    return report


def _output_folder(config: EvalConfig, policy_folder: Path, label: str) -> Path:
    try:
        return _claim_folder(config, policy_folder, label)
    except OSError as error:
        fix = "Name a folder that you may write to with output_dir=DIR."
        raise UserError(f"Cannot keep the results in {error.filename}: {error.strerror}. {fix}") from error


def _claim_folder(config: EvalConfig, policy_folder: Path, label: str) -> Path:
    if folder := config.output_dir:
        require(
            not any((folder / name).exists() for name in ("results.json", "offline.json")),
            f"{folder} already holds results. Choose another output_dir.",
        )
        folder.mkdir(parents=True, exist_ok=True)
        return folder
    checkpoint = policy_folder.parent
    if checkpoint.parent.name == "checkpoints":
        return new_folder(checkpoint.parents[1] / "eval", f"{checkpoint.name}_{label}")
    return new_output_folder("eval")


def _given(overrides: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in overrides.items() if value is not None}
