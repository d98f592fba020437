"""Reads and checks the parts of a request. Nothing here changes a session."""

import math
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np

from diffpolicy.data.io.recorder import Step
from diffpolicy.data.windows import PREVIOUS_ACTION, Observations
from diffpolicy.deploy.openpi import fitted_frames
from diffpolicy.policy import Policy
from diffpolicy.policy.inputs import checked_commands, checked_observations
from diffpolicy.utils.errors import UserError, as_user_errors, require, suggest
from diffpolicy_client import protocol
from diffpolicy_client.controller import ChunkRequest
from diffpolicy_client.keys import flatten, gather
from diffpolicy_client.origins import relative

SEEDS = range(2**63)


def read_reset(request: Mapping[str, Any], default_seed: int | None) -> tuple[bool, int | None]:
    for key in request:
        if isinstance(key, str) and key.startswith(protocol.PREFIX) and key not in protocol.CONTROLS:
            raise UserError(f"There is no control {key!r:.60}. {suggest(key[:60], protocol.CONTROLS)}")
    reset, seed = _flag(request, protocol.RESET), _whole_number(request, protocol.SEED, SEEDS, default_seed)
    require(reset or request.get(protocol.SEED) is None, f"'{protocol.SEED}' goes with '{protocol.RESET}'.")
    return reset, seed


class RequestReader:
    """`rename` maps a client's keys to the policy's, or to the dataset's or the joints' names."""

    def __init__(self, policy: Policy, rename: Mapping[str, str]) -> None:
        self._policy, self._rename, spec = policy, rename, policy.spec
        self.frame_sizes = {
            key: size for key, size in spec.frame_sizes.items() if math.prod(size) < math.prod(spec.cameras[key][:2])
        }
        """Of the cameras that the policy shrinks. They are shrunk as they arrive, so that all have one size."""
        shrunk = {
            key: spec.observations[key] | {"shape": (*size, spec.cameras[key][2])}
            for key, size in self.frame_sizes.items()
        }
        changes = {"observations": spec.observations | shrunk, "scenes": {}, "aliases": {}, "origins": {}}
        self._spec = spec.replace(**changes) if shrunk or spec.origins else spec
        self._strings = [key for key, each in spec.metadata["observations"].items() if each["dtype"] == "str"]
        known = {*spec.modalities, *(part.key for parts in spec.aliases.values() for part in parts)}
        known |= {name for columns in spec.columns.values() for name in columns.names or ()}
        for name in rename.values():
            require(name in known, f"--rename: the policy takes no '{name}'. {suggest(name, known)}")

    def observations(self, request: Mapping[str, Any]) -> list[Observations]:
        """The one time step or the whole history that the request holds, oldest first."""
        spec, steps, given = self._spec, self._policy.n_obs_steps, self._gathered(request)
        texts = {key: _text(key, given.pop(key)) for key in self._strings if key in given}
        for key in spec.frame_sizes.keys() & given.keys():
            if isinstance(given[key], np.ndarray):
                recorded, (height, width, _) = self._policy.spec.cameras[key], spec.cameras[key]
                given[key] = fitted_frames(key, given[key], recorded, (height, width))
        shapes = {key: _shape(key, values) for key, values in given.items()}
        given = {key: self._relative(request, key, values) for key, values in given.items()}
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

    def chunk(self, request: Mapping[str, Any]) -> ChunkRequest:
        policy, most = self._policy, self._policy.spec.policy.max_action_steps
        steps = _whole_number(request, protocol.STEPS, range(1, most + 1), policy.n_action_steps)
        committed = self._actions(request, protocol.COMMITTED, (None, policy.spec.action_dim))
        count = 0 if committed is None else len(committed)
        require(count <= most, f"'{protocol.COMMITTED}' holds {count} actions; this policy plans {most} at most.")
        latency = _whole_number(request, protocol.LATENCY, range(count + 1), count)
        return ChunkRequest(steps, committed if count else None, latency)

    def last_command(self, request: Mapping[str, Any]) -> np.ndarray | None:
        """(A,), or None if the client does not say. It may give one for each of the history's observations."""
        if not self._spec.takes_commands or (given := request.get(PREVIOUS_ACTION)) is None:
            return self._actions(request, protocol.LAST_ACTION, (self._spec.action_dim,))
        history = (self._policy.n_obs_steps,) if len(_shape(PREVIOUS_ACTION, given)) > 1 else ()
        given = self._relative(request, protocol.ACTION, given)
        return checked_commands(given, (*history, self._spec.action_dim)).reshape(-1, self._spec.action_dim)[-1]

    def marks(self, request: Mapping[str, Any]) -> Step:
        return {key: _flag(request, key) for key in protocol.MARKS if request.get(key) is not None}

    def recorded(self, request: Mapping[str, Any], observation: Observations) -> Step:
        """`observation` is the newest of the request's. Text stays text."""
        given = self._gathered(request)
        return {key: _text(key, given[key]) if key in self._strings else v.numpy() for key, v in observation.items()}

    def steps_to_record(self, request: Mapping[str, Any]) -> list[Step]:
        given, steps = request.get(protocol.RECORD, []), []
        is_valid = isinstance(given, list) and all(
            isinstance(step, dict) and step.get(protocol.ACTION) is not None for step in given
        )
        require(is_valid, f"'{protocol.RECORD}' must be a list of maps, each with observations and an action.")
        for step in (each | {protocol.AGENT: request.get(protocol.AGENT)} for each in given):
            action = self._actions(step, protocol.ACTION, (self._spec.action_dim,))
            observed = self.recorded(step, self.observations(step)[-1])
            steps.append(observed | self.marks(step) | {protocol.ACTION: action})
        return steps

    def _actions(self, request: Mapping[str, Any], key: str, shape: tuple[int | None, ...]) -> np.ndarray | None:
        """An axis of None in `shape` may have any length."""
        if request.get(key) is None:
            return None
        found = _shape(key, request[key])
        require(
            len(found) == len(shape) and found[-1] == shape[-1],
            f"'{key}' has shape {found}; it must be {str(shape).replace('None', 'steps')}.",
        )
        with np.errstate(over="ignore"):
            values = np.array(self._relative(request, protocol.ACTION, request[key]), dtype=np.float32)
        require(np.isfinite(values).all(), f"'{key}' holds a NaN or an infinity.")
        return values

    def _relative(self, request: Mapping[str, Any], key: str, values: Any) -> Any:
        """An agent has subtracted the origins itself."""
        return values if request.get(protocol.AGENT) is True else relative(key, values, self._policy.spec.metadata)

    def _gathered(self, request: Mapping[str, Any]) -> dict[str, Any]:
        if self._rename and request.get(protocol.AGENT) is not True:  # which sends the policy's own keys
            flat = flatten(request)
            renamed = {new: flat[old] for old, new in self._rename.items() if old in flat}
            unmoved = {k: v for k, v in flat.items() if k not in self._rename and not isinstance(v, Mapping)}
            request = unmoved | renamed
        with as_user_errors():
            given = gather(request, self._policy.spec.metadata)
        if len(self._strings) == 1 and "prompt" in request:
            return dict.fromkeys(self._strings, request["prompt"]) | given
        return given


def _flag(request: Mapping[str, Any], key: str) -> bool:
    value = request.get(key, False)
    require(isinstance(value, bool | np.bool_), f"'{key}' must be true or false.")
    return bool(value)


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
