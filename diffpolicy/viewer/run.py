"""`view`: a Rerun recording for each episode, of what was recorded and then of what policies make of it."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from diffpolicy.data.dataset import Dataset
from diffpolicy.data.outcomes import success_key
from diffpolicy.data.profile import read_trajectory
from diffpolicy.data.source import EpisodeSource
from diffpolicy.data.split import positions_of
from diffpolicy.evaluation.plans import attention_pictures, observations, plans_along
from diffpolicy.evaluation.video import pictures
from diffpolicy.inspection.recordings import Recordings, holds_policy, open_alone, open_for_policy
from diffpolicy.inspection.trials import INTERVENTION
from diffpolicy.policy import Policy
from diffpolicy.policy.datasets import check_readable
from diffpolicy.policy.io.storage import find_policy, load_policy
from diffpolicy.policy.other_data import column_order
from diffpolicy.robot import RobotSpec
from diffpolicy.utils.console import log, progress
from diffpolicy.utils.errors import UserError, require
from diffpolicy.utils.text import episodes_named
from diffpolicy.viewer.canvas import Canvas
from diffpolicy.viewer.window import check_target, sent_to
from diffpolicy_client.alerts import Monitor
from diffpolicy_client.robot import Robot

SHOWN_EPISODES, SEARCHED_EPISODES = 3, 200
OUTCOMES = {True: "succeeded", False: "failed", None: ""}
LINES = "planned", "compared"
LEGEND = "White: recorded. Grey: measured.", "Orange: plans.", "Blue: the second policy's."
NEIGHBOURS = 2
MAX_EPISODES, MAX_FRAMES, MAX_CAMERA_FRAMES = 50, 20_000, 1_500  # of the training data, to find neighbours in
FRAMES_AT_ONCE = 32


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
    headings = [_heading(data, episode, folders, policies) for episode in episodes]
    with sent_to(output, [canvas.stream for canvas in canvases[::-1]]):  # the viewer shows the recording that came last
        for canvas, heading in zip(canvases[::-1], headings[::-1], strict=True):
            canvas.stream.send_recording_name(heading)
        _lay_out(canvases[0], data, policies, training)
        for canvas, episode, heading in zip(canvases, episodes, headings, strict=True):
            log.info(heading)
            _draw_recording(canvas, data, episode, policies, heading)
            _draw_plans(canvas, data, episode, policies, robot)
        if training:  # last, since it is slowest
            _draw_similar(zip(canvases, episodes, strict=True), data, policies[0], training, folders[0])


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
    outcome = OUTCOMES[data.succeeded(episode)] if has_outcomes else ""
    return ", ".join(filter(None, [f"Episode {data.numbers[episode]}", *dict.fromkeys(roles), outcome]))


def _training_data(folder: Path) -> Recordings | None:
    try:
        return open_for_policy(folder)
    except UserError as error:
        log.warning(f"No similar training frames are shown. {error}")
        return None


def _check_comparable(first: Policy, second: Policy, data: Recordings) -> None:
    check_readable(second.spec, Dataset(data.source, data.obs_keys, data.action_keys, [], []))
    ours, theirs = ((each.fps, list(column_order(each.spec).actions), each.spec.origins) for each in (first, second))
    require(ours == theirs, "The two policies differ in their rate or their action columns. View them one by one.")


def _lay_out(canvas: Canvas, data: Recordings, policies: Sequence[Policy], training: Recordings | None) -> None:
    images = {f"cameras/{n}": key for n, key in enumerate(data.cameras)}
    for line, title, policy in zip(LINES, ("Attention", "Second policy's attention"), policies, strict=False):
        images |= {f"attention/{line}/{n}": f"{title}: {key}" for n, key in enumerate(policy.spec.cameras)}
    texts, plots = {"notes": "Notes and alerts"}, {"events": "Events"}
    if training:
        for rank in range(NEIGHBOURS):
            images |= {f"similar/{rank}/{n}": f"Similar {rank + 1}: {key}" for n, key in enumerate(training.cameras)}
        texts["neighbours"] = "Similar training frames"
    if policies:
        plots["error"] = "Plan error, % of range"
    canvas.lay_out(images, texts, plots, data.source.fps or data.profile.fps)


def _draw_recording(canvas: Canvas, data: Recordings, episode: int, policies: Sequence[Policy], heading: str) -> None:
    source, length = data.source, data.source.episode_lengths[episode]
    vectors, texts = (
        {key: source.read(key, episode, 0, length) for key in data.obs_keys if source.keys[key].kind == kind}
        for kind in ("vector", "text")
    )
    canvas.actions("recorded", 0, read_trajectory(source, [], data.action_keys, episode).actions)
    canvas.states(0, vectors)
    for name, key in {"takeover": INTERVENTION, "success": success_key(source)}.items():
        if (flag := data.flag(key, episode)) is not None:
            canvas.line("events", name, 0, flag)
    monitor = Monitor(policies[0].spec.metadata if policies else {})
    cameras = {key: pictures(source, key, episode) for key in data.cameras_in(episode)}
    has_alert, legend = np.zeros(length), " ".join(LEGEND[: 1 + len(policies)])
    with progress(f"Reading episode {data.numbers[episode]}", length) as advance:
        for step in range(length):
            observation = {key: values[step] for key, values in vectors.items()}
            for key, frames in cameras.items():
                canvas.picture(f"cameras/{data.cameras.index(key)}", step, image := next(frames))
                observation[key] = np.asarray(image)
            alerts = [alert.message for alert in monitor.check(observation)]
            sentences = [str(values[step]) for values in texts.values()]
            canvas.text("notes", step, "\n".join([*alerts, heading, *sentences, legend]))
            has_alert[step] = bool(alerts)
            advance()
    if policies:
        canvas.line("events", "alert", 0, has_alert)


def _draw_plans(canvas: Canvas, data: Recordings, episode: int, policies: Sequence[Policy], robot: RobotSpec) -> None:
    actions = read_trajectory(data.source, [], data.action_keys, episode).actions
    ranges = [(each.high or 0) - (each.low or 0) + (each.wrap.period if each.wrap else 0) for each in robot.columns]
    scales = np.where(np.array(ranges) > 0, ranges, np.ptp(actions, axis=0))
    difference = Robot(robot.model_dump()).difference
    for line, policy in zip(LINES, policies, strict=False):
        with progress(f"Planning along episode {data.numbers[episode]}", len(actions)) as advance:
            for step, obs, plans in plans_along(policy, data.source, episode):
                canvas.actions(line, step, plans)
                errors = np.abs(difference(plans, actions[step : step + len(plans), None]))
                canvas.line("error", line, step, 100 * (errors / np.where(scales > 0, scales, np.inf)).mean((1, 2)))
                for number, image in enumerate(attention_pictures(policy, obs).values()):
                    canvas.picture(f"attention/{line}/{number}", step, image)
                advance(len(plans))


@torch.inference_mode()
def _draw_similar(
    shown: Iterable[tuple[Canvas, int]], data: Recordings, policy: Policy, training: Recordings, folder: Path
) -> None:
    """Wherever the policy plans, the training frames that are nearest by what its denoiser is given, one an episode."""

    def encode(source: EpisodeSource, episode: int, stride: int) -> Tensor:
        steps = range(0, source.episode_lengths[episode], stride)
        batches = observations(policy, source, episode, steps, FRAMES_AT_ONCE)
        return torch.cat([policy.encode_obs(policy.preprocessor.prepare(obs)).cond.cpu() for obs in batches])

    known, encoded = training.trained_on(folder, MAX_EPISODES), {}
    most = MAX_CAMERA_FRAMES if policy.spec.cameras else MAX_FRAMES
    stride = 1 + sum(training.source.episode_lengths[episode] for episode in known) // most
    with progress("Encoding training frames", len(known)) as advance:
        for episode in known:
            encoded[episode] = encode(training.source, episode, stride)
            advance()
    for canvas, episode in shown:
        others = [other for other in known if other != episode or data is not training]
        for number, query in enumerate(encode(data.source, episode, policy.n_action_steps)):
            best = {other: (encoded[other] - query).norm(dim=1).min(0) for other in others}
            step, names = number * policy.n_action_steps, []
            for rank, other in enumerate(sorted(best, key=lambda other: float(best[other].values))[:NEIGHBOURS]):
                frame = stride * int(best[other].indices)
                names.append(f"{rank + 1}. episode {training.numbers[other]}, step {frame}")
                for key in training.cameras_in(other):
                    (image,) = pictures(training.source, key, other, frame, frame + 1)
                    canvas.picture(f"similar/{rank}/{training.cameras.index(key)}", step, image)
            canvas.text("neighbours", step, "\n".join(names))
