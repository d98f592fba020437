"""A policy in a control loop."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from diffpolicy.data.windows import PREVIOUS_ACTION, Observations
from diffpolicy.policy.chunking import stacked
from diffpolicy.policy.inputs import checked_chunk, checked_observations, modality_alerts
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.utils.errors import as_user_errors
from diffpolicy.utils.random import new_generator
from diffpolicy_client.alerts import Alert, AlertLog, Monitor
from diffpolicy_client.controller import ChunkRequest, Controller
from diffpolicy_client.inputs import checked_action
from diffpolicy_client.keys import named
from diffpolicy_client.origins import absolute
from diffpolicy_client.protocol import ACTION


class Planner(Protocol):
    """What an agent uses of a `Policy`."""

    spec: PolicySpec
    streamed_keys: list[str]

    @property
    def plan(self) -> Callable[..., list[np.ndarray]]: ...

    @property
    def stream(self) -> Callable[..., tuple[Observations, dict[str, Any]]]: ...


class Agent:
    """Takes one observation at a time, and plans a new chunk whenever the last one is used up."""

    def __init__(self, policy: Planner, seed: int | None = None, strict: bool = False) -> None:
        self._policy, self._seed = policy, seed
        self._monitor, self._alert_log = Monitor(policy.spec.metadata), AlertLog(strict)
        self.reset()

    def reset(self) -> None:
        """Start an episode: forget past frames and queued actions, and restart the noise from the seed."""
        self._generator = new_generator(self._seed)
        self._controller = Controller(self._policy.spec.metadata)
        self._camera_states: dict[str, Any] = {}
        self._monitor.reset()
        self.alerts: list[Alert] = []
        """What is wrong with the latest observation."""

    def act(self, observation: Mapping[str, Any]) -> np.ndarray:
        """{key: array} for one time step -> the action (A,).

        If the last action was changed before it was sent, as by a limit, give what was sent as `previous_action`.
        """
        policy, controller, streamed = self._policy, self._controller, None
        obs = checked_observations(observation, policy.spec, history=False)
        with as_user_errors():
            self.alerts = self._monitor.check({key: values.numpy() for key, values in obs.items()})
            self.alerts += modality_alerts(obs, policy.spec)
            self._alert_log.report(self.alerts)
            if policy.spec.takes_commands and (sent := observation.get(PREVIOUS_ACTION)) is not None:
                controller.last_command = checked_action(PREVIOUS_ACTION, sent, policy.spec.metadata)
        if frames := {key: obs.pop(key)[None, None] for key in policy.streamed_keys}:
            streamed, self._camera_states = policy.stream(frames, self._camera_states)
        controller.observe({key: values.numpy() for key, values in obs.items()})
        if controller.should_ask:
            history, request = (
                stacked([controller.history], policy.spec),
                ChunkRequest(policy.spec.policy.n_action_steps),
            )
            (chunk,) = policy.plan(history, [self._generator], [request], streamed=streamed)
            controller.receive(checked_chunk(chunk, policy.spec))
        return absolute(ACTION, controller.next_command(), policy.spec.metadata)

    def named(self, action: np.ndarray) -> dict[str, float]:
        """An action by the names that the dataset gave its columns."""
        with as_user_errors():
            return named(action, self._policy.spec.metadata)
