"""The recorded episodes that a saved policy is scored on when there is no simulator."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from diffpolicy.config.settings import DataSettings, OfflineDataSettings
from diffpolicy.config.stored import read_config
from diffpolicy.data.arrays import Episodes
from diffpolicy.data.dataset import Dataset
from diffpolicy.data.fingerprints import read_split, run_of
from diffpolicy.data.profile import read_trajectory
from diffpolicy.data.source import episode_numbers
from diffpolicy.envs.demos import dataset_for
from diffpolicy.envs.replay import open_with_simulator
from diffpolicy.evaluation.offline.report import OfflineReport, evaluate_offline, training_sample
from diffpolicy.policy import Policy
from diffpolicy.policy.datasets import check_readable, windows_for
from diffpolicy.policy.io.model_card import add_result
from diffpolicy.policy.other_data import column_order, warn_of_other_data
from diffpolicy.registry import validate
from diffpolicy.utils.console import HEADING, log
from diffpolicy.utils.errors import require
from diffpolicy.utils.files import read_json
from diffpolicy.utils.text import counted, episodes_named

SELECTION = ("train_mask", "val_mask", "val_episodes", "max_train_episodes", "episodes")


class Recordings(NamedTuple):
    dataset: Dataset
    episodes: list[int]


def open_recordings(given: OfflineDataSettings, arrays: Episodes | None, source: Path, policy: Policy) -> Recordings:
    """The episodes that `given` names or `arrays` holds, or else the run's held-out ones."""
    run_dir, is_other = run_of(source), bool(given.path) or arrays is not None
    settings = read_config(run_dir)["data"] if (run_dir / "config.yaml").exists() else {}
    trained_on = settings.get("path")
    require(
        is_other or trained_on or settings.get("demos"),
        f"{source} was trained without a simulator, and {'on arrays' if settings else 'is apart from its run'}. Add "
        "data.path=PATH (in Python, data=episodes) to score it on recorded episodes, or env.name=NAME to roll it out.",
    )
    is_held_out, split = not is_other and given.episodes is None, read_split(source)
    # The dataset may have grown or been renumbered since, so the run's own episodes are found by their content.
    own = (split.held_out or split.trained) if split and is_held_out else None
    if own or not is_held_out:
        settings |= dict.fromkeys(SELECTION) | {"val_fraction": 0, "screen": False}
    if own or is_other:
        settings |= {"weights": None, "exclude": []}
    if is_other:
        settings["more_paths"] = []
    kinds = {key: each["name"] for key, each in policy.spec.observations.items()}
    settings |= given.model_dump(exclude_none=True) | {"obs_keys": list(kinds), "kinds": kinds}
    data = validate(DataSettings, settings, "data")
    first = (data.path or dataset_for(data, policy.spec.env)) if arrays is None else arrays
    # The verdict also needs the errors on training episodes, so those are opened too.
    known = own | split.trained if own and split else None
    dataset, _ = open_with_simulator(
        data, policy.spec.env, first, order=column_order(policy.spec), only=known, resumes=True
    )
    check_readable(policy.spec, dataset)
    if own:
        dataset = _with_held_out(dataset, own)
    elif is_held_out and given.stride is None:
        _check_same_split(source, dataset)
    if is_held_out and not (split.held_out if split else dataset.validation):
        log.warning(
            f"{run_dir} held no episodes out, so this only shows how well it fits. Give others with data.path=PATH."
        )
    elif not (split or is_held_out or arrays) and Path(data.path or "").resolve() == Path(trained_on or "").resolve():
        log.warning("This is the run's own dataset. Errors on episodes that it trained on will flatter it.")
    return Recordings(dataset, dataset.validation or dataset.training)


def held_out_by_both(sources: Sequence[Path], both: Sequence[Recordings]) -> list[Recordings]:
    """Each policy's recordings, less any episode that the other lacks or that either trained on, in one order."""
    unseen = []
    for source, (dataset, episodes) in zip(sources, both, strict=True):
        trained = _trained_on(source, dataset)
        # By the actions alone, since a fingerprint also depends on what a policy observes.
        actions = {e: read_trajectory(dataset.source, [], dataset.action_keys, e).actions for e in episodes}
        unseen.append({actions[episode].tobytes(): episode for episode in episodes if episode not in trained})
    shared = [actions for actions in unseen[0] if actions in unseen[1]]
    require(
        shared,
        "No episode was held out by both runs, with the same action columns and rate. Give recordings that neither "
        "trained on with data.path=PATH, or train both with the same data.val_episodes.",
    )
    return [Recordings(each.dataset, [own[key] for key in shared]) for each, own in zip(both, unseen, strict=True)]


def score_offline(source: Path, policy: Policy, recordings: Recordings, folder: Path) -> OfflineReport:
    """Writes the report into `folder`."""
    dataset, episodes = recordings
    log.info(f"\nPolicy    {source}, on {counted(len(episodes), 'episode')}", extra=HEADING)
    warn_of_other_data(policy.spec, dataset)
    conditions = {"offline on": dataset.source.path, "episodes": len(episodes), "action steps": policy.n_action_steps}
    trained = _trained_on(source, dataset)
    if seen := [dataset.source.label(episode) for episode in episodes if episode in trained]:
        log.warning(f"It was trained on {len(seen)} of these ({episodes_named(seen)}), which will flatter it.")
        conditions["of them trained on"] = len(seen)
    windows = windows_for(policy, dataset, episodes, dataset.cache_dir, with_labels=False)
    report = evaluate_offline(policy, dataset, windows, folder, training_sample(policy, dataset, trained), len(seen))
    add_result(source, policy, conditions, {name.replace("_", " "): f"{v:.4g}" for name, v in report.summary().items()})
    return report


def _trained_on(source: Path, dataset: Dataset) -> list[int]:
    trained = split.trained if (split := read_split(source)) else ()
    return sorted(episode for episode, fingerprint in dataset.fingerprints.items() if fingerprint in trained)


def _with_held_out(dataset: Dataset, fingerprints: frozenset[str]) -> Dataset:
    held_out = [episode for episode in dataset.training if dataset.fingerprints[episode] in fingerprints]
    require(held_out, f"{dataset.source.path} no longer has the run's episodes as they were. Add data.path=PATH.")
    numbers = episode_numbers(dataset.source)
    found = [numbers[episode] for episode in held_out]
    log.info(f"Scores    the run's own {episodes_named(found)}, known by content, and none recorded since")
    if lost := len(fingerprints - set(dataset.fingerprints.values())):
        log.warning(f"The dataset has lost or changed {lost} of them, so this figure differs from the run's.")
    return replace(dataset, training=sorted(set(dataset.training) - set(held_out)) or held_out, validation=held_out)


def _check_same_split(source: Path, dataset: Dataset) -> None:
    """An older run recorded only how much it trained on. The split is drawn again, which needs the same episodes."""
    progress = source.resolve().parent / "state" / "progress.json"
    before = read_json(progress).get("data_parts", {}).get("frames") if progress.exists() else None
    require(
        before in (None, str(sum(dataset.source.episode_lengths[episode] for episode in dataset.training))),
        f"{dataset.source.path} has changed since this run, so the episodes that it held out are not known. "
        "Name them with data.episodes=[...].",
    )
