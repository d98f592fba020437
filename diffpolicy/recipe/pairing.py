"""Fits a user's `relative_actions` to the robot, and catches one that pairs the wrong columns."""

import numpy as np

from diffpolicy.config.settings import TrainConfig
from diffpolicy.data.dataset import Dataset
from diffpolicy.registry import validate
from diffpolicy.utils.console import log
from diffpolicy.utils.text import listed

KEEP_COLUMNS = ("state_noise", "history_dropout")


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
    for number, (column, anchor) in enumerate(zip(profile.robot.columns, anchors[: first["columns"]], strict=False)):
        if column.wrap and number not in first["absolute"]:
            wraps.append([number, *column.wrap])
        elif anchor and number not in first["absolute"]:  # the commands run on past the point where the readings wrap
            values = np.concatenate([each.actions[:, number] for each in profile.trajectories])
            if np.ptp(values) < anchor.period:
                wraps.append([number, anchor.period, float(values.min() + values.max()) / 2])
    if wraps:
        names = listed([profile.robot.columns[int(n)].name for n, _, _ in wraps])
        log.info(f"Wraps     {names}: offsets go the short way round")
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
        f"{column.name} drives {column.state[0]}[{column.state[1]}]"
        for number, column in enumerate(profile.robot.columns[:width])
        if number not in first["absolute"] and column.kind == "position" and column.state
        if column.state[0] == first["anchor"] and column.state[1] != number
    ]
    if wrong:
        log.warning(
            f"relative_actions pairs columns in order, but {listed(wrong)}. "
            "Leave it out, or reorder the columns with data.aliases."
        )
