"""One robot's dealings with a policy: requests in, replies out, whatever carries them."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, Literal

import numpy as np

from diffpolicy.data.windows import PREVIOUS_ACTION, Observations
from diffpolicy.policy import Policy
from diffpolicy.policy.chunking import max_action_steps, plan_chunks
from diffpolicy.policy.history import History
from diffpolicy.policy.inputs import checked_commands, checked_observations
from diffpolicy.utils.errors import UserError, as_user_errors, require, suggest
from diffpolicy.utils.random import new_generator
from diffpolicy_client import Limits, protocol
from diffpolicy_client.schedule import ChunkRequest

HistoryMode = Literal["requests", "repeat"]
HISTORY_NOTES = {
    "requests": "A single observation joins those of this connection's earlier requests, and the first is repeated "
    "to fill the history. So a client that sends one observation per chunk shows the policy frames a chunk apart, "
    "where training had them one step apart.",
    "repeat": "A single observation is repeated to fill the history, as if the robot stood still. So a client that "
    "sends one observation per chunk shows the policy no motion.",
}
SEEDS = range(2**63)


class Session:
    """Keeps a history and a stream of noise. A malformed request raises `UserError` and changes neither."""

    _last_action: np.ndarray | None

    def __init__(
        self, policy: Policy, seed: int | None, limits: Limits | None = None, history: HistoryMode = "requests"
    ) -> None:
        self._policy, self._seed, self._limits, self._history_mode = policy, seed, limits or Limits(), history
        with as_user_errors():
            self._limits.check(policy.spec.action_dim)
        self.metadata: dict[str, Any] = {
            "format_version": protocol.FORMAT_VERSION,
            "observations": {
                key: {"kind": policy.spec.observations[key]["name"], **modality.server_metadata()}
                for key, modality in policy.spec.modalities.items()
            },
            "action_dim": policy.spec.action_dim,
            "n_obs_steps": policy.n_obs_steps,
            "n_action_steps": policy.n_action_steps,
            "max_action_steps": max_action_steps(policy),
            "fps": policy.fps,
            PREVIOUS_ACTION: policy.continuity is not None,
            "history": f"{HISTORY_NOTES[history]} For the policy as trained, send each key as (n_obs_steps, ...), "
            "from consecutive steps, oldest first.",
            "limits": self._limits.describe(),
            "seed": seed,
            "controls": protocol.CONTROLS,
        }
        self._reset(seed)

    def infer(self, request: Mapping[str, Any]) -> dict[str, Any]:
        for key in request:
            if isinstance(key, str) and key.startswith(protocol.PREFIX) and key not in protocol.CONTROLS:
                raise UserError(f"There is no control {key!r:.60}. {suggest(key[:60], protocol.CONTROLS)}")
        reset, seed = request.get(protocol.RESET, False), _whole_number(request, protocol.SEED, SEEDS, self._seed)
        require(isinstance(reset, bool | np.bool_), f"'{protocol.RESET}' must be true or false.")
        require(reset or request.get(protocol.SEED) is None, f"'{protocol.SEED}' goes with '{protocol.RESET}'.")
        if reset and request.keys() <= {protocol.RESET, protocol.SEED}:
            self._reset(seed)
            return {}
        observations, chunk_request = self._observations(request), self._chunk_request(request)
        last_action = _actions(request, protocol.LAST_ACTION, (self._policy.spec.action_dim,))
        previous = self._previous_actions(request, last_action)

        if reset:
            self._reset(seed)
        if self._history_mode == "repeat":
            self._history.forget_observations()
        if previous is not None:
            self._history.push_commands(previous)
        for observation in observations:
            self._history.push(observation)
        (actions,) = plan_chunks(self._policy, self._history.window(), [self._generator], [chunk_request])
        require(
            np.isfinite(actions).all(),
            "The policy gave a non-finite action, so there is none to run. "
            f"Check the units of {list(self._policy.spec.obs_shapes)}, or use an earlier checkpoint.",
        )
        actions = self._limits.hold(actions, self._last_action if last_action is None else last_action)
        self._last_action = actions[-1].copy()
        self._history.push_commands(actions)
        return {"actions": actions}

    def _reset(self, seed: int | None) -> None:
        self._generator, self._history = new_generator(seed), History(self._policy.spec)
        self._last_action = None

    def _observations(self, request: Mapping[str, Any]) -> list[Observations]:
        """The one time step or the whole history that the request holds, oldest first."""
        spec, steps = self._policy.spec, self._policy.n_obs_steps
        given = {key: request[key] for key in spec.modalities if key in request}
        strings = [key for key, described in self.metadata["observations"].items() if described["dtype"] == "str"]
        if len(strings) == 1 and "prompt" in request:
            given = dict.fromkeys(strings, request["prompt"]) | given
        texts = {key: _text(key, given.pop(key)) for key in strings if key in given}
        shapes = {key: _shape(key, values) for key, values in given.items()}
        single = {key: spec.modalities[key].accepted_shapes for key in given}
        stacked = [
            key
            for key, shape in shapes.items()
            if shape not in single[key] and (len(shape) > len(spec.modalities[key].shape) or shape[1:] in single[key])
        ]
        if not stacked:
            return [checked_observations(given | texts, spec, history=False)]
        for key in (*stacked, *given):
            shape, unlike = spec.modalities[key].shape, f", though '{stacked[0]}' is a history" * (key not in stacked)
            require(
                shapes[key][:1] == (steps,) and shapes[key][1:] in single[key],
                f"'{key}' has shape {shapes[key]}{unlike}. Send one time step of every key, here {shape}, "
                f"or the whole history of every key, here {(steps, *shape)}.",
            )
        return [
            checked_observations({key: values[step] for key, values in given.items()} | texts, spec, history=False)
            for step in range(steps)
        ]

    def _previous_actions(self, request: Mapping[str, Any], last_action: np.ndarray | None) -> np.ndarray | None:
        """(n_obs_steps, A), or None to take it that the last reply was run to its end."""
        commands, given = self._history.commands, request.get(PREVIOUS_ACTION) if self._policy.continuity else None
        if given is not None and len(_shape(PREVIOUS_ACTION, given)) > 1:
            return checked_commands(given, commands.shape)
        last = last_action if given is None else checked_commands(given, commands.shape[1:])
        if last is None or (np.array_equal(last, commands[-1]) and not request.get(protocol.RESET)):
            return None
        return np.vstack([np.full_like(commands[1:], np.nan), last])

    def _chunk_request(self, request: Mapping[str, Any]) -> ChunkRequest:
        policy, most = self._policy, max_action_steps(self._policy)
        steps = _whole_number(request, protocol.STEPS, range(1, most + 1), policy.n_action_steps)
        committed = _actions(request, protocol.COMMITTED, (None, policy.spec.action_dim))
        count = 0 if committed is None else len(committed)
        require(count <= most, f"'{protocol.COMMITTED}' holds {count} actions; this policy plans {most} at most.")
        latency = _whole_number(request, protocol.LATENCY, range(count + 1), count)
        return ChunkRequest(steps, committed if count else None, latency)


def _shape(key: str, values: Any) -> tuple[int, ...]:
    # NumPy would widen every item of a list to its longest string.
    require(_is_numeric(values), f"'{key}' is not an array of numbers.")
    try:
        return np.shape(values)
    except ValueError:
        raise UserError(f"'{key}' is not an array: its rows differ in length.") from None


def _is_numeric(values: Any, depth: int = 0) -> bool:
    if isinstance(values, list | tuple):
        return depth < 8 and all(_is_numeric(item, depth + 1) for item in values)
    return isinstance(values, int | float) or (
        isinstance(values, np.ndarray | np.generic) and values.dtype.kind in "biuf"
    )


def _text(key: str, value: Any) -> str:
    value = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
    value = value.decode(errors="replace") if isinstance(value, bytes) else value
    require(isinstance(value, str), f"'{key}' must be one string.")
    return value


def _whole_number(request: Mapping[str, Any], key: str, allowed: range, default: Any) -> Any:
    value = request.get(key)
    if value is None:
        return default
    require(
        isinstance(value, Integral) and int(value) in allowed,
        f"'{key}' must be a whole number from {allowed[0]} to {allowed[-1]}.",
    )
    return int(value)


def _actions(request: Mapping[str, Any], key: str, shape: tuple[int | None, ...]) -> np.ndarray | None:
    """An axis of None in `shape` may have any length."""
    if request.get(key) is None:
        return None
    found = _shape(key, request[key])
    require(
        len(found) == len(shape) and found[-1] == shape[-1],
        f"'{key}' has shape {found}; it must be {str(shape).replace('None', 'steps')}.",
    )
    with np.errstate(over="ignore"):
        values = np.array(request[key], dtype=np.float32)
    require(np.isfinite(values).all(), f"'{key}' holds a NaN or an infinity.")
    return values
