"""Any Gymnasium environment, described in YAML."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import load_env_creator
from pydantic import JsonValue, PositiveInt

from diffpolicy.envs import opengl
from diffpolicy.envs.environment import Outcome
from diffpolicy.envs.gym.observations import ObservationMap, leaves
from diffpolicy.envs.gym.registry import did_you_mean, find_spec
from diffpolicy.registry import ENVS
from diffpolicy.utils.errors import UserError, require

INFO = "info/"
USUAL_SUCCESS = ("info/is_success", "info/success")
SUCCESS_SIGNALS = ("terminated", "truncated", "score")
SCORE_SIGNALS = ("success", "reward", "return")
DEFAULT_FPS = 30
LAZY_OBSERVATIONS = "lazy_observations"  # an environment's own {name: function}, for what is costly to compute


@ENVS.register("gymnasium")
class GymnasiumEnv:
    """docs/extending.md explains the settings. Building one tries a reset and a step, to refuse mistakes early."""

    def __init__(
        self,
        id: str,
        kwargs: dict[str, JsonValue] | None = None,
        max_steps: PositiveInt | None = None,
        observations: dict[str, str | list[str]] | None = None,
        success: str | None = None,
        score: str = "success",
        score_range: tuple[float, float] = (0.0, 1.0),
        stop_on_success: bool = True,
    ) -> None:
        require(
            (success, score) != ("score", "success"), "env.success=score needs env.score=reward, return or info/KEY."
        )
        require(score_range[0] != score_range[1], "env.score_range needs two different values: [worst, best].")
        self.id = id
        self._success, self._score, self._score_range = success, score, score_range
        self._stop_on_success = stop_on_success

        spec = find_spec(id, kwargs or {})
        with self._as_user_error("could not be made"):
            self._env = _make(spec, kwargs or {})
        self.max_steps = max_steps or spec.max_episode_steps or 0
        require(self.max_steps, f"{id} has no step limit of its own. Set env.max_steps.")
        self.fps = max(1, round(self._env.metadata.get("render_fps") or DEFAULT_FPS))
        self._actions = _continuous(self._env.action_space, id)
        self.action_dim = self._actions.shape[0]
        lazy = {"render": self.render}
        if self._env.has_wrapper_attr(LAZY_OBSERVATIONS):
            lazy |= self._env.get_wrapper_attr(LAZY_OBSERVATIONS)
        self._map = ObservationMap(self._env.observation_space, observations or {}, lazy)
        if self._map.has_images:
            opengl.prepare(self._env)
        with self._as_user_error("failed in a trial episode"):
            self.reset(0)
            self.obs_shapes: Mapping[str, tuple[int, ...]] = {
                key: values.shape for key, values in self.observe(self._map.keys).items()
            }
            self._find_signals()

    def reset(self, seed: int) -> None:
        opengl.take_context(self._env)
        self._observation, _ = self._env.reset(seed=seed)
        self._steps, self._return = 0, 0.0

    def step(self, action: np.ndarray) -> Outcome:
        signals = self._advance(action)
        ended = bool(signals["terminated"] or signals["truncated"])
        success = self._success != "score" and _number(signals.get(self._success, False)) > 0
        done = ended or (success and self._stop_on_success)
        if self._score == "success":
            return Outcome(float(success), success, done)
        # A return counts once it is whole: its best step would ignore later penalties.
        known = self._score in signals and (done or self._score != "return")
        worst, best = self._score_range
        score = (_number(signals[self._score]) - worst) / (best - worst) if known else 0.0
        score = 0.0 if math.isnan(score) else min(max(score, 0.0), 1.0)
        success |= self._success == "score" and score == 1
        return Outcome(score, success, ended or (success and self._stop_on_success))

    def observe(self, keys: Iterable[str]) -> dict[str, np.ndarray]:
        return self._map.read(self._observation, keys)

    def render(self) -> np.ndarray:
        mode = self._env.render_mode
        require(mode == "rgb_array", f"{self.id} gives no images: its render_mode is {mode}, not rgb_array.")
        opengl.prepare(self._env)
        opengl.take_context(self._env)
        with self._as_user_error("cannot render"):
            frame = np.array(self._env.render())
        require(
            frame.ndim == 3 and frame.shape[-1] in (3, 4) and frame.dtype == np.uint8,
            f"{self.id} rendered {frame.dtype} of shape {frame.shape}, which is no (H, W, 3) uint8 image.",
        )
        return frame[..., :3]

    def close(self) -> None:
        opengl.take_context(self._env)
        self._env.close()

    def _advance(self, action: np.ndarray) -> dict[Any, Any]:
        """Everything that success and the score can be read from."""
        opengl.take_context(self._env)
        action = np.clip(action, self._actions.low, self._actions.high)
        self._observation, reward, terminated, truncated, info = self._env.step(
            spaces.unflatten(self._env.action_space, action)
        )
        self._steps += 1
        self._return += _number(reward)
        truncated = not terminated and (truncated or self._steps >= self.max_steps)
        signals = {"reward": reward, "return": self._return, "terminated": terminated, "truncated": truncated}
        return signals | dict(leaves(info, INFO))

    def _find_signals(self) -> None:
        """Step until the named entries of `info` have shown up, since some appear only in an episode's last step."""
        wanted = {"success": (self._success,) if self._success else USUAL_SUCCESS, "score": (self._score,)}
        offered = {"success": set(SUCCESS_SIGNALS), "score": set(SCORE_SIGNALS)}
        while True:
            signals = self._advance(np.zeros(self.action_dim, np.float32))
            for names in offered.values():
                names.update(name for name in signals if name.startswith(INFO))
            missing = [setting for setting, names in wanted.items() if offered[setting].isdisjoint(names)]
            if not missing or signals["terminated"] or signals["truncated"]:
                break
        for setting in missing:
            raise UserError(
                f"{self.id} reported no {' or '.join(wanted[setting])} in a whole episode. "
                f"Set env.{setting} to one of: {', '.join(sorted(offered[setting]))}."
                + did_you_mean(wanted[setting][0], offered[setting])
            )
        self._success = next(name for name in wanted["success"] if name in offered["success"])

    @contextmanager
    def _as_user_error(self, what: str) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # other people's code, which fails in its own ways
            raise UserError(f"{self.id} {what}: {type(error).__name__}: {error}") from error


def _make(spec: Any, kwargs: Mapping[str, Any]) -> gymnasium.Env:
    """With images if it offers them, and without Gymnasium's own step limit, which could cut ours short."""
    options: dict[str, Any] = {"max_episode_steps": -1, "disable_env_checker": True}
    require(options.keys().isdisjoint(kwargs), f"env.kwargs cannot set {' or '.join(options)}. Use env.max_steps.")
    creator = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
    metadata = getattr(creator, "metadata", None)
    if "render_mode" not in kwargs and (
        not isinstance(metadata, dict) or "rgb_array" in metadata.get("render_modes", ())
    ):
        with suppress(TypeError):  # it takes no render_mode; any other cause comes up again below
            return gymnasium.make(spec.id, render_mode="rgb_array", **options, **kwargs)
    return gymnasium.make(spec.id, **options, **kwargs)


def _continuous(space: spaces.Space, name: str) -> spaces.Box:
    require(
        all(isinstance(part, spaces.Box) and part.dtype.kind == "f" for _, part in leaves(space)),
        f"{name} takes actions of {space}. A diffusion policy gives real numbers: wrap it to take a Box of floats.",
    )
    flat = spaces.flatten_space(space)
    assert isinstance(flat, spaces.Box)
    return flat


def _number(value: Any) -> float:
    """Of a number, a truth value, or an array that holds one."""
    array = np.asarray(value)
    require(
        array.size == 1 and array.dtype.kind in "biuf",
        f"The reward, env.success and env.score must each be one number, but the simulator gave {value!r}.",
    )
    return float(array.item())
