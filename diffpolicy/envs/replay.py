"""Fits a simulator to a user's recording, and completes the recording by playing it again there.

A simulator's package offers this by defining a subclass of `Replay`. Runs open their data with `open_with_simulator`.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from filelock import FileLock

from diffpolicy.config.settings import DataSettings
from diffpolicy.data.cache.housekeeping import outside
from diffpolicy.data.keys import KeyInfo
from diffpolicy.data.selection import choose_action_keys
from diffpolicy.data.source import EpisodeSource, View, joined_width, rates_differ
from diffpolicy.envs.environment import close_env
from diffpolicy.registry import ENVS, Component
from diffpolicy.utils.console import log, progress
from diffpolicy.utils.errors import UserError, require
from diffpolicy.utils.files import staged
from diffpolicy.utils.text import counted

if TYPE_CHECKING:  # rollout workers import this module, and have no need of torch or zarr
    from diffpolicy.data.arrays import Episodes
    from diffpolicy.data.dataset import Dataset

FRAMES_PER_CHUNK = 32
OTHER_DATA = "For data that is not from this simulator, or to train without rollouts, leave out task."


class Replay(ABC):
    """What a simulator knows about recordings of it. `env` has every setting, with None for those left to the data."""

    simulator: ClassVar[str]
    packages: ClassVar[tuple[str, ...]] = ("mujoco",)
    """Installed distributions whose versions name the cached replays."""
    version = 1  # names them too: raise it when they change

    def __init__(self, env: Component) -> None:
        self.env = env
        self._player: Any = None

    @abstractmethod
    def fit(self, source: EpisodeSource) -> EpisodeSource:
        """Fill in `self.env` from a recording, or refuse it. Called for each of a run's datasets in turn.

        Returns the recording, or a view of it with what the simulator knows, such as its rate or further names.
        """

    @abstractmethod
    def default_keys(self, source: EpisodeSource) -> Sequence[str]:
        """What a policy observes unless `data.obs_keys` says, whether it is recorded or has to be replayed."""

    @abstractmethod
    def describe(self, source: EpisodeSource, keys: Sequence[str]) -> Mapping[str, KeyInfo]:
        """Those of the recording's missing `keys` that the simulator has. Refuses if it cannot be replayed."""

    @abstractmethod
    def inputs(self, source: EpisodeSource, episode: int) -> Mapping[str, np.ndarray | str]:
        """All that `steps` needs of an episode. With `env`, this names the cached result."""

    @abstractmethod
    def steps(self, inputs: Mapping[str, Any]) -> Iterator[None]:
        """Yields for each of the episode's T actions, with `player` in the state before it."""

    @property
    def player(self) -> Any:
        """The simulator that `env` describes, built when it is first needed."""
        self._player = self._player or ENVS.build(self.env)
        return self._player

    def play(self, inputs: Mapping[str, Any], keys: Sequence[str]) -> Mapping[str, np.ndarray]:
        """Each key (T, *shape)."""
        steps = [self.player.observe(keys) for _ in self.steps(inputs)]
        return {key: np.stack([step[key] for step in steps]) for key in keys}

    def close(self) -> None:
        close_env(self._player)
        self._player = None


def check_actions(source: EpisodeSource, simulator: str, action_dim: int, fps: int) -> Sequence[str]:
    """Refuse actions of another width or rate than the simulator's. Returns their keys."""
    width = joined_width(source, keys := choose_action_keys(source, None))
    require(
        width == action_dim,
        f"{source.path} has actions of {width} columns, but {simulator} takes {action_dim}. {OTHER_DATA}",
    )
    if source.fps and rates_differ(source.fps, fps):
        raise UserError(f"{source.path} was recorded at {source.fps:g} Hz, but {simulator} runs at {fps}. {OTHER_DATA}")
    return keys


def open_with_simulator(
    data: DataSettings,
    env: Component | None,
    first: "str | Path | Episodes",
    labels: Sequence[str] = (),
    *,
    must_fit: bool = False,
    **options: Any,
) -> "tuple[Dataset, Component | None]":
    """As `open_dataset`, with the observed keys that the data lacks replayed; and `env`, filled in from the data.

    Unless it `must_fit`, as training data does, a dataset that lacks nothing need not be from this simulator.
    """
    from diffpolicy.data.dataset import open_dataset

    if env:
        ENVS.names()  # imports the simulators' packages and the plugins
    kind: Any = next((each for each in Replay.__subclasses__() if env and each.simulator == env.get("name")), None)
    if not (env and kind):
        return open_dataset(data, first, labels, **options), env
    require(
        data.stride == 1 or not must_fit,
        f"The {env['name']} simulator acts at the recorded rate. Leave out data.stride, or leave out task.",
    )
    replay: Replay = kind(ENVS.check(env))
    sources: list[ReplayedSource] = []

    def complete(source: EpisodeSource) -> EpisodeSource:
        wanted, recorded = [*(data.obs_keys or ()), *labels], set(source.keys)
        if must_fit or not recorded.issuperset(wanted):
            source = replay.fit(source)
        defaults = () if data.obs_keys else replay.default_keys(source)
        missing = [key for key in dict.fromkeys([*defaults, *wanted]) if key not in source.keys]
        folder = outside(data.cache_dir or DataSettings().cache_dir, [source.path])
        assert folder
        sources.append(completed := ReplayedSource(source, replay, missing, folder / "replays"))
        offered = {*recorded, *defaults, *wanted}  # not further names that nothing asks for
        completed.keys = {key: info for key, info in completed.keys.items() if key in offered}
        if defaults:
            unusual = (key for key in completed.keys if key not in (*defaults, *source.not_observed))
            completed.not_observed = {
                **source.not_observed,
                **dict.fromkeys(unusual, "not among the task's usual keys"),
            }
        return completed

    with closing(replay):
        dataset = open_dataset(data, first, labels, complete=complete, **options)
        # Now, since frames are later read by several threads, and OpenGL belongs to one.
        used, start = sorted([*dataset.training, *dataset.validation]), 0
        for source in sources:
            stop = start + len(source.episode_lengths)
            source.fill([episode - start for episode in used if start <= episode < stop])
            start = stop
    return dataset, ENVS.check(replay.env)


class ReplayedSource(View):
    """A recording with further keys. Each episode of each is a zarr array in `folder`, named by what decides it."""

    def __init__(self, source: EpisodeSource, replay: Replay, missing: Sequence[str], folder: Path) -> None:
        super().__init__(source)
        self._replay, self._folder = replay, folder
        self._replayed = replay.describe(source, missing) if missing else {}
        self.keys = {**source.keys, **self._replayed}
        self.gaps = {key: gaps for key, gaps in self.gaps.items() if key not in self._replayed}
        self._digests: dict[int, str] = {}

    def read(self, key: str, episode: int, start: int, stop: int) -> np.ndarray:
        if key not in self._replayed:
            return super().read(key, episode, start, stop)
        import zarr

        if not (path := self._path(key, episode)).exists():
            # Vectors are read before the episodes are chosen, and are cheap beside frames.
            self._write(episode, {key, *(name for name, info in self._replayed.items() if info.kind == "vector")})
        return np.asarray(zarr.open_array(path.absolute(), mode="r")[start:stop])

    def origin(self, key: str, episode: int) -> tuple[Sequence[Path], object]:
        return ([], self._path(key, episode).name) if key in self._replayed else super().origin(key, episode)

    def fill(self, episodes: Sequence[int]) -> None:
        if missing := [episode for episode in episodes if self._uncached(episode, self._replayed)]:
            keys = ", ".join(self._replayed)
            log.info(
                f"Replays   {counted(len(missing), 'episode')} for {keys}. Later runs reuse them from {self._folder}"
            )
            with progress("Replaying", sum(self.episode_lengths[episode] for episode in missing)) as advance:
                for episode in missing:
                    self._write(episode, self._replayed)
                    advance(self.episode_lengths[episode])

    def _write(self, episode: int, keys: Collection[str]) -> None:
        import zarr

        self._folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self._folder / f".{self._digest(episode)}.lock"):  # runs that start together play it once
            if uncached := self._uncached(episode, keys):
                played = self._replay.play(self._replay.inputs(self.source, episode), uncached)
                for key in uncached:
                    info = self._replayed[key]
                    with staged(self._path(key, episode)) as draft:
                        values = np.asarray(played[key], info.dtype)
                        zarr.create_array(draft.absolute(), data=values, chunks=(FRAMES_PER_CHUNK, *info.shape))

    def _uncached(self, episode: int, keys: Collection[str]) -> list[str]:
        return sorted(key for key in keys if not self._path(key, episode).exists())

    def _path(self, key: str, episode: int) -> Path:
        name = sha256(repr((self._digest(episode), key, self._replayed[key])).encode()).hexdigest()[:24]
        return self._folder / f"{self._replay.simulator}-{name}"

    def _digest(self, episode: int) -> str:
        if episode not in self._digests:
            replay = self._replay
            settings = {name: value for name, value in ENVS.check(replay.env).items() if name != "max_steps"}
            digest = sha256(repr((replay.version, [*map(version, replay.packages)], settings)).encode())
            for name, values in replay.inputs(self.source, episode).items():
                array = np.asarray(values)
                digest.update(repr((name, array.shape, array.dtype.str)).encode() + array.tobytes())
            self._digests[episode] = digest.hexdigest()[:24]
        return self._digests[episode]
