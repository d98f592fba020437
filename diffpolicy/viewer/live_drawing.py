"""The process that draws a live view, from the messages that `LiveView` writes to its standard input."""

import json
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import rerun.blueprint as rrb
from PIL import Image

from diffpolicy.viewer.canvas import TIMELINE, Canvas
from diffpolicy.viewer.live import LENGTH_BYTES
from diffpolicy_client.alerts import Monitor
from diffpolicy_client.wire import unpack

SECONDS_SHOWN, ASSUMED_FPS = 15, 10


def main() -> None:
    messages = _read()
    setup = next(messages)
    about = json.loads(setup["about"])
    canvas, fps = Canvas("diffpolicy serve", about["robot"]["columns"]), about["fps"] or ASSUMED_FPS
    if "file" in setup:
        canvas.stream.save(setup["file"])
    else:
        canvas.stream.connect_grpc(setup["address"])
    cameras = [key for key, each in about["observations"].items() if each["kind"] == "image"]
    boundary = rrb.TimeRangeBoundary.cursor_relative
    recent = rrb.VisibleTimeRange(TIMELINE, start=boundary(seq=-round(SECONDS_SHOWN * fps)), end=boundary(seq=0))
    titles = {f"cameras/{n}": key for n, key in enumerate(cameras)}
    canvas.lay_out(titles, {"notes": "Alerts"}, {"events": "Events"}, fps, time_ranges=recent)
    monitor, started, last, last_step = Monitor(about), None, None, -1
    for message in messages:
        if last and message["robot"] != last["robot"]:
            if message["time"] - last["time"] < 2 * about["max_action_steps"] / fps:
                continue  # of several robots, one is followed until it falls silent
            monitor.reset()
        started = started or message["time"]
        if (step := round((message["time"] - started) * fps)) == last_step:
            continue
        if last:  # only now is it known how much of that chunk was used
            canvas.actions("planned", last_step, last["actions"][: step - last_step])
        observation = message["observation"]
        canvas.states(step, {key: values[None] for key, values in observation.items()})
        for number, frame in enumerate(observation[key] for key in cameras):
            image = Image.fromarray(frame[..., 0] if frame.shape[2] == 1 else frame[..., :3])
            canvas.picture(f"cameras/{number}", step, image)
        # An agent checks its observations itself, so the server has no alerts of theirs.
        own = monitor.check(observation, min(step - last_step, about["max_action_steps"]))
        alerts = {(kind, key): text for kind, key, text in [*own, *message["alerts"]]}
        canvas.text("notes", step, "\n".join(alerts.values()) or "None")
        canvas.line("events", "alert", step, np.array([bool(alerts)]))
        last, last_step = message, step
    if last:
        canvas.actions("planned", last_step, last["actions"])
    canvas.stream.disconnect()


def _read() -> Iterator[dict[str, Any]]:
    while length := int.from_bytes(sys.stdin.buffer.read(LENGTH_BYTES)):
        yield unpack(sys.stdin.buffer.read(length))


if __name__ == "__main__":
    main()
