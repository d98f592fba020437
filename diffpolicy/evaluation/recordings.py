"""`diffpolicy eval` without a simulator: sampled actions against recorded ones."""

from pathlib import Path

from diffpolicy.config.compose import CommandLine
from diffpolicy.config.settings import DataSettings, RecordingSettings
from diffpolicy.data.dataset import Dataset, open_dataset
from diffpolicy.envs.demos import with_demonstrations
from diffpolicy.evaluation.offline import action_labels, assess
from diffpolicy.policy import Policy
from diffpolicy.policy.datasets import check_readable, windows_for
from diffpolicy.policy.io.model_card import add_result
from diffpolicy.registry import validate
from diffpolicy.training.run_folder import read_config
from diffpolicy.utils.console import say, warn
from diffpolicy.utils.errors import require
from diffpolicy.utils.text import counted


def open_recordings(given: RecordingSettings, source: Path, policy: Policy) -> tuple[Dataset, list[int], Path | None]:
    """The dataset, the episodes to score and the cache: those that `given` names, or else the run's held-out ones."""
    run_dir = source.resolve().parent.parent.parent
    trained_on = read_config(run_dir)["data"] if (run_dir / "config.yaml").exists() else None
    require(
        given.path or trained_on,
        f"{source} was trained without a simulator, and is apart from its run. Add data.path=PATH to score it on "
        "recorded episodes, or env.name=pusht if it is for Push-T.",
    )
    settings = trained_on or CommandLine(["task=custom"]).compose("config")[0]["data"]
    if given.path or given.episodes is not None:
        settings |= dict.fromkeys(("train_mask", "val_mask", "max_train_episodes", "episodes"))
        settings |= {"val_fraction": 0} | ({"more_paths": [], "weights": None} if given.path else {})
    observed = {"obs_keys": list(policy.spec.obs_shapes)}
    data = validate(DataSettings, settings | given.model_dump(exclude_none=True) | observed, "data")
    dataset = open_dataset(data if data.path else with_demonstrations(data, policy.spec.env))
    check_readable(policy.spec, dataset.source, dataset.action_keys)
    if not given.path and given.episodes is None:
        if not dataset.validation:
            warn(
                f"{run_dir} held no episodes out, so this only shows how well it fits those that it trained on. "
                "Give others with data.path=PATH."
            )
        return dataset, dataset.validation or dataset.training, data.cache_dir
    if trained_on and Path(data.path or "").resolve() == Path(trained_on["path"] or "").resolve():
        warn("This is the run's own dataset. Errors on episodes that it trained on will flatter it.")
    return dataset, sorted([*dataset.training, *dataset.validation]), data.cache_dir


def score_offline(
    source: Path, policy: Policy, dataset: Dataset, episodes: list[int], cache_dir: Path | None, folder: Path
) -> None:
    check_readable(policy.spec, dataset.source, dataset.action_keys)
    say(f"\nPolicy    {source}, on {counted(len(episodes), 'episode')}", style="bold")
    windows = windows_for(policy.spec, dataset.source, episodes, dataset.action_keys, "prediction", cache_dir)
    report = assess(policy, windows, action_labels(dataset.source, dataset.action_keys), folder)
    say(f"{report.describe()}\nResults   {folder / 'offline.json'}\nReport    {folder / 'report.png'}")
    conditions = {"offline on": dataset.source.path, "episodes": len(episodes), "action steps": policy.n_action_steps}
    measures = {name.replace("_", " "): f"{error:.4g}" for name, error in report.summary().items()}
    add_result(source, policy.spec, conditions, measures)
