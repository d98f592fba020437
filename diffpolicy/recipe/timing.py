"""How far a policy looks back and plans ahead, from the frame rate."""

import math

from diffpolicy.recipe.context import Choice, Context
from diffpolicy.registry import AUTO

EXECUTED_SECONDS = 0.5, 0.8  # of position targets
INCREMENT_SECONDS = 0.3  # their errors add up until the next look
PLANNED_SHARE = 1.5  # of the executed steps; the rest covers latency
MIN_HORIZON, MAX_HORIZON = 16, 64


def n_obs_steps(context: Context) -> Choice:
    if context["continuity.steps"] and context["continuity.columns"]:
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
