"""Says which state column each action drives, and catches settings that pair them otherwise."""

from collections import defaultdict

import numpy as np

from diffpolicy.config.settings import TrainConfig
from diffpolicy.data.dataset import Dataset
from diffpolicy.data.profile import Profile
from diffpolicy.registry import validate
from diffpolicy.utils.console import log
from diffpolicy.utils.text import listed

KINDS = {
    "position": "position targets",
    "increment": "increments or velocities",
    "switch": "switches",
    "rotation": "rotations",
    "constant": "constant",
    "unknown": "follow no observed column",
}
KEEP_COLUMNS = ("state_noise", "history_dropout")


def describe_actions(profile: Profile) -> None:
    by_kind = defaultdict(list)
    for column in profile.actions:
        state = None if column.state is None else profile.state_names[column.state]
        by_kind[column.kind].append(column.name if state in (None, column.name) else f"{column.name} -> {state}")
    for kind, names in by_kind.items():
        log.info(f"Actions   {KINDS[kind]} ({len(names)}): {listed(names)}")


def with_wraps(config: TrainConfig, dataset: Dataset) -> TrainConfig:
    """Tells `relative_actions` which of its columns are angles that wrap, unless an earlier transform moves them."""
    label, first = next(((k, t) for k, t in config.transforms.items() if t and t["name"] not in KEEP_COLUMNS), ("", {}))
    if first.get("name") != "relative_actions" or first["wraps"]:
        return config
    profile, wraps = dataset.profile, []
    anchors = [
        wrap
        for (key, _), wrap in zip(profile.state_columns, profile.state_wraps, strict=True)
        if key == first["anchor"]
    ]
    for number, (column, anchor) in enumerate(zip(profile.actions, anchors[: first["columns"]], strict=False)):
        if column.wrap and number not in first["absolute"]:
            wraps.append([number, *column.wrap])
        elif anchor and number not in first["absolute"]:  # the commands run on past the point where the readings wrap
            values = np.concatenate([each.actions[:, number] for each in profile.trajectories])
            if np.ptp(values) < anchor.period:
                wraps.append([number, anchor.period, float(values.min() + values.max()) / 2])
    if wraps:
        log.info(
            f"Wraps     {listed([profile.actions[int(n)].name for n, _, _ in wraps])}: offsets go the short way round"
        )
    settings = config.model_dump(mode="json")
    settings["transforms"][label]["wraps"] = wraps
    return validate(TrainConfig, settings)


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
        log.warning(
            f"relative_actions pairs columns in order, but {listed(wrong)}. recipe=auto pairs them from the data."
        )
