"""Draws one episode: what was recorded, and then what policies make of it."""

from collections.abc import Sequence

import numpy as np

from diffpolicy.data.outcomes import success_key
from diffpolicy.data.profile import read_trajectory
from diffpolicy.evaluation.attention import attention_pictures
from diffpolicy.evaluation.plans import plans_along
from diffpolicy.evaluation.video import pictures
from diffpolicy.inspection.recordings import Recordings
from diffpolicy.inspection.trials import INTERVENTION
from diffpolicy.policy import Policy
from diffpolicy.robot import RobotSpec
from diffpolicy.utils.console import progress
from diffpolicy.viewer.canvas import Canvas
from diffpolicy.viewer.similar import NEIGHBOURS, TrainingFrames
from diffpolicy_client.alerts import Monitor

LINES = "planned", "compared"
KEY = "White: recorded. Grey: measured.", "Orange: plans.", "Blue: the second policy's."


class EpisodeView:
    """With no policy, one, or a second to compare."""

    def __init__(self, canvas: Canvas, data: Recordings, episode: int, policies: Sequence[Policy]) -> None:
        self._canvas, self._data, self._episode, self._policies = canvas, data, episode, policies
        self._length = data.source.episode_lengths[episode]

    def lay_out(self, training: Recordings | None) -> None:
        images = {f"cameras/{n}": key for n, key in enumerate(self._data.cameras)}
        for line, policy in zip(LINES, self._policies, strict=False):
            title = "Attention" if line == LINES[0] else "Second policy's attention"
            images |= {f"attention/{line}/{n}": f"{title}: {key}" for n, key in enumerate(policy.spec.cameras)}
        texts, plots = {"notes": "Notes and alerts"}, {"events": "Events"}
        if training:
            for rank in range(NEIGHBOURS):
                images |= {
                    f"similar/{rank}/{n}": f"Similar {rank + 1}: {key}" for n, key in enumerate(training.cameras)
                }
            texts["neighbours"] = "Similar training frames"
        if self._policies:
            plots["error"] = "Plan error, % of range"
        self._canvas.lay_out(images, texts, plots, self._data.source.fps or self._data.profile.fps)

    def draw_recording(self, heading: str) -> None:
        canvas, data, source, episode = self._canvas, self._data, self._data.source, self._episode
        by_kind = {
            kind: {k: source.read(k, episode, 0, self._length) for k in data.obs_keys if source.keys[k].kind == kind}
            for kind in ("vector", "text")
        }
        canvas.actions("recorded", 0, self._actions())
        canvas.states(0, by_kind["vector"])
        for name, key in {"takeover": INTERVENTION, "success": success_key(source)}.items():
            if (flag := data.flag(key, episode)) is not None:
                canvas.line("events", name, 0, flag)
        monitor = Monitor(self._policies[0].spec.metadata if self._policies else {})
        cameras = {k: pictures(source, k, episode) for k in data.cameras if episode not in source.gaps.get(k, ())}
        has_alert, key = np.zeros(self._length), " ".join(KEY[: 1 + len(self._policies)])
        with progress(f"Reading episode {data.numbers[episode]}", self._length) as advance:
            for step in range(self._length):
                images = {camera: next(frames) for camera, frames in cameras.items()}
                for camera, image in images.items():
                    canvas.picture(f"cameras/{data.cameras.index(camera)}", step, image)
                now = {name: values[step] for name, values in by_kind["vector"].items()}
                alerts = [alert.message for alert in monitor.check(now | {k: np.asarray(v) for k, v in images.items()})]
                sentences = [str(values[step]) for values in by_kind["text"].values()]
                canvas.text("notes", step, "\n".join([*alerts, heading, *sentences, key]))
                has_alert[step] = bool(alerts)
                advance()
        if self._policies:
            canvas.line("events", "alert", 0, has_alert)

    def draw_plans(self, robot: RobotSpec) -> None:
        actions, periods = self._actions(), np.array([each.wrap.period if each.wrap else 0 for each in robot.columns])
        ranges = np.array([(each.high or 0) - (each.low or 0) for each in robot.columns]) + periods
        ranges = np.where(ranges > 0, ranges, np.ptp(actions, axis=0))
        for line, policy in zip(LINES, self._policies, strict=False):
            with progress(f"Planning along episode {self._data.numbers[self._episode]}", self._length) as advance:
                for step, obs, plans in plans_along(policy, self._data.source, self._episode):
                    self._canvas.actions(line, step, plans)
                    errors = plans - actions[step : step + len(plans), None]
                    errors -= periods * np.round(errors / np.where(periods > 0, periods, 1))
                    shares = np.abs(errors) / np.where(ranges > 0, ranges, np.inf)
                    self._canvas.line("error", line, step, 100 * shares.mean((1, 2)))
                    for number, image in enumerate(attention_pictures(policy, obs).values()):
                        self._canvas.picture(f"attention/{line}/{number}", step, image)
                    advance(len(plans))

    def draw_similar(self, frames: TrainingFrames) -> None:
        training = frames.recordings
        for step, neighbours in frames.nearest(self._data, self._episode):
            names = [f"{n}. episode {training.numbers[e]}, step {s}" for n, (e, s) in enumerate(neighbours, 1)]
            self._canvas.text("neighbours", step, "\n".join(names))
            for rank, (episode, frame) in enumerate(neighbours):
                for number, key in enumerate(training.cameras):
                    if episode not in training.source.gaps.get(key, ()):
                        (image,) = pictures(training.source, key, episode, frame, frame + 1)
                        self._canvas.picture(f"similar/{rank}/{number}", step, image)

    def _actions(self) -> np.ndarray:
        return read_trajectory(self._data.source, [], self._data.action_keys, self._episode).actions
