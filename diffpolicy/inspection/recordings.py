"""Opens a dataset to look at, alone or as a policy reads it. Only the episodes that are asked for are ever read."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path

import numpy as np

from diffpolicy.config.settings import DataSettings
from diffpolicy.config.stored import read_config
from diffpolicy.data.fingerprints import read_split, run_of, summarise
from diffpolicy.data.formats import rollouts
from diffpolicy.data.outcomes import success_key
from diffpolicy.data.profile import Profile, profile_actions
from diffpolicy.data.selection import choose_action_keys, choose_obs_keys
from diffpolicy.data.source import EpisodeSource, episode_numbers
from diffpolicy.data.views import StridedSource
from diffpolicy.envs.demos import dataset_for
from diffpolicy.envs.replay import open_with_simulator
from diffpolicy.inspection.sampling import evenly_spaced, open_data
from diffpolicy.policy.datasets import check_readable
from diffpolicy.policy.io.storage import WEIGHTS, read_spec
from diffpolicy.policy.other_data import column_order
from diffpolicy.registry import validate
from diffpolicy.utils.console import silenced
from diffpolicy.utils.errors import UserError, require

PROFILED_EPISODES = 20
READING = ("action_keys", "action_from", "joints", "aliases", "stride", "fps")
"""The settings of a run that say how to read its kind of data."""


@dataclass(frozen=True)
class Recordings:
    source: EpisodeSource
    obs_keys: list[str]
    action_keys: list[str]
    held_out: Sequence[int] = ()
    """The numbers that the run's held-out episodes had."""

    @cached_property
    def episodes(self) -> list[int]:
        """Those in which every key can be read."""
        gaps = (self.source.gaps.get(key, ()) for key in (*self.obs_keys, *self.action_keys))
        return sorted(set(range(len(self.source.episode_lengths))).difference(*gaps))

    @cached_property
    def numbers(self) -> list[int]:
        return episode_numbers(self.source)

    @cached_property
    def cameras(self) -> list[str]:
        """Observed or not."""
        keys = [key for key, info in self.source.keys.items() if info.modality and info.modality.group == "frames"]
        return [key for key in keys if key in self.obs_keys or key not in self.source.not_observed]

    @cached_property
    def profile(self) -> Profile:
        sample = evenly_spaced(self.episodes, PROFILED_EPISODES)
        return profile_actions(self.source, self.obs_keys, self.action_keys, sample)

    def cameras_in(self, episode: int) -> list[str]:
        return [key for key in self.cameras if episode not in self.source.gaps.get(key, ())]

    def flag(self, key: str, episode: int) -> np.ndarray | None:
        """(frames,) bool, or None if the episode does not say."""
        info = self.source.keys.get(key)
        if not (info and info.is_numeric and info.shape in ((), (1,))) or episode in self.source.gaps.get(key, ()):
            return None
        values = self.source.read(key, episode, 0, self.source.episode_lengths[episode]).ravel()
        return None if np.isnan(values).all() else values > 0

    def succeeded(self, episode: int) -> bool | None:
        flag = self.flag(success_key(self.source), episode)
        return None if flag is None else bool(flag.any())

    def role(self, episode: int, policy_folder: Path, vector_keys: Iterable[str]) -> str:
        """What the episode was to a policy that observes these vectors. It is known by its content."""
        if not (split := read_split(policy_folder)):
            return ""
        source = self.source.source if isinstance(self.source, StridedSource) else self.source
        known = summarise(source, [*self.action_keys, *sorted(vector_keys)], [episode]).fingerprints[episode]
        return "trained on" if known in split.trained else "held out" if known in split.held_out else "not trained on"

    def trained_on(self, policy_folder: Path, count: int) -> list[int]:
        """A fixed sample of at most `count` of the policy's training episodes."""
        vectors = [key for key in self.obs_keys if self.source.keys[key].kind == "vector"]
        shuffled = np.random.default_rng(0).permutation(self.episodes).tolist()
        trained = (e for e in shuffled if self.role(e, policy_folder, vectors) in ("trained on", ""))
        return sorted(islice(trained, count))


def holds_policy(path: str | Path) -> bool:
    return any((Path(path).expanduser() / name).exists() for name in ("checkpoints", f"policy/{WEIGHTS}", WEIGHTS))


def open_alone(path: str | Path) -> Recordings:
    source = open_data(path)
    action_keys = choose_action_keys(source, None)
    found = Recordings(source, choose_obs_keys(source, None, action_keys)[0], action_keys)
    require(found.episodes, f"No episode of {path} can be read whole. `diffpolicy inspect` says why.")
    return found


def open_for_policy(policy_folder: Path, path: str | Path | None = None) -> Recordings:
    """The dataset at `path`, or else the one that the policy was trained on."""
    spec, run_dir = read_spec(policy_folder), run_of(policy_folder)
    own = read_config(run_dir)["data"] if (run_dir / "config.yaml").exists() else {}
    require(
        path or own.get("path") or own.get("demos"),
        f"{policy_folder} was trained on arrays, or is apart from its run, so its data is not known.",
    )
    kept: Sequence[str] = (*READING, "path", "more_paths", "demos", "cache_dir")
    if path:  # trials are recorded as the policy saw them
        kept = () if rollouts.recognises(Path(path).expanduser()) else READING
    kinds = {key: each["name"] for key, each in spec.observations.items()}
    settings = {name: own[name] for name in kept if name in own} | {"obs_keys": list(kinds), "kinds": kinds}
    data = validate(DataSettings, settings | {"val_fraction": 0, "screen": False}, "data")
    first = path or data.path or dataset_for(data, spec.env)
    open_run = partial(open_with_simulator, env=spec.env, first=first, order=column_order(spec), resumes=True)
    with silenced():
        try:  # Opening reads every chosen episode, so only one is. The others can still be read.
            dataset, _ = open_run(data.model_copy(update={"episodes": 1}))
        except UserError:  # that one may be damaged
            selection = {name: own[name] for name in ("episodes", "exclude", "train_mask") if name in own and not path}
            dataset, _ = open_run(data.model_copy(update=selection))
    check_readable(spec, dataset)
    held_out = () if path else own.get("val_episodes") or ()
    return Recordings(dataset.source, dataset.obs_keys, dataset.action_keys, held_out)
