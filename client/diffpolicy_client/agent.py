"""A control loop's view of a policy that answers in chunks, here or across a network."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Protocol

import numpy as np

from diffpolicy_client import protocol
from diffpolicy_client.alerts import INSTRUCTION, Alert, AlertLog, Monitor, RateMonitor
from diffpolicy_client.controller import Controller, Join
from diffpolicy_client.inputs import checked_action, copied, missing_reading, shrunk, stacked
from diffpolicy_client.keys import named
from diffpolicy_client.limits import Limits
from diffpolicy_client.origins import absolute, relative
from diffpolicy_client.step_log import StepLog


class Planner(Protocol):
    metadata: dict[str, Any]

    def infer(self, request: Mapping[str, Any]) -> dict[str, Any]: ...


class ChunkAgent:
    """Takes one observation at a time, and has the next chunk computed in a thread while the current one runs.

    With `latency=None` a chunk takes over as soon as it arrives. With a number it does so exactly that many steps
    after it was asked for, which makes an episode repeatable. `act` waits for a chunk only when it has to.
    """

    def __init__(self, planner: Planner, seed: int | None, latency: int | None, join: Join) -> None:
        self.metadata = about = planner.metadata
        if about.get("format_version") != protocol.FORMAT_VERSION or "robot" not in about:
            raise ValueError("An agent needs `diffpolicy serve` of this client's version. For other servers use infer.")
        self._planner, self._seed, self._latency, self._join = planner, seed, latency, join
        self._limits = Limits(**about["limits"]).relative_to(about)
        self._monitor, self._alert_log = Monitor(about), AlertLog(about.get("strict", False))
        self._server_alerts: list[Alert] = []
        self._server_log = AlertLog()  # a strict server makes its own refusals
        self._worker = ThreadPoolExecutor(1, "diffpolicy-agent")
        self._step_log = StepLog(about, self._submit)
        self._reply: Future[dict[str, Any]] | None = None
        self.reset()

    def reset(self, seed: int | None = None, last_action: Any = None) -> None:
        """Start an episode: forget past frames and queued actions, and restart the noise.

        `seed` replaces the agent's own for this episode. `last_action` is the command that the robot already has;
        without it, the first action is limited from the observed joints.
        """
        if self._reply:
            wait([self._reply])
        self._step_log.finish()
        self._controller = Controller(self.metadata, self._latency, self._join, self._limits)
        self._reply, self._was_paused = None, False
        if last_action is not None:
            self._controller.last_command[:] = relative(protocol.ACTION, last_action, self.metadata)
        self._reset_fields = {protocol.RESET: True, protocol.SEED: self._seed if seed is None else seed}
        self._monitor.reset()
        self._rate = RateMonitor(self.metadata.get("fps") if self._latency is None else None)
        self._own_alerts: list[Alert] = []
        self._instruction_alerts: list[Alert] = []
        self.pauses = 0
        """How often in this episode, after its first step, `act` has had to wait for the policy."""

    @property
    def alerts(self) -> list[Alert]:
        """What is wrong with the latest observation."""
        return self._own_alerts + self._instruction_alerts + self._server_alerts

    def act(self, observation: Mapping[str, Any]) -> np.ndarray:
        """{key: array} for one time step -> the action (A,). Once a request has failed, it raises until `reset`.

        If the last action was changed before it was sent, as by a limit, give what was sent as `previous_action`.
        """
        observed = self._observe(observation, is_awaited=not self._controller.chunk_starts and not self._reply)
        self._take_reply()
        if self._controller.should_ask:
            self._reply = self._ask()
            self._step_log.send()  # behind the request, so that it does not delay the chunk
            self._take_reply()
        action = self._controller.next_command()
        self._step_log.add(observed, action, observation)
        return absolute(protocol.ACTION, action.copy(), self.metadata)

    def intervene(self, observation: Mapping[str, Any], action: Any) -> None:
        """In place of `act`, at each step for which a person gives the action. The policy then goes on from there."""
        command = checked_action("action", action, self.metadata)
        if np.isnan(command).any():
            raise ValueError("'action' holds a NaN.")
        observed = self._observe(observation, is_awaited=False)
        self.drop_plan()
        self._controller.last_command, self._was_paused = command, False
        self._step_log.add(observed, command, {**observation, protocol.INTERVENTION: True})

    def end_episode(self, success: bool | None = None) -> None:
        """`reset`, once a server that records has been given the episode's last steps and its outcome."""
        self._step_log.finish(success)
        self.reset()

    def drop_plan(self) -> None:
        """Forget the queued actions, so that the next `act` waits for new ones."""
        self._controller.drop_plan()
        self._reply, self._was_paused = None, True

    def named(self, action: np.ndarray) -> dict[str, float]:
        """An action by the names that the dataset gave its columns."""
        return named(action, self.metadata)

    def _observe(self, observation: Mapping[str, Any], is_awaited: bool) -> dict[str, Any]:
        """An observation that `is_awaited` goes to the policy at once, which refuses a missing reading itself."""
        observed, command = copied(observation, self.metadata), observation.get(protocol.PREVIOUS_ACTION)
        if command is not None and self.metadata.get(protocol.PREVIOUS_ACTION):
            command = checked_action(protocol.PREVIOUS_ACTION, command, self.metadata)
        else:
            command = None
        if not (fault := missing_reading(observed, self.metadata)):
            self._own_alerts = self._monitor.check(observed) + self._rate.check()
            self._alert_log.report(self._own_alerts)
        elif not is_awaited:
            raise ValueError(fault)
        self._controller.observe(observed)
        if self._was_paused:
            self._controller.forget_stale_command()
            self._was_paused = False
        if command is not None:
            self._controller.last_command = command
            self._step_log.correct(command)
        return observed

    def _take_reply(self) -> None:
        if self._reply is None:
            return
        arrived = self._reply.done()
        if self._controller.must_receive or (arrived and (self._latency is None or self._reply.exception())):
            actions = self._reply.result()["actions"]
            self.pauses += bool(self._controller.chunk_starts) and not arrived
            self._controller.receive(actions, waited=not arrived)
            self._reply = None

    def _ask(self) -> Future[dict[str, Any]]:
        history, chunk, last = self._controller.history, self._controller.ask(), self._controller.last_command
        fields = {
            protocol.AGENT: True,
            protocol.STEPS: chunk.steps,
            protocol.COMMITTED: chunk.committed,
            protocol.LATENCY: chunk.latency,
            protocol.LAST_ACTION: None if np.isnan(last).any() else last.copy(),
        }
        return self._submit(lambda: stacked([shrunk(each, self.metadata) for each in history]) | fields)

    def _submit(self, build: Callable[[], dict[str, Any]]) -> Future[dict[str, Any]]:
        """The request is built in the thread too, since shrinking frames takes a while."""
        reset, self._reset_fields = self._reset_fields, {}
        return self._worker.submit(lambda: self._infer(build() | reset))

    def _infer(self, request: dict[str, Any]) -> dict[str, Any]:
        reply = self._planner.infer(request)
        alerts = [Alert(**alert) for alert in reply.get(protocol.ALERTS, ())]
        self._server_log.report(alerts)
        self._server_alerts = [alert for alert in alerts if alert.kind != INSTRUCTION]
        if "actions" in reply:  # steps to record are not checked
            self._instruction_alerts = [alert for alert in alerts if alert.kind == INSTRUCTION]
        return reply
