"""Does the job in a folder: `python -m benchmark_suite.worker FOLDER`."""

import os
import sys
from pathlib import Path

import numpy as np

from benchmark_suite.jobs import Record
from benchmark_suite.rows import ROWS, Replay
from diffpolicy.cli.main import main
from diffpolicy.config.compose import Overrides
from diffpolicy.config.settings import RolloutSettings
from diffpolicy.data.dataset import Dataset
from diffpolicy.envs.demos import dataset_for
from diffpolicy.envs.environment import Environment
from diffpolicy.envs.replay import open_with_simulator
from diffpolicy.evaluation.report import opened
from diffpolicy.registry import Component
from diffpolicy.training.run_config import new_config
from diffpolicy.utils.console import progress
from diffpolicy.utils.errors import UserError
from diffpolicy.utils.files import write_json


def work(folder: Path) -> int:
    """Returns the exit status."""
    record, run_dir, results = Record.read(folder), folder / "run", folder / "results.json"
    if record.command in ("train", "replay"):
        config = new_config(Overrides.parse(record.arguments))
        data = dataset_for(config.data, config.env)  # these two fill the caches, before the clock starts
        dataset, env = open_with_simulator(config.data, config.env, data, must_fit=True)
    results.unlink(missing_ok=True)
    record.open_attempts += 1
    record.write(folder)
    started, status = _cpu_seconds(), 0
    try:
        if record.command == "replay":
            episodes = replay(dataset, env or {}, config.eval, ROWS[record.row].replay or Replay())
            write_json(results, {"episodes": episodes})
        elif record.command == "eval":
            status = main(["eval", *record.arguments, f"output_dir={folder}"])
        elif (run_dir / "config.yaml").exists():
            status = main([record.command, f"resume={run_dir}"])
        else:
            status = main([record.command, *record.arguments, f"run_dir={run_dir}"])
        record.is_finished = not status
    finally:
        record.cpu_seconds += _cpu_seconds() - started
        record.open_attempts -= 1
        record.write(folder)
    return status


def replay(dataset: Dataset, simulator: Component, scoring: RolloutSettings, choice: Replay) -> list[dict[str, float]]:
    """Each episode sends one demonstration's actions, whatever happens."""
    source, demos = dataset.source, sorted([*dataset.training, *dataset.validation])[: choice.first]
    starts = [source.read(choice.nearest, demo, 0, 1)[0] for demo in demos] if choice.nearest else []
    episodes = []
    with opened(simulator) as env, progress("Replaying", scoring.episodes) as advance:
        for number, seed in enumerate(range(scoring.seed, scoring.seed + scoring.episodes)):
            env.reset(seed)
            demo = demos[number % len(demos)]
            if choice.nearest:
                start = env.observe([choice.nearest])[choice.nearest]
                demo = demos[_nearest(np.stack(starts), start, choice.weights)]
            actions = np.hstack(
                [source.read(key, demo, 0, source.episode_lengths[demo]) for key in dataset.action_keys]
            )
            episodes.append({"seed": seed, "demonstration": demo, **_play(env, actions)})
            advance()
    return episodes


def _nearest(starts: np.ndarray, start: np.ndarray, weights: list[float] | None) -> int:
    """Which of `starts` (N, D) is nearest to `start` (D,)."""
    offsets = (starts - start)[:, : len(weights)] * weights if weights else starts - start
    return int(np.linalg.norm(offsets, axis=1).argmin())


def _play(env: Environment, actions: np.ndarray) -> dict[str, float]:
    score, success = 0.0, False
    for action in actions:
        outcome = env.step(action)
        score, success = max(score, float(outcome.score)), success or bool(outcome.success)
        if outcome.done:
            break
    return {"score": score, "success": success}


def _cpu_seconds() -> float:
    return sum(os.times()[:4])  # with those of its child processes


if __name__ == "__main__":
    try:
        sys.exit(work(Path(sys.argv[1])))
    except UserError as error:
        sys.exit(f"Error: {error}")
