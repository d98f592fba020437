"""`diffpolicy eval`"""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from diffpolicy.config.compose import CommandLine
from diffpolicy.config.settings import EvalConfig
from diffpolicy.evaluation.comparison import compare
from diffpolicy.evaluation.recordings import open_recordings, score_offline
from diffpolicy.evaluation.report import FORMAT_VERSION, Report, check_env, evaluate
from diffpolicy.evaluation.rollout import check_latency
from diffpolicy.policy import Policy
from diffpolicy.policy.io.storage import find_policy, load_policy
from diffpolicy.registry import ENVS, Component, validate
from diffpolicy.training.run_folder import dated, new_folder
from diffpolicy.utils.console import say
from diffpolicy.utils.errors import require
from diffpolicy.utils.files import write_json


def run(arguments: Sequence[str]) -> None:
    line = CommandLine.parse(arguments)
    settings, _ = line.compose("eval")
    config = validate(EvalConfig, settings)
    if line.show_config:
        print(yaml.safe_dump(settings, sort_keys=False))
        return
    require(config.checkpoint, "Say which policy to evaluate: checkpoint=RUN_DIR")
    require(config.eval.episodes, "eval.episodes=0 leaves nothing to evaluate. Use 1 or more.")

    sources = [find_policy(path) for path in (config.checkpoint, config.compare) if path]
    changes = {"policy": _given(config.policy), "process": _given(config.process)}
    policies = [load_policy(source, config.device, **changes) for source in sources]
    env = (policies[0].spec.env or {}) | _given(config.env)
    if "name" not in env or _given(dict(config.data)):
        recordings = open_recordings(config.data, sources[0], policies[0])
        folder = _output_folder(config, sources[0], "offline")
        for source, policy, subfolder in zip(sources, policies, ("", "compared"), strict=False):
            score_offline(source, policy, *recordings, folder / subfolder)
    else:
        _roll_out(sources, policies, ENVS.check(env), config)


def _roll_out(sources: Sequence[Path], policies: Sequence[Policy], env: Component, config: EvalConfig) -> None:
    for policy in policies:
        check_env(policy.spec, env)
        check_latency(policy, config.eval.latency, config.eval.join)
    folder = _output_folder(config, sources[0], f"seed_{config.eval.seed}")
    first = _evaluate(sources[0], policies[0], env, folder, config)
    if config.compare:
        second = _evaluate(sources[1], policies[1], env, folder / "compared", config)
        differences = compare(first.episodes, second.episodes)
        content = {name: asdict(difference) for name, difference in differences.items()}
        write_json(folder / "comparison.json", {"format_version": FORMAT_VERSION, **content})
        say("First less second, seed by seed", style="bold")
        say(f"Score     {differences['score'].describe('+.3f')}")
        say(f"Success   {differences['success'].describe('+.1%')}")


def _evaluate(source: Path, policy: Policy, env: Component, folder: Path, config: EvalConfig) -> Report:
    say(f"Policy    {source}", style="bold")
    report = evaluate(policy, env, folder, **dict(config.eval))
    assert report
    report.add_to_card(source, policy.spec)
    say(f"{report.describe()}\nResults   {folder / 'results.json'}")
    say("".join(f"Video     {video}\n" for video in report.videos))
    return report


def _output_folder(config: EvalConfig, policy_folder: Path, label: str) -> Path:
    if folder := config.output_dir:
        require(
            not any((folder / name).exists() for name in ("results.json", "offline.json")),
            f"{folder} already holds results. Choose another output_dir.",
        )
        return folder
    checkpoint = policy_folder.parent
    if checkpoint.parent.name == "checkpoints":
        return new_folder(checkpoint.parents[1] / "eval", f"{checkpoint.name}_{label}")
    return new_folder(Path("outputs"), dated("eval"))


def _given(overrides: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in overrides.items() if value is not None}
