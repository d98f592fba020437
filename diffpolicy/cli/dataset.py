"""Opens the data that the settings name, and says what was found."""

from dataclasses import dataclass
from pathlib import Path

from diffpolicy.cli.demos import built_in_demonstrations
from diffpolicy.cli.schema import DataSettings
from diffpolicy.console import say
from diffpolicy.data.selection import AliasedSource, choose_action_keys, choose_obs_keys
from diffpolicy.data.source import EpisodeSource
from diffpolicy.data.split import split_episodes
from diffpolicy.data.zarr_source import ZarrSource
from diffpolicy.errors import require


@dataclass(frozen=True)
class Dataset:
    source: EpisodeSource
    obs_keys: list[str]
    action_keys: list[str]
    training: list[int]
    validation: list[int]
    emphasis: list[float] | None = None
    """For each training episode, how often its frames are drawn relative to others'. None: all alike."""


def open_dataset(data: DataSettings) -> Dataset:
    source = _open_source(data)
    action_keys = choose_action_keys(source, data.action_keys)
    obs_keys, skipped = choose_obs_keys(source, data.obs_keys, action_keys)
    training, validation = split_episodes(
        len(source.episode_lengths), data.episodes, data.val_fraction, data.max_train_episodes
    )
    frames = sum(source.episode_lengths[episode] for episode in training)
    say(f"Episodes  {len(training)} to train on ({frames:,} frames), {len(validation)} to validate")
    for key, reason in skipped.items():
        say(f"Ignores   {key}: {reason}")
    return Dataset(source, obs_keys, action_keys, training, validation)


def _open_source(data: DataSettings) -> EpisodeSource:
    if data.path:
        path = Path(data.path)
        require(path.exists(), f"data.path={path} does not exist. Give a .zarr folder or a .zarr.zip file.")
        say(f"Data      {path}")
    else:
        assert data.demos
        path = built_in_demonstrations(data.demos, with_images="image" in (data.obs_keys or ()))
        say(f"Data      built-in demonstrations by a scripted expert, {path}")
    return AliasedSource(ZarrSource(path), data.aliases)
