"""What is suspicious in how the actions relate to the state. Axes: N frames, S state, A action."""

from collections.abc import Iterator

import numpy as np

from diffpolicy.data.profile import Profile
from diffpolicy.robot.detection import Trajectory
from diffpolicy.utils.text import number

COMPARED_ROWS = 20  # of each episode
MIN_OFFSET = 0.05  # of the range of the joint, and of the median joint
ALWAYS = 0.05, 0.95  # quantiles
MAX_SCATTER = 0.5  # of the offset; gravity's sag varies more with the pose


def check_actions(profile: Profile) -> Iterator[str]:
    paths = [each for each in profile.trajectories if len(each.actions) > 2]
    if paths and profile.state_columns:
        yield from _made_from_the_state(paths)
        yield from _offsets(profile, paths)


def _made_from_the_state(paths: list[Trajectory]) -> Iterator[str]:
    rows = [np.linspace(0, len(each.actions) - 2, COMPARED_ROWS).astype(int) for each in paths]
    actions_NA, now_NS, next_NS = (
        np.concatenate([each[part][own + ahead] for each, own in zip(paths, rows, strict=True)])
        for part, ahead in ((1, 0), (0, 0), (0, 1))
    )
    moving = [column for column in actions_NA.T if np.ptp(column)]
    rounding_S = 1e-6 * np.abs(now_NS).max(0)
    for name, candidates_NS in (("the next state", next_NS), ("the step to the next state", next_NS - now_NS)):
        if moving and all((np.abs(candidates_NS - each[:, None]) <= rounding_S).all(0).any() for each in moving):
            yield (
                f"Every action is exactly {name}. Such actions carry no grip force, since a gripper is told only to "
                "be where the object stopped it, and the robot may move slowly. If you can, record the commands."
            )
            return


def _offsets(profile: Profile, paths: list[Trajectory]) -> Iterator[str]:
    """A joint whose target is always to one side of it, by about the same amount, while others reach theirs."""
    spans, errors = np.ptp(np.concatenate([each.actions for each in paths]), axis=0), {}
    for action, state in profile.driven("position").items():
        column = profile.robot.columns[action]
        if abs(column.gain - 1) < 0.1 and not column.wrap and not column.state_wrap:
            pairs = [(each.actions[:, action], each.states[column.lag :, state]) for each in paths]
            errors[action] = np.concatenate([targets[: len(reached)] - reached for targets, reached in pairs])
    offsets = {}
    for action, error in errors.items():
        low, offset, high = np.quantile(error, [ALWAYS[0], 0.5, ALWAYS[1]])
        is_large = abs(offset) > MIN_OFFSET * max(spans[action], np.median(spans[list(errors)]))
        if is_large and max(high - offset, offset - low) < MAX_SCATTER * abs(offset):
            offsets[action] = offset
    for action, offset in offsets.items() if 2 * len(offsets) <= len(errors) else ():
        yield (
            f"The action {profile.robot.columns[action].name} is always about {number(abs(offset))} "
            f"{'above' if offset > 0 else 'below'} its state, which is likely a calibration fault. The policy learns "
            "the offset, so calibrate and record again, or run it with the calibration that it was recorded with."
        )
