"""Turns rows into jobs. A job is one command, and a folder that says what was run and what that cost."""

import io
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import asdict, dataclass, field
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, Self

import yaml

import diffpolicy
from benchmark_suite.rows import DEVELOPMENT_SEED, ROWS, TEST_SEED
from diffpolicy.cli.main import main
from diffpolicy.utils.console import log
from diffpolicy.utils.errors import UserError, require
from diffpolicy.utils.files import read_json, write_json

RECORD = "job.json"


@dataclass
class Record:
    command: str
    """train, improve, eval or replay."""
    arguments: list[str]
    settings: dict[str, Any]
    """All that the outcome depends on, defaults and earlier jobs included."""
    row: str
    task: str
    seed: int
    changes: list[str] = field(default_factory=list)
    """What --set gave."""
    learnt_in: list[str] = field(default_factory=list)
    """The folders of the jobs that made the policy, within the output folder."""
    code: str = ""
    cpu_seconds: float = 0.0
    """Over all attempts, less the recording of demonstrations and frames."""
    open_attempts: int = 0
    """One that is killed outright stays open, and its time is lost."""
    is_finished: bool = False

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls(**read_json(folder / RECORD))

    def write(self, folder: Path) -> None:
        write_json(folder / RECORD, asdict(self))


@dataclass
class Job:
    folder: Path
    record: Record
    after: Path | None = None
    """The folder of the job whose policy this one needs."""


def jobs_of(name: str, seeds: Sequence[int] | None, tasks: Sequence[str] | None, options: Namespace) -> Iterator[Job]:
    """Each comes after the job that it needs."""
    row = ROWS[name]
    first = DEVELOPMENT_SEED if options.development else TEST_SEED
    count = options.episodes or (row.development_episodes if options.development else row.episodes)
    scoring = [*row.evaluate.split(), f"eval.seed={first}", f"eval.episodes={count}", "eval.videos=0"]
    episodes = f"{first}_to_{first + count - 1}"
    if row.replay:
        yield _replay(name, scoring, options.output / name / episodes, options)
        return
    for seed in seeds or range(row.seeds):
        for task in (tasks or row.tasks) if row.tasks else [""]:
            folder = options.output / name / task / f"seed_{seed}"
            source = _training(row.policy or name, task, seed, options)
            if earlier := ROWS[row.policy or name].init_from:
                yield (pretraining := _training(earlier, "", seed, options))
                source = _fine_tuning(source, pretraining)
            yield source
            if row.improve:
                yield (source := _using(source, "improve", [*row.improve.split(), f"seed={seed}"], name, folder))
            yield _using(source, "eval", scoring, name, folder / episodes)
    if row.baseline:
        yield from jobs_of(row.baseline, None, None, options)


def _training(name: str, task: str, seed: int, options: Namespace) -> Job:
    chosen = [f"{ROWS[name].task_setting}={task}"] if task else []
    arguments = _merged([*_data_and_simulator(name, options), *chosen, f"seed={seed}", "eval.episodes=0", *options.set])
    record = Record("train", arguments, _composed("train", *arguments), name, task, seed, options.set)
    return Job(options.output / name / task / f"seed_{seed}", record)


def _fine_tuning(job: Job, source: Job) -> Job:
    job.record.arguments.append(f"init_from={source.folder / 'run'}")
    job.record.settings = job.record.settings | {f"source's {key}": x for key, x in source.record.settings.items()}
    return Job(job.folder, job.record, source.folder)


def _using(source: Job, command: str, arguments: list[str], name: str, folder: Path) -> Job:
    earlier = source.record
    settings = earlier.settings | _composed(command, *arguments, "checkpoint=SOURCE")
    del settings[f"{command}: checkpoint"]  # the source's settings stand for it
    learnt_in = [*earlier.learnt_in, f"{earlier.row}/{earlier.task}/seed_{earlier.seed}"]
    arguments = [*arguments, f"checkpoint={source.folder / 'run'}"]
    record = Record(command, arguments, settings, name, earlier.task, earlier.seed, earlier.changes, learnt_in)
    return Job(folder, record, source.folder)


def _replay(name: str, scoring: list[str], folder: Path, options: Namespace) -> Job:
    """Of --set, only what changes the simulator or the data reaches a replay."""
    changes = [text for text in options.set if text.lstrip("+~").startswith(("env.", "data."))]
    arguments = _merged([*_data_and_simulator(name, options), *changes, *scoring])
    settings = {key: value for key, value in _composed("train", *arguments).items() if key.startswith("train: env.")}
    return Job(
        folder,
        Record("replay", arguments, settings | {"replay": [*arguments, str(ROWS[name].replay)]}, name, "", 0, changes),
    )


def _data_and_simulator(name: str, options: Namespace) -> list[str]:
    row = ROWS[name]
    data = [f"data.path={vars(options)[row.dataset].expanduser().resolve()}"] if row.dataset else []
    return [*row.train.split(), *data]


def _merged(arguments: list[str]) -> list[str]:
    """The last value of each key."""
    return list({text.partition("=")[0]: text for text in arguments}.values())


@cache
def _composed(command: str, *arguments: str) -> dict[str, Any]:
    """Every setting of a command, by a name such as `train: data.path`. A mistake is refused."""
    with redirect_stdout(io.StringIO()) as printed, redirect_stderr(io.StringIO()) as complaint:
        status = main([command, *arguments, "--cfg"])
    require(not status, complaint.getvalue().strip().removeprefix("Error: "))
    return dict(_flat(yaml.safe_load(printed.getvalue()), f"{command}: "))


def _flat(settings: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        yield from _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else [(f"{prefix}{key}", value)]


def unfinished(jobs: Sequence[Job]) -> list[Job]:
    """Those with work left, each with what it has cost so far. Work that was done with other settings is refused."""
    code, of_other_code = _code_fingerprint(), 0
    for job in jobs:
        job.record.code = code
        earlier = Record.read(job.folder) if (job.folder / RECORD).exists() else None
        if not (earlier and (earlier.is_finished or (job.folder / "run/config.yaml").exists())):
            continue
        was, now = earlier.settings, job.record.settings
        if key := next((key for key in was | now if was.get(key) != now.get(key)), None):
            raise UserError(
                f"{job.folder} was made with other settings ({key} was {was.get(key)}, and is now {now.get(key)}). "
                "Choose another --output, or delete that folder."
            )
        of_other_code += earlier.code != code
        earlier.arguments, job.record = job.record.arguments, earlier  # the output folder may have moved
    if of_other_code:
        log.warning(
            f"The package has changed since {of_other_code} of these jobs ran. To run them anew, change --output."
        )
    return [job for job in jobs if not job.record.is_finished]


def _code_fingerprint() -> str:
    files = sorted(Path(diffpolicy.__file__).parent.rglob("*.py"))
    return sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]
