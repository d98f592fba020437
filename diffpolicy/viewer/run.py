"""`view`: a Rerun recording for each episode. What is quick to draw is sent first."""

from collections.abc import Sequence
from pathlib import Path

from diffpolicy.data.dataset import Dataset
from diffpolicy.data.split import positions_of
from diffpolicy.inspection.recordings import Recordings, holds_policy, open_alone, open_for_policy
from diffpolicy.policy import Policy
from diffpolicy.policy.datasets import check_readable
from diffpolicy.policy.io.storage import find_policy, load_policy
from diffpolicy.policy.other_data import column_order
from diffpolicy.utils.console import log
from diffpolicy.utils.errors import UserError, require
from diffpolicy.utils.text import episodes_named
from diffpolicy.viewer import similar
from diffpolicy.viewer.canvas import Canvas
from diffpolicy.viewer.episode import EpisodeView
from diffpolicy.viewer.window import check_target, sent_to

SHOWN_EPISODES, SEARCHED_EPISODES = 3, 200
OUTCOMES = {True: "succeeded", False: "failed", None: ""}


def view(
    path: str | Path,
    other_data: str | Path | None,
    numbers: Sequence[int] | None,
    compare: str | Path | None,
    output: Path | None,
    device: str,
) -> None:
    check_target(output, "--output")
    has_policy = other_data or compare or holds_policy(path)
    folders = [find_policy(each) for each in (path, compare) if each and has_policy]
    policies = [load_policy(folder, device) for folder in folders]
    data = open_for_policy(folders[0], other_data) if policies else open_alone(path)
    if compare:
        _check_comparable(policies[0], policies[1], data)
    episodes = _choose(data, numbers)
    training = (_training_data(folders[0]) if other_data else data) if policies else None
    robot = (policies and policies[0].spec.robot) or data.profile.robot
    canvases = [Canvas(f"diffpolicy {Path(path).resolve().name}", robot.model_dump()["columns"]) for _ in episodes]
    views = [EpisodeView(canvas, data, episode, policies) for canvas, episode in zip(canvases, episodes, strict=True)]
    headings = [_heading(data, episode, folders, policies) for episode in episodes]
    with sent_to(output, [canvas.stream for canvas in canvases[::-1]]):  # the viewer shows the recording that came last
        for canvas, heading in zip(canvases[::-1], headings[::-1], strict=True):
            canvas.stream.send_recording_name(heading)
        views[0].lay_out(training)
        for each, heading in zip(views, headings, strict=True):
            log.info(heading)
            each.draw_recording(heading)
            each.draw_plans(robot)
        if training:
            known = training.trained_on(folders[0], similar.MAX_EPISODES)
            frames = similar.TrainingFrames(policies[0], training, known)
            for each in views:
                each.draw_similar(frames)


def _choose(data: Recordings, numbers: Sequence[int] | None) -> list[int]:
    """By default, the held-out episodes, or those that failed."""
    if not numbers:
        held_out = [episode for episode in data.episodes if data.numbers[episode] in data.held_out]
        by_outcome = sorted(held_out or data.episodes[:SEARCHED_EPISODES], key=lambda e: data.succeeded(e) is not False)
        return by_outcome[:SHOWN_EPISODES]
    episodes = positions_of(data.numbers, numbers, "--episodes")
    damaged = [data.numbers[episode] for episode in episodes if episode not in data.episodes]
    require(not damaged, f"Cannot read all of {episodes_named(damaged)}. `diffpolicy inspect` says why.")
    return episodes


def _heading(data: Recordings, episode: int, folders: Sequence[Path], policies: Sequence[Policy]) -> str:
    roles = [data.role(episode, folder, policy.spec.vectors) for folder, policy in zip(folders, policies, strict=True)]
    if len(set(roles)) > 1 and roles[1]:
        roles[1] += " by the second policy"
    # Some datasets of demonstrations have a success flag that nobody filled in.
    has_outcomes = data.source.format == "rollouts" or any(map(data.succeeded, data.episodes[:SEARCHED_EPISODES]))
    facts = [
        f"Episode {data.numbers[episode]}",
        *dict.fromkeys(roles),
        OUTCOMES[data.succeeded(episode)] * has_outcomes,
    ]
    return ", ".join(filter(None, facts))


def _training_data(folder: Path) -> Recordings | None:
    try:
        return open_for_policy(folder)
    except UserError as error:
        log.warning(f"No similar training frames are shown. {error}")
        return None


def _check_comparable(first: Policy, second: Policy, data: Recordings) -> None:
    check_readable(second.spec, Dataset(data.source, data.obs_keys, data.action_keys, [], []))
    ours, theirs = (
        (policy.fps, list((order := column_order(policy.spec)).actions), order.origins) for policy in (first, second)
    )
    require(ours == theirs, "The two policies differ in their rate or their action columns. View them one by one.")
