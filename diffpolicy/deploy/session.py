"""One robot's dealings with a policy: requests in, replies out, over a network or within the process."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from diffpolicy.data.io.recorder import Recorder, Recording, Step
from diffpolicy.data.windows import PREVIOUS_ACTION, Observations
from diffpolicy.deploy.openpi import SilentClient, SkippedSteps
from diffpolicy.deploy.requests import RequestReader, read_reset
from diffpolicy.policy import Policy
from diffpolicy.policy.chunking import stacked
from diffpolicy.policy.collecting import AS_IT_IS, Collector
from diffpolicy.policy.inputs import checked_chunk, modality_alerts
from diffpolicy.policy.metadata import encodes_history
from diffpolicy.utils.errors import as_user_errors, require
from diffpolicy.utils.random import new_generator
from diffpolicy_client import ChunkAgent, Limits, protocol
from diffpolicy_client.alerts import Alert, Monitor
from diffpolicy_client.controller import ChunkRequest, Controller, Join
from diffpolicy_client.origins import absolute

HistoryMode = Literal["requests", "repeat"]
HISTORY_NOTES = {
    "requests": "A single observation joins those of this connection's earlier requests, and the first is repeated "
    "to fill the history. So a client that sends one observation per chunk shows the policy frames a chunk apart, "
    "where training had them one step apart.",
    "repeat": "A single observation is repeated to fill the history, as if the robot stood still. So a client that "
    "sends one observation per chunk shows the policy no motion.",
}
SKIPS = "The observations seem to be several steps apart, as if the client sent one for each chunk."
SKIPS_HISTORY = Alert(
    "history",
    "",
    f"{SKIPS} This policy learnt from consecutive steps, and will act badly. Send whole histories, or train with "
    "policy.n_obs_steps=1.",
)
SKIPS_RECORDING = Alert("history", "", f"{SKIPS} The recording lacks the steps between, so do not train on it.")


class Session:
    """Keeps a history and a stream of noise. A malformed request raises `UserError` and changes neither."""

    def __init__(
        self,
        policy: Policy,
        seed: int | None,
        limits: Limits | None = None,
        history: HistoryMode = "requests",
        strict: bool = False,
        rename: Mapping[str, str] | None = None,
        recorder: Recorder | None = None,
        collector: Collector = AS_IT_IS,
    ) -> None:
        self._policy, self._seed, self._limits, self._history_mode = policy, seed, limits or Limits(), history
        self._strict, self._recorder, self._collector, spec = strict, recorder, collector, policy.spec
        with as_user_errors():
            self._limits.check(spec.action_dim)
        self._reader = RequestReader(policy, rename or {})
        self.metadata: dict[str, Any] = {
            "format_version": protocol.FORMAT_VERSION,
            **spec.metadata,
            "frame_sizes": self._reader.frame_sizes,
            "encodes_history": encodes_history(spec),
            PREVIOUS_ACTION: spec.takes_commands,
            "history": f"{HISTORY_NOTES[history]} For the policy as trained, send each key as (n_obs_steps, ...), "
            "from consecutive steps, oldest first.",
            "limits": self._limits.describe(),
            "seed": seed,
            "strict": strict,
            "records": recorder is not None,
            "controls": protocol.CONTROLS,
        }
        self._limits = self._limits.relative_to(spec.metadata)
        self._monitor, self._silent_client = Monitor(spec.metadata), SilentClient(spec.metadata)
        self._recording = recorder and Recording(recorder)
        self.on_chunk: Callable[[dict[str, Any]], None] | None = None
        """Is told of each observation, with its actions and alerts, before the reply is sent. So it must not wait."""
        self._controller: Controller
        self._reply: np.ndarray
        self._reset(seed)

    def infer(self, request: Mapping[str, Any]) -> dict[str, Any]:
        reset, seed = read_reset(request, self._seed)
        rest = request.keys() - {protocol.RESET, protocol.SEED}
        if protocol.RECORD in rest or (rest <= set(protocol.MARKS) and (reset or rest)):
            self._without_observations(request, reset, seed)
            return {protocol.ALERTS: lost} if (lost := self._recording_alerts()) else {}
        reader = self._reader
        observations, chunk_request = reader.observations(request), reader.chunk(request)
        marks = reader.marks(request) if self._recorder else {}
        last_command = reader.last_command(request)

        if reset:
            self._reset(seed)
        is_agent, newest = request.get(protocol.AGENT) is True, observations[-1]
        alerts = [] if is_agent else self._check(newest, is_single=len(observations) == 1)
        alerts += modality_alerts(newest, self._policy.spec)
        require(not (alerts and self._strict), " ".join(alert.message for alert in alerts))
        # An agent has a controller of its own, unless it asks to go on from its `previous_action`.
        joins = not is_agent or (self._policy.spec.takes_commands and PREVIOUS_ACTION in request)
        actions = self._act(observations, chunk_request, last_command, joins)
        if self._recording and not is_agent:
            self._record([reader.recorded(request, newest) | marks | {protocol.ACTION: actions[0]}])
        if self.on_chunk:
            arrays = {key: values.numpy() for key, values in newest.items()}
            self.on_chunk({"observation": arrays, "actions": actions, "alerts": [list(alert) for alert in alerts]})
        actions = actions if is_agent else absolute(protocol.ACTION, actions, self.metadata)
        return {"actions": actions, protocol.ALERTS: [alert._asdict() for alert in alerts] + self._recording_alerts()}

    def end_episode(self) -> None:
        if self._recording:
            self._recording.end()

    def _record(self, steps: list[Step]) -> None:
        if self._recording:
            steps = [{key: absolute(key, values, self.metadata) for key, values in step.items()} for step in steps]
            self._recording.extend([step | self._flags for step in steps])

    def _recording_alerts(self) -> list[dict[str, str]]:
        """Never a refusal, since a full disk is no reason to stop the robot in mid-motion."""
        failure = self._recorder and self._recorder.failure
        return [Alert("recording", "", f"On the server: {failure}")._asdict()] if failure else []

    def _act(
        self, observations: list[Observations], request: ChunkRequest, last_command: np.ndarray | None, joins: bool
    ) -> np.ndarray:
        """The planned chunk, or if it `joins`, commands that are ready to be sent. Both keep to the server's limits."""
        spec, is_lost = self._policy.spec, False
        steps = [{key: values.numpy() for key, values in each.items()} for each in observations]
        limited_from = self._reply[-1] if last_command is None else last_command
        if joins and last_command is None and self._controller.chunk_starts and self._silent_client.joints:
            count = self._silent_client.count_run(self._reply, steps[-1])
            last_command, is_lost = self._reply[count - 1] if count else None, not count
        if is_lost or self._history_mode == "repeat":
            self._controller = Controller(self.metadata)
        controller = self._controller
        for step in steps:
            controller.observe(step)
        history = stacked([controller.history], spec)
        (actions,) = self._policy.plan(history, [self._generator], [request], nudges=[self._nudge])
        checked_chunk(actions, spec)
        if joins:
            committed = actions[:0] if request.committed is None else request.committed[: request.latency]
            last_command = committed[-1] if len(committed) else last_command
            controller.last_command = np.full(spec.action_dim, np.nan) if last_command is None else last_command
            actions = np.concatenate([committed, controller.commands(actions[len(committed) :])])[: len(actions)]
        for number, action in enumerate(actions):
            actions[number] = limited_from = self._limits.hold(action, limited_from)
        self._reply = actions.copy()
        return actions

    def _reset(self, seed: int | None) -> None:
        self.end_episode()
        self._generator = new_generator(None if self._collector.is_candidate else seed)  # trials must differ
        self._controller, trial = Controller(self.metadata), self._generator.initial_seed()
        self._nudge, self._flags = self._collector.nudge(trial), self._collector.flags(trial)
        self._reply = np.full((1, self._policy.spec.action_dim), np.nan, np.float32)
        self._skipped_steps = SkippedSteps(self._policy.spec)
        self._monitor.reset()

    def _without_observations(self, request: Mapping[str, Any], reset: bool, seed: int | None) -> None:
        """Marks are for the last step so far, and steps to record come after any reset."""
        marks, steps = self._reader.marks(request), self._reader.steps_to_record(request)
        require(self._recorder or not steps, f"'{protocol.RECORD}' needs a server that was started with --record.")
        if self._recording:
            self._recording.mark(marks)
        if reset:
            self._reset(seed)
        self._record(steps)
        if request.get(protocol.END) is True:
            self.end_episode()

    def _check(self, observation: Observations, is_single: bool) -> list[Alert]:
        arrays = {key: values.numpy() for key, values in observation.items()}
        skips = self._skipped_steps.check(arrays)
        # How many were skipped is not known, and too few only delays an alert.
        alerts = self._monitor.check(arrays, steps=max(1, self._policy.n_action_steps // 2) if skips else 1)
        if skips and is_single and self._history_mode == "requests" and self.metadata["encodes_history"]:
            return [*alerts, SKIPS_HISTORY]
        return [*alerts, SKIPS_RECORDING] if skips and self._recorder else alerts


class RealTimeAgent(ChunkAgent):
    """`Client.real_time_agent` with no server between. The policy runs in a thread of its own."""

    def __init__(
        self,
        policy: Policy,
        seed: int | None = None,
        latency: int | None = None,
        join: Join = "rtc",
        limits: Limits | None = None,
        strict: bool = False,
    ) -> None:
        with as_user_errors():
            super().__init__(Session(policy, seed, limits, strict=strict), seed, latency, join)

    def act(self, observation: Mapping[str, ArrayLike]) -> np.ndarray:
        on_cpu = {key: v.detach().cpu() if isinstance(v, Tensor) else v for key, v in observation.items()}
        with as_user_errors():
            return super().act(on_cpu)
