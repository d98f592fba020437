"""How far a policy looks back and plans ahead, from the frame rate."""

from diffpolicy.recipe.context import Choice, Context
from diffpolicy.registry import AUTO

PLANNED_SECONDS = 1.0
MIN_HORIZON, MAX_HORIZON = 16, 64


def n_obs_steps(context: Context) -> Choice:
    if context["continuity.steps"] and context["continuity.columns"]:
        return 3, "three commands give a velocity and its change"
    return 2, ""


def horizon(context: Context) -> Choice:
    past, executed = context["policy.n_obs_steps"] - 1, context["policy.n_action_steps"]
    steps = min(max(past + context.steps_in(PLANNED_SECONDS), MIN_HORIZON), MAX_HORIZON)
    steps = max(steps, past + (1 if executed == AUTO else executed))
    return steps + steps % 2, _duration(context, steps + steps % 2)


def n_action_steps(context: Context) -> Choice:
    planned = context["policy.horizon"] - context["policy.n_obs_steps"] + 1
    # Continuity needs time to reach the plan, and errors in increments add up until the next look.
    seconds = 0.66 if context["continuity.steps"] else 0.3 if context.has_increments else 0.5
    steps = max(1, min(context.steps_in(seconds), 2 * planned // 3))
    return steps, _duration(context, steps)


def _duration(context: Context, steps: int) -> str:
    if fps := context.dataset.source.fps:
        return f"{steps / fps:.2f} s at {fps:g} Hz"
    return f"for {context.dataset.profile.fps:g} Hz, as the data gives no rate; data.fps sets it"
