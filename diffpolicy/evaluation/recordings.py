"""The recorded episodes that a saved policy is scored on when there is no simulator."""

from pathlib import Path
from typing import NamedTuple

from diffpolicy.config.settings import DataSettings, OfflineDataSettings
from diffpolicy.config.stored import read_config
from diffpolicy.data.arrays import Episodes
from diffpolicy.data.dataset import Dataset, open_dataset
from diffpolicy.envs.demos import dataset_for
from diffpolicy.evaluation.offline import evaluate_offline
from diffpolicy.policy import Policy
from diffpolicy.policy.datasets import check_readable, windows_for
from diffpolicy.policy.io.model_card import add_result
from diffpolicy.registry import validate
from diffpolicy.utils.console import say, warn
from diffpolicy.utils.errors import require
from diffpolicy.utils.text import counted

SELECTION = ("train_mask", "val_mask", "val_episodes", "max_train_episodes", "episodes")


class Recordings(NamedTuple):
    dataset: Dataset
    episodes: list[int]
    cache_dir: Path | None


def open_recordings(given: OfflineDataSettings, arrays: Episodes | None, source: Path, policy: Policy) -> Recordings:
    """The episodes that `given` names or `arrays` holds, or else the run's held-out ones."""
    run_dir, is_other = source.resolve().parent.parent.parent, bool(given.path) or arrays is not None
    settings = read_config(run_dir)["data"] if (run_dir / "config.yaml").exists() else {}
    trained_on = settings.get("path")
    require(
        is_other or trained_on or settings.get("demos"),
        f"{source} was trained without a simulator, and {'on arrays' if settings else 'is apart from its run'}. Add "
        "data.path=PATH (in Python, data=episodes) to score it on recorded episodes, or env.name=NAME to roll it out.",
    )
    is_held_out = not is_other and given.episodes is None
    if not is_held_out:
        settings |= dict.fromkeys(SELECTION) | {"val_fraction": 0}
    if is_other:
        settings |= {"more_paths": [], "weights": None, "exclude": []}
    kinds = {key: each["name"] for key, each in policy.spec.observations.items()}
    settings |= given.model_dump(exclude_none=True) | {"obs_keys": list(kinds), "kinds": kinds}
    data = validate(DataSettings, settings, "data")
    dataset = open_dataset(data, (data.path or dataset_for(data, policy.spec.env)) if arrays is None else arrays)
    check_readable(policy.spec, dataset)
    if is_held_out and not dataset.validation:
        warn(
            f"{run_dir} held no episodes out, so this only shows how well it fits those that it trained on. "
            "Give others with data.path=PATH."
        )
    elif not is_held_out and arrays is None and Path(data.path or "").resolve() == Path(trained_on or "").resolve():
        warn("This is the run's own dataset. Errors on episodes that it trained on will flatter it.")
    return Recordings(dataset, dataset.validation or dataset.training, data.cache_dir)


def score_offline(source: Path, policy: Policy, recordings: Recordings, folder: Path) -> None:
    dataset, episodes, cache_dir = recordings
    check_readable(policy.spec, dataset)
    say(f"\nPolicy    {source}, on {counted(len(episodes), 'episode')}", style="bold")
    report = evaluate_offline(
        policy, dataset, windows_for(policy, dataset, episodes, cache_dir, with_labels=False), folder
    )
    say(f"Results   {folder / 'offline.json'}\nReport    {folder / 'report.png'}\n\n{report.describe()}")
    conditions = {"offline on": dataset.source.path, "episodes": len(episodes), "action steps": policy.n_action_steps}
    add_result(source, policy, conditions, {name.replace("_", " "): f"{v:.4g}" for name, v in report.summary().items()})
