"""How far a policy looks back and plans ahead, and how its chunks join. Durations are counted in waypoints."""

import math

from diffpolicy.recipe.context import Choice, Context
from diffpolicy.recipe.spacing import reversal_share
from diffpolicy.registry import AUTO

HORIZON = 16
EXECUTED = 5  # longer chunks are less precise, and shorter ones linger where the demonstrations slow down
EXECUTED_IF_DENSE = 8  # their targets are absolute, and linger more
EXECUTED_IF_REACTIVE, MAX_REACTIVE_SECONDS = 4, 0.4
PLANNED_SHARE = 1.5  # of the executed steps; the rest covers latency
AMBIGUOUS = 0.075  # a share of the frames
FAR_WEIGHT = 0.05
JOINED, SMOOTHED = 4, 0.8


def waypoint_stride(context: Context) -> Choice:
    """A horizon or a history that the user gave is counted in steps."""
    if context["policy.horizon"] != AUTO or context["policy.n_obs_steps"] not in (AUTO, 1) or context["image.history"]:
        return 1, ""
    stride = context.dataset.profile.stride
    return stride, "the network plans at a rate that suits the motion, and the steps between are interpolated" * (
        stride > 1
    )


def n_obs_steps(context: Context) -> Choice:
    """A policy that sees its velocity learns to coast on it, so it gets a history only where it needs one."""
    stride, asked = context["policy.waypoint_stride"], context["policy.encoded_steps"] or context["image.history"]
    if asked:
        return 1 + (max(asked, context["image.history"] or 1) - 1) * stride, ""
    if (
        context["policy.horizon"] == AUTO
        and not context.has_increments
        and reversal_share(context.dataset.profile) < AMBIGUOUS
    ):
        return 1, "the newest observation tells which way the robot is going"
    return 1 + stride, ""


def horizon(context: Context) -> Choice:
    stride, executed = context["policy.waypoint_stride"], context["policy.n_action_steps"]
    past = (context["policy.n_obs_steps"] - 1) // stride
    waypoints = max(HORIZON, past + math.ceil(PLANNED_SHARE * (EXECUTED if executed == AUTO else executed / stride)))
    return waypoints + waypoints % 2, ""


def n_action_steps(context: Context) -> Choice:
    stride, fps = context["policy.waypoint_stride"], context.dataset.source.fps
    robot, waypoints = context.dataset.profile.robot, EXECUTED_IF_DENSE if context.is_dense else EXECUTED
    # The errors of what may be velocities add up until the next plan.
    if context.has_cues or robot.of_kind("increment", "velocity") or not robot.of_kind("position"):
        waypoints = min(EXECUTED_IF_REACTIVE, round(MAX_REACTIVE_SECONDS * fps / stride) if fps else HORIZON)
    planned = context["policy.horizon"] - (context["policy.n_obs_steps"] - 1) // stride - context["policy.action_delay"]
    steps = stride * max(1, min(waypoints, int(planned / PLANNED_SHARE)))
    return steps, f"{steps / fps:.2f} s at {fps:g} Hz" if fps else "the data gives no rate; data.fps sets it"


def far_weight(context: Context) -> Choice:
    """Position targets keep equal weights: their first waypoints say little more than where the robot already is."""
    is_short = context["policy.n_action_steps"] <= EXECUTED_IF_REACTIVE * context["policy.waypoint_stride"]
    if context.has_increments and is_short:
        return FAR_WEIGHT, "far increments are uncertain and seldom run, so they count less"
    return 1.0, ""


def join_steps(context: Context) -> Choice:
    return JOINED * context["policy.waypoint_stride"] * _is_interpolated(context), ""


def smoothing(context: Context) -> Choice:
    return round(SMOOTHED * context["policy.waypoint_stride"] * _is_interpolated(context), 1), ""


def _is_interpolated(context: Context) -> bool:
    return bool(context.dataset.profile.robot.of_kind("position")) and context["policy.waypoint_stride"] > 1
