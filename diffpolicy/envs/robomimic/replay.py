"""robomimic's files: the task that their `env_args` describe, and the observations that their `states` give."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from xml.etree import ElementTree

import numpy as np

from diffpolicy.data.keys import KeyInfo
from diffpolicy.data.source import EpisodeSource
from diffpolicy.envs.replay import OTHER_DATA, Replay, check_actions
from diffpolicy.envs.robomimic.env import IMAGE_SIZE, PREFIX
from diffpolicy.envs.robomimic.simulator import RELEASES, installed_version, task_settings
from diffpolicy.registry import Component
from diffpolicy.utils.console import log
from diffpolicy.utils.errors import UserError, require, suggest

HANDS = re.compile(r"obs/robot\d+_(left_|right_)?(eef_pos|eef_quat|gripper_qpos)")
USUAL_CAMERAS = re.compile(r"obs/(agentview|robot\d+_eye_in_(left_|right_)?hand)_image")
OBJECT = PREFIX + "object"
COMPARED_FRAMES = 20
TOLERANCE = 0.05  # files that were recorded live are a physics step behind their states
NEAR_THE_HAND = 0.15  # metres


class RobomimicReplay(Replay):
    simulator = "robomimic"
    packages = ("mujoco", "robosuite")

    def __init__(self, env: Component) -> None:
        installed_version()
        super().__init__(env)
        self._controllers: list[Any] = []  # of each file

    def fit(self, source: EpisodeSource) -> EpisodeSource:
        is_first = not self.env["task"]
        self._fit_task(source)
        self._fit_cameras(source)
        self.close()  # the settings may have changed
        self.env["max_steps"] = self.player.max_steps
        if is_first:
            log.info(f"Task      {self.player.id} of robosuite {self.env['version']}, by the file's env_args")
        self._check_actions(source)
        self._check_observations(source)
        return source

    def default_keys(self, source: EpisodeSource) -> Sequence[str]:
        offered = self.player.obs_shapes
        cameras = _cameras(source) or [*filter(USUAL_CAMERAS.fullmatch, offered)]
        return [*(cameras if self.env["from_cameras"] else [OBJECT]), *filter(HANDS.fullmatch, offered)]

    def describe(self, source: EpisodeSource, keys: Sequence[str]) -> Mapping[str, KeyInfo]:
        shapes = self.player.obs_shapes
        for key in keys:
            if key not in shapes:
                names = [name for name in shapes if name.startswith(PREFIX) == key.startswith(PREFIX)]
                raise UserError(f"Neither {source.path} nor {self.env['task']} has '{key}'. {suggest(key, names)}")
        require(
            self._can_replay(source),
            f"{source.path} has no {', '.join(keys)}, and no 'states' that say all about {self.env['task']} to draw "
            "them from. Name keys that it has with data.obs_keys.",
        )
        return {key: KeyInfo(shapes[key], np.dtype("uint8" if key.endswith("_image") else "float32")) for key in keys}

    def inputs(self, source: EpisodeSource, episode: int) -> Mapping[str, np.ndarray | str]:
        from diffpolicy.data.formats.robomimic import model_file

        states, label = source.read("states", episode, 0, source.episode_lengths[episode]), source.label(episode)
        require(np.isfinite(states).all(), f"The states of {label} are not all finite. Leave it out with data.exclude.")
        return {"states": states, "model_file": model_file(source.path, label)}

    def steps(self, inputs: Mapping[str, Any]) -> Iterator[None]:
        player = self.player
        try:
            player.reset_to(inputs["states"][0], inputs["model_file"])
        except (ElementTree.ParseError, ValueError, AttributeError) as error:
            raise UserError(f"An episode's model_file is damaged ({error}). Copy the dataset again.") from error
        for state in inputs["states"]:
            player.set_state(state)
            yield

    def _can_replay(self, source: EpisodeSource) -> bool:
        """States say neither where a door stands, nor what has been wiped."""
        from diffpolicy.data.formats.robomimic import model_file

        task, states = self.env["task"], source.keys.get("states")
        if source.format != "robomimic" or not states or states.shape != (self.player.state_dim,):
            return False
        return task != "Wipe" and (task != "Door" or bool(model_file(source.path, source.label(0))))

    def _fit_task(self, source: EpisodeSource) -> None:
        from diffpolicy.data.formats.robomimic import env_args

        if source.simulator != self.simulator:  # such as recorded rollouts, beside the demonstrations
            require(
                self.env["task"] and self.env["kwargs"],
                f"task=robomimic needs a robomimic HDF5 file whose env_args name a robosuite task, and {source.path} "
                f"is none. {OTHER_DATA}",
            )
            return
        stated = env_args(source.path)
        kwargs = task_settings(stated["env_kwargs"])
        for name, value in {"task": stated["env_name"], "version": _version(stated)}.items():
            require(
                self.env[name] in (None, value),
                f"{source.path} has env.{name}={value}, but the run has {self.env[name]}. Give files that agree.",
            )
            self.env[name] = value
        self._controllers.append(kwargs.get("controller_configs"))
        require(
            self._controllers[-1] == self._controllers[0],
            f"{source.path} has other controller_configs than the first dataset, so its actions mean something else. "
            "Give files that agree.",
        )
        self.env["kwargs"] = _merged(kwargs, self.env["kwargs"] or {})

    def _fit_cameras(self, source: EpisodeSource) -> None:
        """Frames in rollouts must look like the recorded ones."""
        cameras = _cameras(source)
        recorded = source.keys[cameras[0]].image_shape[:2] if cameras else IMAGE_SIZE
        self.env["image_size"] = self.env["image_size"] or list(recorded)
        if self.env["full_quality"] is None:
            self.env["full_quality"] = bool(cameras)

    def _check_actions(self, source: EpisodeSource) -> None:
        keys = check_actions(source, self.player.id, self.player.action_dim, self.player.fps)
        # Diffusion Policy's *_abs.hdf5 hold poses, but their env_args still say increments.
        if self.player.takes_increments and _has_first(source, hand := PREFIX + "robot0_eef_pos"):
            targets, hands = (source.read(key, 0, 0, source.episode_lengths[0])[:, :3] for key in (keys[0], hand))
            setting = "control_delta=false" if self.env["version"] == "1.4" else "body_parts.right.input_type=absolute"
            require(
                np.median(np.linalg.norm(targets - hands, axis=1)) > NEAR_THE_HAND,
                f"The actions in {source.path} are poses of the hand, but its env_args say that they are increments. "
                f"Add +env.kwargs.controller_configs.{setting}",
            )

    def _check_observations(self, source: EpisodeSource) -> None:
        """A key that means something else in the simulator would ruin every rollout, and nothing would say why."""
        shapes = self.player.obs_shapes
        usual = [key for key in self.default_keys(source) if key in shapes and _has_first(source, key)]
        keys = [key for key in usual if source.keys[key].kind == "vector"]
        differing = [key for key in keys if source.keys[key].shape != shapes[key]]
        if keys and not differing and self._can_replay(source) and _has_first(source, "states"):
            inputs = dict(self.inputs(source, 0))
            inputs["states"] = inputs["states"][:COMPARED_FRAMES]
            for key, drawn in self.play(inputs, keys).items():
                if np.median(np.abs(drawn - source.read(key, 0, 0, len(drawn))), axis=0).max() > TOLERANCE:
                    differing.append(key)
        require(
            not differing,
            f"{', '.join(differing)} in {source.path} is not what {self.env['task']} of robosuite "
            f"{self.env['version']} gives. Check the env_version in its env_args, or extract the observations again. "
            + OTHER_DATA,
        )


def _version(stated: Mapping[str, Any]) -> str:
    """Files from before 1.4 state none, and have its controller settings and observations."""
    if match := re.match(r"(\d{1,3})\.(\d{1,3})", str(stated.get("env_version"))):
        version = "1.4" if (1, 0) <= (int(match[1]), int(match[2])) <= (1, 4) else match[0]
        require(version in RELEASES, f"The file is for robosuite {version}; 1.4 and 1.5 are supported. {OTHER_DATA}")
        return version
    return "1.5" if "body_parts" in str(stated["env_kwargs"].get("controller_configs")) else "1.4"


def _cameras(source: EpisodeSource) -> list[str]:
    return [key for key in source.keys if key.startswith(PREFIX) and key.endswith("_image")]


def _has_first(source: EpisodeSource, key: str) -> bool:
    return key in source.keys and 0 not in source.gaps.get(key, {})


def _merged(stated: Any, given: Any) -> Any:
    if not (isinstance(stated, dict) and isinstance(given, dict)):
        return given
    return stated | {name: _merged(stated.get(name), value) for name, value in given.items()}
