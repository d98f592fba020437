"""Says which state column each action drives, and catches settings that pair them otherwise."""

from collections import defaultdict

from diffpolicy.config.settings import TrainConfig
from diffpolicy.data.dataset import Dataset
from diffpolicy.data.profile import Profile
from diffpolicy.utils.console import say, warn
from diffpolicy.utils.text import listed

KINDS = {
    "position": "position targets",
    "increment": "increments or velocities",
    "switch": "switches",
    "rotation": "rotations",
    "constant": "constant",
    "unknown": "follow no observed column",
}


def describe_actions(profile: Profile) -> None:
    by_kind = defaultdict(list)
    for column in profile.actions:
        state = None if column.state is None else profile.state_names[column.state]
        by_kind[column.kind].append(column.name if state in (None, column.name) else f"{column.name} -> {state}")
    for kind, names in by_kind.items():
        say(f"Actions   {KINDS[kind]} ({len(names)}): {listed(names)}")


def check_relative_actions(config: TrainConfig, dataset: Dataset) -> None:
    """That transform pairs columns by position, which on many arms is wrong."""
    first = next((each for each in config.transforms.values() if isinstance(each, dict)), {})
    if first.get("name") != "relative_actions" or first["anchor"] not in dataset.obs_keys:
        return
    profile = dataset.profile
    width = first["columns"] or sum(key == first["anchor"] for key, _ in profile.state_columns)
    wrong = [
        f"{column.name} drives {profile.state_names[column.state]}"
        for number, column in enumerate(profile.actions[:width])
        if number not in first["absolute"] and column.kind == "position" and column.state is not None
        if profile.state_columns[column.state][0] == first["anchor"]
        and profile.state_columns[column.state][1] != number
    ]
    if wrong:
        warn(f"relative_actions pairs columns in order, but {listed(wrong)}. recipe=auto pairs them from the data.")
