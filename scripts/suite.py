"""Train and score recipe=auto on Push-T, Franka Kitchen and Meta-World, and write the table.

    python scripts/suite.py --pusht PATH --kitchen PATH        # every row
    python scripts/suite.py metaworld_cloud --tasks disassemble-v3 --development --set train.steps=1000 --output DIR
    python scripts/suite.py --table                            # only the table, of whatever has finished

Training has no rollouts, and its last checkpoint is scored. Finished runs are kept, and an interrupted one resumes.
OMP_NUM_THREADS sets the threads. Rows that share no training can run side by side.
"""

import sys
import time
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import numpy as np
import torch

from diffpolicy.cli.output import say
from diffpolicy.config.compose import Overrides, eval_config
from diffpolicy.data.formats import open_source
from diffpolicy.data.selection import choose_action_keys
from diffpolicy.envs.demos import dataset_for
from diffpolicy.envs.environment import Environment, Outcome
from diffpolicy.evaluation.report import opened
from diffpolicy.evaluation.run import evaluate
from diffpolicy.training.run import train
from diffpolicy.training.run_config import new_config
from diffpolicy.utils.console import progress
from diffpolicy.utils.errors import UserError, require
from diffpolicy.utils.files import read_json, write_json, write_text

TEST_SEED, DEVELOPMENT_SEED = 100_000, 200_000
VERY_HARD = ["shelf-place-v3", "disassemble-v3", "stick-pull-v3", "stick-push-v3", "pick-place-wall-v3"]
REPLAYED = 19  # the first demonstrations: D4RL's kitchen-complete
DISPLACEMENT = 0.1
PRETRAINED = "encoder=resnet18_pretrained"
STOP_EARLY = "env.stop_on_success=true"  # which changes no score


class Training(NamedTuple):
    name: str
    overrides: str
    seeds: int = 1
    dataset: str = ""
    """The option that gives its path. Without one, scripted demonstrations are recorded."""
    per_task: bool = False


class Row(NamedTuple):
    title: str
    training: Training
    evaluation: str = ""
    episodes: int = 50


def pusht(title: str, name: str, overrides: str, seeds: int) -> Row:
    return Row(f"Push-T, {title}", Training(name, overrides, seeds, "pusht"), episodes=500)


def metaworld(title: str, name: str, overrides: str) -> Row:
    return Row(f"Meta-World, {title}", Training(name, overrides, per_task=True), STOP_EARLY)


KITCHEN = Training("kitchen", "task=kitchen", 2, "kitchen")
REPLAY = Training("replay", "", 1, "kitchen")
TEXT = Training("text", "task=metaworld_text")
ROWS = {
    "pusht_state": pusht("state", "pusht_state", "task=pusht_state", 3),
    "pusht_image": pusht("pixels and pusher", "pusht_image", "task=pusht_image", 2),
    "kitchen": Row("Kitchen, usual start", KITCHEN),
    "replay": Row("Kitchen, usual start, blind replay", REPLAY, "env.displacement=0"),
    "kitchen_displaced": Row("Kitchen, arm displaced", KITCHEN, f"env.displacement={DISPLACEMENT}"),
    "replay_displaced": Row("Kitchen, arm displaced, blind replay", REPLAY, f"env.displacement={DISPLACEMENT}"),
    "metaworld_rgb": metaworld("camera", "rgb", "task=metaworld_rgb"),
    "metaworld_pretrained": metaworld("camera, pretrained backbone", "pretrained", f"task=metaworld_rgb {PRETRAINED}"),
    "metaworld_depth": metaworld("depth", "depth", "task=metaworld_depth"),
    "metaworld_cloud": metaworld("point cloud", "cloud", "task=metaworld_cloud"),
    "text": Row("Three tasks, right sentence", TEXT),
    "text_wrong": Row("Three tasks, wrong sentence", TEXT, "env.wrong_sentence=true"),
    "text_none": Row("Three tasks, no sentence", Training("no_text", "task=metaworld_text data.obs_keys=[state]")),
}


@dataclass
class Cost:
    """Of a run's training, over all the sittings that it took. Recording demonstrations is not counted."""

    overrides: list[str]
    cpu_seconds: float = 0.0
    wall_seconds: float = 0.0
    threads: int = 0
    open_sittings: int = 0
    """One that is killed outright stays open, and its time is lost."""
    is_finished: bool = False


class Job(NamedTuple):
    """One row's result for one task and training seed."""

    name: str
    task: str
    seed: int
    options: Namespace

    @property
    def row(self) -> Row:
        return ROWS[self.name]

    @property
    def run_dir(self) -> Path:
        return self.options.output / self.row.training.name / self.task / f"seed_{self.seed}"

    @property
    def cost_file(self) -> Path:
        return self.run_dir.with_suffix(".json")  # beside it, since a run starts in an empty folder

    @property
    def episodes(self) -> range:
        first = DEVELOPMENT_SEED if self.options.development else TEST_SEED
        return range(first, first + (self.options.episodes or self.row.episodes))

    @property
    def results_file(self) -> Path:
        return self.run_dir / "eval" / f"{self.name}_{self.episodes[0]}_to_{self.episodes[-1]}" / "results.json"

    @property
    def overrides(self) -> list[str]:
        training = self.row.training
        task = [f"env.kwargs.task={self.task}"] if self.task else []
        data = [f"data.path={vars(self.options)[training.dataset]}"] if training.dataset else []
        fixed = ["recipe=auto", f"seed={self.seed}", "eval.episodes=0"]
        return [*training.overrides.split(), *task, *data, *fixed, *self.options.set]


def jobs_of(name: str, options: Namespace) -> list[Job]:
    training = ROWS[name].training
    seeds = [0] if training is REPLAY else options.seeds or range(training.seeds)
    return [Job(name, task, seed, options) for seed in seeds for task in (options.tasks if training.per_task else [""])]


def check(job: Job) -> None:
    """Whatever can be refused before the first run starts."""
    dataset = job.row.training.dataset
    require(not dataset or vars(job.options)[dataset], f"The row {job.name} needs --{dataset} PATH.")
    if job.row.training is not REPLAY:
        new_config(Overrides.parse(job.overrides))
    if job.cost_file.exists():
        earlier = read_json(job.cost_file)["overrides"]
        require(earlier == job.overrides, f"{job.run_dir} has other settings ({' '.join(earlier)}). Change --output.")


def run(job: Job) -> None:
    if job.results_file.exists():
        return
    say(f"\n{job.row.title}: {job.run_dir}", style="bold")
    if job.row.training is REPLAY:
        score_blind_replay(job)
        return
    finish_training(job)
    episodes = [f"eval.seed={job.episodes[0]}", f"eval.episodes={len(job.episodes)}", "eval.videos=0"]
    places = [f"checkpoint={job.run_dir}", f"output_dir={job.results_file.parent}"]
    evaluate(eval_config(Overrides.parse([*places, *episodes, *job.row.evaluation.split()])))


def finish_training(job: Job) -> None:
    cost = Cost(**read_json(job.cost_file)) if job.cost_file.exists() else Cost(job.overrides)
    if cost.is_finished:
        return
    overrides = Overrides.parse(job.overrides)
    config = new_config(overrides)
    dataset_for(config.data, config.env)
    write_json(job.cost_file, asdict(cost) | {"open_sittings": cost.open_sittings + 1})
    cpu, wall = time.process_time(), time.monotonic()
    try:
        cost.is_finished = train(
            overrides.adding({"run_dir": str(job.run_dir), "resume": str(job.run_dir)})
        ).is_finished
    finally:
        cost.cpu_seconds += time.process_time() - cpu
        cost.wall_seconds += time.monotonic() - wall
        cost.threads = max(cost.threads, torch.get_num_threads())
        write_json(job.cost_file, asdict(cost))
        if not (job.run_dir / "config.yaml").exists():  # it was refused, so other settings may take its place
            job.cost_file.unlink()
    require(cost.is_finished, f"{job.run_dir} stopped before its end. Repeat the command to go on.")


def score_blind_replay(job: Job) -> None:
    """Each episode sends one demonstration's actions, whatever happens."""
    source = open_source(job.options.kitchen)
    (key,) = choose_action_keys(source, None)
    demos = [source.read(key, episode, 0, length) for episode, length in enumerate(source.episode_lengths[:REPLAYED])]
    settings, _ = Overrides(["task=kitchen", job.row.evaluation]).compose()
    outcomes = []
    with opened(settings["env"]) as env, progress("Replaying", len(job.episodes)) as advance:
        for number, seed in enumerate(job.episodes):
            outcomes.append(replay(env, seed, demos[number % len(demos)]))
            advance()
    results = {"score": mean(o.score for o in outcomes), "success_rate": mean(o.success for o in outcomes)}
    write_json(job.results_file, results)


def replay(env: Environment, seed: int, actions: np.ndarray) -> Outcome:
    env.reset(seed)
    for action in actions:
        if (outcome := env.step(action)).done:
            break
    return outcome


def table(options: Namespace) -> str:
    lines = [
        "| Row | Success | Score | Training seeds | Episodes | Training: wall, CPU, threads |",
        "| --- | --- | --- | --- | --- | --- |",
        *(line for name in ROWS for line in table_lines(name, options)),
    ]
    seeds = f"Development seeds, from {DEVELOPMENT_SEED}" if options.development else f"Test seeds, from {TEST_SEED}"
    return "\n".join([*lines, "", f"{seeds}. Means over training seeds, with the lowest and the highest.", ""])


def table_lines(name: str, options: Namespace) -> Iterator[str]:
    """A line for each task, and then their mean over the seeds that have finished all of them."""
    title, training, *_ = ROWS[name]
    tasks = options.tasks if training.per_task else [""]
    runs = (options.output / training.name).glob("*/seed_*/" if training.per_task else "seed_*/")
    seeds = sorted({int(folder.name.removeprefix("seed_")) for folder in runs})
    groups = {f"{title}: {task}" if task else title: [task] for task in tasks}
    if len(tasks) > 1:
        groups[f"{title}: mean of {len(tasks)} tasks"] = tasks
    for label, group in groups.items():
        by_seed = [[Job(name, task, seed, options) for task in group] for seed in seeds]
        if finished := [jobs for jobs in by_seed if all(job.results_file.exists() for job in jobs)]:
            yield table_line(label, finished)


def table_line(label: str, by_seed: Sequence[Sequence[Job]]) -> str:
    def spread(measure: str, style: str) -> str:
        values = [mean(read_json(job.results_file)[measure] for job in jobs) for jobs in by_seed]
        return f"{mean(values):{style}}" + f" ({min(values):{style}} to {max(values):{style}})" * (len(values) > 1)

    costs = [Cost(**read_json(job.cost_file)) for jobs in by_seed for job in jobs if job.cost_file.exists()]
    seeds = ", ".join(str(jobs[0].seed) for jobs in by_seed) if costs else ""
    cells = [label, spread("success_rate", ".1%"), spread("score", ".3f"), seeds, len(by_seed[0][0].episodes)]
    return f"| {' | '.join(map(str, cells))} | {mean_cost(costs) if costs else 'none'} |"


def mean_cost(costs: Sequence[Cost]) -> str:
    wall, cpu = mean(cost.wall_seconds for cost in costs) / 60, mean(cost.cpu_seconds for cost in costs) / 60
    threads = " or ".join(map(str, sorted({cost.threads for cost in costs})))
    return "over " * any(cost.open_sittings for cost in costs) + f"{wall:.1f} min, {cpu:.1f} min, {threads}"


def parse(arguments: Sequence[str]) -> Namespace:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", help=f"default: all of {', '.join(ROWS)}")
    parser.add_argument("--pusht", type=Path, help="the human demonstrations, from `diffpolicy download pusht`")
    parser.add_argument("--kitchen", type=Path, help="Franka Kitchen's demonstrations")
    parser.add_argument("--seeds", type=int, nargs="+", help="of training (default: 0 to 2 at most, by the row)")
    parser.add_argument("--tasks", nargs="+", default=VERY_HARD, help="of Meta-World (default: the five very hard)")
    parser.add_argument("--development", action="store_true", help="score on development seeds, not on test seeds")
    parser.add_argument("--episodes", type=int, help="to score on (default: 500 for Push-T, else 50)")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="further settings for training")
    parser.add_argument("--output", type=Path, default=Path("outputs/suite"))
    parser.add_argument("--table", action="store_true", help="run nothing")
    options = parser.parse_args(arguments)
    if unknown := set(options.rows) - ROWS.keys():
        parser.error(f"there is no row named {unknown.pop()}; --help lists them")
    if options.episodes is not None and options.episodes < 1:
        parser.error("--episodes must be 1 or more")
    return options


def main(arguments: Sequence[str]) -> None:
    options = parse(arguments)
    jobs = [] if options.table else [job for name in options.rows or ROWS for job in jobs_of(name, options)]
    for job in jobs:
        check(job)
    try:
        for job in jobs:
            run(job)
    finally:
        text = table(options)
        write_text(options.output / ("development.md" if options.development else "results.md"), text)
        print(f"\n{text}")


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except UserError as error:
        sys.exit(str(error))
