"""Finds the state columns that start anywhere and end alike, such as the pose of an object that is put in its place."""

import numpy as np

from diffpolicy.data.profile import Profile
from diffpolicy.recipe.context import Choice, Context
from diffpolicy.utils.text import listed

MIN_EPISODES = 8
AGREEMENT, MIN_SCATTER, SMALL_DISTANCE = 0.25, 0.5, 0.1  # in a column's standard deviations


def endings(context: Context) -> Choice:
    profile, goals = context.dataset.profile, find_goals(context.dataset.profile)
    if not goals or any(each["name"] == "goal" for each in context.transforms("object")):
        return None, ""
    columns = [
        [*profile.state_columns[n], value, SMALL_DISTANCE * profile.state_spreads[n], profile.period(n)]
        for n, value in goals.items()
    ]
    names = listed([profile.state_names[n] for n in goals])
    return {"name": "goal_distance", "columns": columns}, f"the demonstrations end alike in {names}"


def find_goals(profile: Profile) -> dict[int, float]:
    """Each such column's usual ending."""
    goals = {}
    for n in profile.undriven() if len(profile.trajectories) >= MIN_EPISODES else []:
        starts, ends = (np.array([each.states[end, n] for each in profile.trajectories]) for end in (0, -1))
        spread, apart = profile.state_spreads[n], _differences(ends, profile.period(n))
        median = np.abs(apart).sum(1).argmin()
        agree = np.abs(apart[median]) < AGREEMENT * spread
        if agree.mean() >= 0.9 and np.median(np.abs(_differences(starts, profile.period(n)))) > MIN_SCATTER * spread:
            goals[n] = float(ends[median] + apart[median, agree].mean())
    return goals


def _differences(values: np.ndarray, period: float) -> np.ndarray:
    """(N,N): from each value to each other, the short way round."""
    differences = values - values[:, None]
    return differences - period * np.round(differences / period) if period else differences
