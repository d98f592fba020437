"""Recordings of the simulated ALOHA, in our keys, LeRobot's or ACT's."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from diffpolicy.data.keys import KeyInfo
from diffpolicy.data.selection import choose_action_keys
from diffpolicy.data.source import EpisodeSource
from diffpolicy.data.views import AliasedSource
from diffpolicy.envs.aloha.env import CAMERAS, IMAGE_SIZE, NAMES, OBJECT_COLUMNS, SPELLINGS, Aloha, import_gym_aloha
from diffpolicy.envs.replay import OTHER_DATA, Replay, check_actions
from diffpolicy.registry import Component
from diffpolicy.utils.console import log
from diffpolicy.utils.errors import require

TASK_WORDS = {"transfer_cube": "transfer", "insertion": "insert"}
PUBLISHED_SIZE = (480, 640)
MAX_RADIANS = 2 * np.pi


class AlohaReplay(Replay):
    simulator = "aloha"
    packages = ("mujoco", "gym-aloha")

    def __init__(self, env: Component) -> None:
        import_gym_aloha()
        super().__init__(env)

    def fit(self, source: EpisodeSource) -> EpisodeSource:
        _check_robot(source)
        self._fit_task(source)
        self._fit_cameras(source)
        view = AliasedSource(source, {name: key for name, key in _recorded(source).items() if key != name})
        view.fps = Aloha.fps
        return view

    def default_keys(self, source: EpisodeSource) -> Sequence[str]:
        """As ACT does: one camera and the joints. Without a camera, the joints and the objects."""
        recorded = _recorded(source)
        scene = next(name for name in (*CAMERAS, "objects") if name in recorded)
        return [recorded["joints"], recorded[scene]]

    def describe(self, source: EpisodeSource, keys: Sequence[str]) -> Mapping[str, KeyInfo]:
        known = [key for key in keys if key in NAMES]
        require(
            not known or "objects" in _recorded(source),
            f"{source.path} has no {', '.join(known)}, and cannot be replayed, since it does not say where the objects "
            "were. Use task=aloha without data.obs_keys, which trains on what it has.",
        )
        shapes = self.player.obs_shapes
        return {key: KeyInfo(shapes[key], np.dtype("uint8" if NAMES[key] in CAMERAS else "float32")) for key in known}

    def inputs(self, source: EpisodeSource, episode: int) -> Mapping[str, np.ndarray]:
        length, recorded = source.episode_lengths[episode], _recorded(source)
        actions = np.hstack([source.read(key, episode, 0, length) for key in choose_action_keys(source, None)])
        states = {name: source.read(recorded[name], episode, 0, length) for name in ("joints", "objects")}
        return states | {"actions": actions}

    def steps(self, inputs: Mapping[str, Any]) -> Iterator[None]:
        """Left to itself a replay can drop the cube, so each step starts from the recorded positions."""
        self.player.reset(0)
        for joints, objects, action in zip(inputs["joints"], inputs["objects"], inputs["actions"], strict=True):
            self.player.place(joints, objects)
            yield
            self.player.step(action)

    def _fit_task(self, source: EpisodeSource) -> None:
        """The objects say for certain. A sentence, or else the dataset's name, only stands in for the setting."""
        if key := _recorded(source).get("objects"):
            shape = source.keys[key].shape
            task = next((task for task, columns in OBJECT_COLUMNS.items() if shape == (columns,)), None)
            require(task, f"'{key}' in {source.path} has shape {shape}, which is not 1 or 2 poses. {OTHER_DATA}")
            require(
                self.env["task"] in (None, task),
                f"{source.path} has the objects of {task}, but the run's task is {self.env['task']}. "
                f"Set env.task={task}, and give only recordings of that task.",
            )
        elif not (task := self.env["task"]):
            has_sentence = "task" in source.keys and 0 not in source.gaps.get("task", {})
            texts = [str(source.read("task", 0, 0, 1)[0]) if has_sentence else "", source.path.resolve().name]
            named = ([task for task, word in TASK_WORDS.items() if word in text.lower()] for text in texts)
            task = next((tasks[0] for tasks in named if len(tasks) == 1), None)
            require(task, f"{source.path} does not say its task. Add env.task=transfer_cube or env.task=insertion.")
        if not self.env["task"]:
            log.info(f"Task      env.task={task}, by the data")
        self.env["task"] = task

    def _fit_cameras(self, source: EpisodeSource) -> None:
        """Frames in rollouts must look like the recorded ones."""
        recorded = _recorded(source)
        camera = next((recorded[name] for name in CAMERAS if name in recorded), None)
        size = source.keys[camera].image_shape[:2] if camera else IMAGE_SIZE
        self.env["image_size"] = self.env["image_size"] or list(size)
        require(
            not camera or tuple(self.env["image_size"]) == size,
            f"'{camera}' in {source.path} is {list(size)}, but the run's frames are {self.env['image_size']}. "
            "Leave out env.image_size, and give only recordings of one size. image.resize sets what the policy sees.",
        )
        if self.env["shadows"] is None:  # ACT and gym-aloha draw them; our own recordings have our keys
            self.env["shadows"] = bool(camera) and (camera not in CAMERAS or size == PUBLISHED_SIZE)


def _recorded(source: EpisodeSource) -> dict[str, str]:
    """The dataset's own key for each of the simulator's observations that it has."""
    found = {name: [key for key in keys if key in source.keys] for name, keys in SPELLINGS.items()}
    return {name: min(keys, key=source.aliases.__contains__) for name, keys in found.items() if keys}


def _check_robot(source: EpisodeSource) -> None:
    recorded, path = _recorded(source), source.path
    actions = check_actions(source, "ALOHA", Aloha.action_dim, Aloha.fps)
    require(
        "joints" in recorded and source.keys[recorded["joints"]].shape == (14,),
        f"{path} has no 14 joint positions under any of {', '.join(SPELLINGS['joints'])}. "
        f"Name them with +data.aliases.joints=KEY. {OTHER_DATA}",
    )
    require(
        recorded.keys() & {"objects", *CAMERAS},
        f"{path} has neither 'objects' nor any of the simulator's cameras ({', '.join(CAMERAS)}). "
        f"If it has one by another name, add +data.aliases.top=KEY. {OTHER_DATA}",
    )
    require(
        not (np.abs(source.read(actions[0], 0, 0, source.episode_lengths[0])) > MAX_RADIANS).any(),
        f"The actions in {path} are too large to be joint angles in radians. {OTHER_DATA}",
    )
