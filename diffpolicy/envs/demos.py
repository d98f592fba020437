"""Built-in demonstrations. A simulator's package offers them by defining a subclass of `Expert`."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from filelock import FileLock

from diffpolicy.config.settings import DataSettings
from diffpolicy.envs.environment import Environment, close_env
from diffpolicy.registry import ENVS, Component
from diffpolicy.utils.console import log, progress
from diffpolicy.utils.errors import UserError, require, suggest

DATA = Path("data")
MAX_EPISODES = 50_000
FIRST_TEST_SEED = 100_000
MAX_FAILURES_IN_A_ROW = 30


class Expert(ABC):
    """The scripted expert for one task, in the simulator that a config's `env` describes, or else in its usual one."""

    simulator: ClassVar[str]
    description: ClassVar[str]
    default_episodes: ClassVar[int]
    version = 1  # names the cached recordings: raise it when they change
    keys: ClassVar[tuple[str, ...]] = ("state",)
    sensor_keys: ClassVar[Mapping[str, str]] = {"image": "image"}
    """What is recorded only for a policy that observes it: the simulator's key, and the key that it is stored under."""
    cameras: ClassVar[tuple[str, ...]] = ("image",)  # the sensor keys that `demos --images` records
    keeps_final_obs = False  # as a last step that repeats the action
    task_setting = ""
    """The setting that chooses among a simulator's tasks. Its value goes in `attributes`, as SIMULATOR_task."""

    def __init__(self, task: str, env: Component | None = None) -> None:
        self.task, self.env = task, env or {}
        self.attributes: dict[str, Any] = {"format_version": 1, "recorded_by": self.description}

    @classmethod
    def tasks(cls) -> Collection[str]:
        return [cls.simulator]

    @classmethod
    def task_of(cls, env: Component) -> str | None:
        """The task that a config's `env` describes, or None if that is another simulator."""
        return cls.simulator if env.get("name") == cls.simulator else None

    @abstractmethod
    def make_env(self, sensors: Sequence[str]) -> Environment: ...

    def start(self, seed: int) -> None:  # noqa: B027 (most experts have no memory)
        """An episode begins: the simulator has just been reset with `seed`."""

    @abstractmethod
    def act(self, state: np.ndarray) -> np.ndarray | None:
        """The action for the first of the `keys`, which comes as float64. None ends the demonstration."""

    @abstractmethod
    def train_settings(self, with_images: bool) -> dict[str, str]:
        """The settings that train on its demonstrations."""

    def variant(self, sensors: Sequence[str]) -> list[str]:
        """Words for a cached recording's name, which tell it from those with other settings."""
        return ["images" if key == "image" else key for key in sensors]

    def check_dataset(self, path: Path) -> None:
        """Refuse a recording of another of the simulator's tasks."""
        try:
            recorded = json.loads((path / ".zattrs").read_bytes())[name := f"{self.simulator}_task"]
        except (OSError, ValueError, LookupError, TypeError):  # it is not the expert's recording
            return
        require(
            not self.task_setting or recorded == self.attributes[name],
            f"{path} shows {recorded}, but rollouts would be of {self.attributes.get(name)}. "
            f"Add {self.task_setting}={recorded}.",
        )

    def record(self, episodes: int, obs_keys: Collection[str], path: Path | None = None) -> Path:
        """Write successful episodes, from seed 0 upwards, to a new `path`; or else once, under `data/`."""
        sensors = [key for key in self.sensor_keys if key in obs_keys]
        if path:
            self._write(path, episodes, sensors)
            return path
        name = "_".join([f"{self.task}_scripted_v{self.version}_{episodes}", *self.variant(sensors)])
        self._write_once(path := DATA / f"{name}.zarr", episodes, sensors, self.task)
        return path

    def _write_once(self, path: Path, episodes: int, sensors: Sequence[str], title: str) -> None:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.parent / ".lock"):  # runs that start together record once
                if not path.exists():
                    log.info(f"Recording {episodes} {title} demonstrations. Later runs reuse them.")
                    self._write(path, episodes, sensors)

    def _write(self, path: Path, episodes: int, sensors: Sequence[str]) -> None:
        from diffpolicy.data.io.zarr_source import write_replay_buffer  # rollout workers have no need of zarr

        require(0 < episodes <= MAX_EPISODES, f"--episodes must be 1 to {MAX_EPISODES}: later seeds are for tests.")
        write_replay_buffer(path, self._successes(episodes, sensors), self.attributes)

    def _successes(self, episodes: int, sensors: Sequence[str]) -> Iterator[dict[str, np.ndarray]]:
        env = self.make_env(sensors)
        attempts = (self._attempt(env, seed, sensors) for seed in range(FIRST_TEST_SEED))
        with ExitStack() as stack, progress("Recording demonstrations", episodes) as advance:
            stack.callback(close_env, env)
            for _ in range(episodes):
                if not (episode := next(filter(None, islice(attempts, MAX_FAILURES_IN_A_ROW)), None)):
                    raise UserError(f"The {self.task} expert keeps failing. Choose another task, or fewer episodes.")
                yield episode
                advance()

    def _attempt(self, env: Environment, seed: int, sensors: Sequence[str]) -> dict[str, np.ndarray] | None:
        env.reset(seed)
        self.start(seed)
        steps, succeeded, done = [], False, False
        while not done:
            obs = env.observe(self.keys)
            if (action := self.act(obs[self.keys[0]].astype(np.float64))) is None:
                break
            steps.append(obs | {"action": action.astype(np.float32)})
            outcome = env.step(steps[-1]["action"])
            succeeded, done = succeeded or outcome.success, outcome.done
        if not succeeded:
            return None
        if self.keeps_final_obs:
            steps.append(steps[-1] | env.observe(self.keys))
        if sensors:  # by replay, so that no failure is rendered
            env.reset(seed)
            for step in steps:
                step |= {self.sensor_keys[key]: values for key, values in env.observe(sensors).items()}
                env.step(step["action"])
        return {key: np.stack([step[key] for step in steps]) for key in steps[0]}


def dataset_for(data: DataSettings, env: Component | None) -> str | Path:
    """`data.path`, unless it was recorded for another task than `env`'s; or else built-in demonstrations."""
    experts = _experts().values() if env else ()  # which imports the simulators' packages
    expert = next((expert(task, env) for expert in experts if env and (task := expert.task_of(env))), None)
    if data.path and expert:
        expert.check_dataset(Path(data.path))
    if data.path:
        return data.path
    if not (expert and data.demos):
        raise UserError("This task has no scripted expert to record demonstrations. Add data.path=PATH.")
    log.info(f"Demos     {data.demos} built-in demonstrations by a scripted expert")
    return expert.record(data.demos, data.obs_keys or ())


def expert_for_task(task: str) -> Expert:
    experts = _experts()
    if task not in experts:  # only now, since listing a suite's tasks imports it
        likely = [expert for simulator, expert in experts.items() if task.startswith(f"{simulator}_")]
        experts = {name: expert for expert in likely or experts.values() for name in expert.tasks()}
    require(task in experts, f"There is no scripted expert for '{task}'. {suggest(task, experts)}")
    return experts[task](task)


def _experts() -> dict[str, type[Expert]]:
    ENVS.names()  # imports the simulators' packages and the plugins
    return {expert.simulator: expert for expert in Expert.__subclasses__()}
