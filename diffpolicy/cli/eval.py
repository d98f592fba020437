"""`diffpolicy eval`"""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from diffpolicy.cli.compose import CommandLine
from diffpolicy.cli.schema import EvalConfig
from diffpolicy.console import say
from diffpolicy.errors import require
from diffpolicy.evaluation.comparison import compare
from diffpolicy.evaluation.report import FORMAT_VERSION, Report, evaluate
from diffpolicy.evaluation.rollout import check_compatible
from diffpolicy.files import write_json
from diffpolicy.policy import Policy
from diffpolicy.policy.storage import find_policy, load_policy
from diffpolicy.registry import ENVS, Component, validate
from diffpolicy.training.run_folder import dated, new_folder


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
    require(
        "name" in env,
        f"{sources[0]} was trained without a simulator. If it is for Push-T, add env.name=pusht.",
    )
    env = ENVS.check(env)
    for policy in policies:
        check_compatible(policy.spec, ENVS.build(env))

    folder = _output_folder(config, sources[0])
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
    say(f"{report.describe()}\nResults   {folder / 'results.json'}")
    say("".join(f"Video     {video}\n" for video in report.videos))
    return report


def _output_folder(config: EvalConfig, policy_folder: Path) -> Path:
    if folder := config.output_dir:
        require(
            not (folder / "results.json").exists(),
            f"{folder} already holds results. Choose another output_dir.",
        )
        return folder
    checkpoint = policy_folder.parent
    if checkpoint.parent.name == "checkpoints":
        return new_folder(checkpoint.parents[1] / "eval", f"{checkpoint.name}_seed_{config.eval.seed}")
    return new_folder(Path("outputs"), dated("eval"))


def _given(overrides: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in overrides.items() if value is not None}
