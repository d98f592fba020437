"""Build a collection of good and bad policies, roll them out, and print how the offline verdict judges them.

    python scripts/validate_verdict.py DATASETS              # the folder that suite.py takes, for ALOHA's recordings
    python scripts/validate_verdict.py DATASETS tray push    # only these tasks

Policies and their success are kept in outputs/verdict, so another call only judges them again.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from shutil import rmtree
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

import diffpolicy
from benchmark_suite.rows import DEVELOPMENT_SEED, TEST_SEED
from diffpolicy.data.formats import open_source
from diffpolicy.data.io.zarr_source import write_replay_buffer
from diffpolicy.envs.demos import expert_for_task
from diffpolicy.envs.metaworld.env import ID as METAWORLD
from diffpolicy.evaluation.rollout import roll_out
from diffpolicy.policy.io.storage import load_policy
from diffpolicy.training.checkpoints import step_name
from diffpolicy.utils.console import silenced

OUTPUT = Path("outputs/verdict")
DEMOS, FEW_DEMOS, ROLLOUTS = 50, 3, 30
STEPS, EARLY_STEPS, FAULTY_STEPS = 1500, (50, 150, 300), 600
CLOSING_SECONDS, WAITING_SECONDS = 8, 6


class Task(NamedTuple):
    is_fitted: bool
    """Whether the verdict's thresholds were chosen on it."""
    source: str
    """A scripted expert, or a recording among the datasets."""
    env: dict[str, Any]
    fps: int
    joints: str
    scene: list[str]
    grippers: list[int]


def so101(is_fitted: bool, task: str, *scene: str) -> Task:
    env = {"name": "so101", "task": task, "max_steps": 450, "height": 48, "width": 64}
    expert = "so101" if task == "tray" else f"so101_{task}"
    return Task(is_fitted, expert, env, 30, "observation.state", [f"observation.{key}" for key in scene], [5])


def aloha(is_fitted: bool, task: str, demonstrator: str) -> Task:
    env = {"name": "aloha", "task": task, "max_steps": 400}
    return Task(is_fitted, f"aloha/{task}_{demonstrator}.zarr", env, 50, "joints", ["objects"], [6, 13])


def metaworld(is_fitted: bool, task: str) -> Task:
    env = {"name": "gymnasium", "id": METAWORLD, "kwargs": {"task": task}, "max_steps": 150, "success": "info/success"}
    return Task(is_fitted, task, env, 80, "state", [], [3])


TASKS = {
    "tray": so101(True, "tray", "environment_state"),
    "tray_cameras": so101(True, "tray", "images.front", "images.wrist"),
    "transfer": aloha(True, "transfer_cube", "human"),
    "pick_place": metaworld(True, "pick-place-v3"),
    "stack": so101(False, "stack", "environment_state"),
    "insertion": aloha(False, "insertion", "scripted"),
    "push": metaworld(False, "push-v3"),
    "assembly": metaworld(False, "assembly-v3"),
}
Episode = dict[str, np.ndarray]


def demonstrations(task: Task, datasets: Path) -> list[Episode]:
    keys, path = [task.joints, *task.scene], datasets / task.source
    if not task.source.endswith(".zarr"):
        expert = expert_for_task(task.source)
        path = type(expert)(task.source, task.env).record(DEMOS, keys)
    source = open_source(path)
    lengths = enumerate(source.episode_lengths)
    return [{key: source.read(key, episode, 0, length) for key in (*keys, "action")} for episode, length in lengths]


def with_others_scenes(task: Task, episodes: list[Episode]) -> Iterator[Episode]:
    """As if the videos, or the objects' poses, had been filed under the wrong episodes."""
    for own, other in zip(episodes, episodes[1:] + episodes[:1], strict=True):
        rows = np.linspace(0, len(other["action"]) - 1, len(own["action"])).round().astype(int)
        swapped = {key: other[key][rows] for key in task.scene or [task.joints]}
        if not task.scene:  # Meta-World's one vector has the hand twice, now and a step ago
            hand = [*range(4), *range(18, 22)]
            swapped[task.joints][:, hand] = own[task.joints][:, hand]
        yield own | swapped


def with_waits(task: Task, episodes: list[Episode]) -> Iterator[Episode]:
    for each in episodes:
        rows = np.arange(-WAITING_SECONDS * task.fps, len(each["action"])).clip(min=0)
        yield {key: values[rows] for key, values in each.items()}


def policies(name: str, datasets: Path) -> Iterator[tuple[str, str | None, Path, dict[str, Any]]]:
    """Each one's name, the finding that its planted fault should raise, its checkpoint, and settings to run it with."""
    task = TASKS[name]
    episodes = demonstrations(task, datasets)

    def trained(label: str, data: Any, steps: int, settings: dict[str, Any]) -> Path:
        run, path = OUTPUT / name / label, OUTPUT / name / f"{label}.zarr"
        if not path.exists():
            write_replay_buffer(path, data, {"fps": task.fps})
        if not (run / "checkpoints" / step_name(steps)).exists():
            rmtree(run, ignore_errors=True)  # one that was interrupted
            sizes = {"train.steps": steps, "train.batch_size": 32 if "cameras" in name else 128, "eval.every": 0}
            diffpolicy.train(path, sizes | {"data.obs_keys": [task.joints, *task.scene]} | settings, run)
        return run

    sound = trained("sound", episodes, STEPS, {"checkpoint.every": EARLY_STEPS[0], "checkpoint.keep_last": STEPS})
    yield "sound", None, sound, {}
    for step in EARLY_STEPS:
        yield f"step {step}", "undertrained", sound / "checkpoints" / step_name(step), {}
    yield "step 1000", None, sound / "checkpoints" / step_name(1000), {}
    few = {"data.max_train_episodes": FEW_DEMOS}
    yield f"{FEW_DEMOS} demonstrations", "few_demonstrations", trained("few", episodes, FAULTY_STEPS, few), {}
    yield "others' scenes", "blind", trained("blind", with_others_scenes(task, episodes), FAULTY_STEPS, {}), {}
    if task.scene:  # Meta-World's arm takes increments, and its gripper is a switch
        waits = trained("waits", with_waits(task, episodes), FAULTY_STEPS, {"data.trim_idle": False})
        yield "long waits", "stalls", waits, {}
        yield "long waits, no noise", "stalls", waits, {"process": {"noise_scale": 0}}
        actions = np.concatenate([each["action"] for each in episodes])
        slow = {f"{n}.max_step": float(np.ptp(actions[:, n])) / CLOSING_SECONDS / task.fps for n in task.grippers}
        yield "slow gripper", "late_gripper", sound, {"robot": slow}
        half = {f"{n}.low": float(actions[:, n].min() + actions[:, n].max()) / 2 for n in task.grippers}
        yield "half a grip", "shallow_gripper", sound, {"robot": half}


def success(name: str, label: str, checkpoint: Path, changes: dict[str, Any]) -> float:
    task, path = TASKS[name], OUTPUT / name / f"{label}.json"
    if not path.exists():
        first = DEVELOPMENT_SEED if task.is_fitted else TEST_SEED
        episodes = roll_out(load_policy(checkpoint, "cpu", **changes), task.env, range(first, first + ROLLOUTS), 15)
        path.write_text(json.dumps(sum(each.success for each in episodes) / ROLLOUTS))
    return json.loads(path.read_text())


class Row(NamedTuple):
    is_fitted: bool
    success: float
    is_refused: bool
    is_named: bool
    """Whether a finding names the planted cause."""


def judged(name: str, datasets: Path) -> Iterator[Row]:
    for label, cause, checkpoint, changes in policies(name, datasets):
        settings = {f"{group}.{key}": value for group, own in changes.items() for key, value in own.items()}
        with TemporaryDirectory() as folder:
            report = diffpolicy.evaluate(checkpoint, settings | {"output_dir": folder})
        found, rate = [each["name"] for each in report["findings"]], success(name, label, checkpoint, changes)
        print(f"{name:14}{label:22}{rate:5.0%}  {', '.join(found) or 'no finding'}", flush=True)
        yield Row(TASKS[name].is_fitted, rate, bool(found), cause in found)


def main(datasets: str, *names: str) -> None:
    with silenced():
        rows = [row for name in names or TASKS for row in judged(name, Path(datasets))]
    print("\n| Tasks | Success | Policies | With a finding | Naming the planted cause |\n" + "| --- " * 5 + "|")
    for tasks, is_fitted in {"fitted on": True, "others": False}.items():
        for band, (low, high) in {"80% or more": (0.8, 1), "between": (0.31, 0.79), "30% or less": (0, 0.3)}.items():
            own = [row for row in rows if row.is_fitted == is_fitted and low <= row.success <= high]
            print(
                f"| {tasks} | {band} | {len(own)} | {sum(r.is_refused for r in own)} | {sum(r.is_named for r in own)} |"
            )


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-") or set(sys.argv[2:]) - set(TASKS):
        sys.exit(f"{__doc__}\nThe tasks: {', '.join(TASKS)}")
    main(*sys.argv[1:])
