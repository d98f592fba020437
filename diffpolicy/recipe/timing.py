"""How far a policy looks back and plans ahead, and how slowly it may move."""

import math

import numpy as np
import torch

from diffpolicy.policy.speed_up import speed
from diffpolicy.recipe.context import Choice, Context
from diffpolicy.registry import AUTO

EXECUTED_SECONDS = 0.5, 0.8  # of position targets
INCREMENT_SECONDS = 0.3  # their errors add up until the next look
PLANNED_SHARE = 1.5  # of the executed steps; the rest covers latency
MIN_HORIZON, MAX_HORIZON = 16, 64
SLOW_SHARE = 0.3  # of the demonstrated chunks
PAUSED, MAX_PAUSED_SHARE = 0.1, 0.01  # of the speed that counts as slow; of the chunks


def n_obs_steps(context: Context) -> Choice:
    if _has_continuity(context):
        return 3, "three commands give a velocity and its change"
    return 2, ""


def horizon(context: Context) -> Choice:
    past, given = context["policy.n_obs_steps"] - 1, context["policy.n_action_steps"]
    steps = min(max(past + math.ceil(PLANNED_SHARE * _executed(context)), MIN_HORIZON), MAX_HORIZON)
    steps = max(steps, past + (1 if given == AUTO else given))
    return steps + steps % 2, _duration(context, steps + steps % 2)


def n_action_steps(context: Context) -> Choice:
    planned = context["policy.horizon"] - context["policy.n_obs_steps"] + 1
    steps = max(1, min(_executed(context), int(planned / PLANNED_SHARE)))
    return steps, _duration(context, steps)


def min_speed(context: Context) -> Choice:
    """Only where hurrying is safe: there is no gripper to wait for, and the demonstrators did not pause."""
    profile, steps = context.dataset.profile, context["policy.n_action_steps"]
    are_targets = len(profile.joints()) == len(profile.actions) and not any(each.wrap for each in profile.actions)
    paths = [torch.tensor(each.actions) for each in profile.trajectories if len(each.actions) >= steps > 1]
    if not are_targets or not paths or _has_continuity(context):
        return [], ""
    spreads = torch.cat(paths).std(0)
    speeds = torch.cat([speed((path / spreads).unfold(0, steps, 1).mT) for path in paths]).numpy()
    slow = np.quantile(speeds, SLOW_SHARE)
    if np.mean(speeds > PAUSED * slow) < 1 - MAX_PAUSED_SHARE:
        return [], ""
    chosen = [float(f"{slow * spread:.3g}") for spread in spreads.tolist()]
    return chosen, "the demonstrations never pause, so slower chunks are sped up, against stalls"


def _has_continuity(context: Context) -> bool:
    return bool(context["continuity.steps"] and context["continuity.columns"])


def _executed(context: Context) -> int:
    """Long enough for a chunk to merge into its plan."""
    if context.has_increments:
        return context.steps_in(INCREMENT_SECONDS)
    least, most = map(context.steps_in, EXECUTED_SECONDS)
    return min(max(context["continuity.steps"], least), most)


def _duration(context: Context, steps: int) -> str:
    if fps := context.dataset.source.fps:
        return f"{steps / fps:.2f} s at {fps:g} Hz"
    return f"for {context.dataset.profile.fps:g} Hz, as the data gives no rate; data.fps sets it"
