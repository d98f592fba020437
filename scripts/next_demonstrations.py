"""Measures whether `diffpolicy advise` points to demonstrations that help, on the simulated SO-101 from state.

    python scripts/next_demonstrations.py outputs/advice

The first 20 demonstrations crowd into one corner of the field. Then 10 more are drawn in the same way, or set up as
advised, and every policy is trained alike and tested on the whole field. It takes 17 minutes on one core.
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import diffpolicy
from diffpolicy.data.formats import open_source
from diffpolicy.data.io.zarr_source import write_replay_buffer
from diffpolicy.envs.so101.demos import SO101Expert
from diffpolicy.envs.so101.env import CAMERAS, CUBE, FIELD, OBJECTS
from diffpolicy.inspection.recordings import open_alone

SEEDS, FIRST, MORE, TRIALS, TESTS, STEPS = (0, 1, 2), 20, 10, 20, 200, 1200
SCENES = 3000  # the operator takes the closest of these, and so is a little off
UNEVEN = 1, 3  # the beta distribution of each coordinate
ROLLOUTS = {"eval.videos": 0, "eval.processes": 1, "device": "cpu"}


class Operator:
    def __init__(self, seed: int) -> None:
        self.expert, self.random = SO101Expert("so101"), np.random.default_rng(seed)
        self.env, self.used = self.expert.make_env([]), list[int]()
        self.scenes = {scene: self.cube_in(scene) for scene in range(seed * SCENES, (seed + 1) * SCENES)}

    def cube_in(self, scene: int) -> np.ndarray:
        self.env.reset(scene)
        return self.env.observe([OBJECTS])[OBJECTS]

    def by_habit(self) -> np.ndarray:
        """The cube's position, and the cosine and sine of four times its yaw."""
        turn, place = self.random.uniform(0, 2 * np.pi), self.random.beta(*UNEVEN, 2)
        return np.array([*(FIELD[0] + place * (FIELD[1] - FIELD[0])), CUBE / 2, np.cos(turn), np.sin(turn)])

    def demonstrate(self, cube: np.ndarray) -> dict[str, np.ndarray]:
        scale = [1, 1, 0, CUBE / 2, CUBE / 2]
        scene = min(self.scenes, key=lambda each: float(np.linalg.norm((self.scenes[each] - cube) * scale)))
        del self.scenes[scene]
        if not (episode := self.expert._attempt(self.env, scene, [])):
            return self.demonstrate(cube)
        self.used.append(scene)
        return episode

    def film(self, data: Path, scenes: Sequence[int]) -> Path:
        """The starts of these episodes, from the cameras alone."""
        source, episodes = open_source(data), []
        for episode, scene in zip(range(len(source.episode_lengths)), scenes, strict=False):
            self.env.reset(scene)
            frames = {key: np.stack([frame] * 10) for key, frame in self.env.observe(CAMERAS).items()}
            episodes.append(frames | {"action": source.read("action", episode, 0, 10)})
        if not (path := data.with_name(f"{data.stem}_filmed.zarr")).exists():
            write_replay_buffer(path, episodes, {})
        return path


def failures(folder: Path, episodes: list[dict[str, np.ndarray]], seed: int) -> float:
    """The share of test episodes that a policy trained on these fails."""
    if not (results := folder / "test/results.json").exists():
        write_replay_buffer(folder / "demos.zarr", episodes, SO101Expert("so101").attributes)
        settings = {"task": "so101_state", "seed": seed, "train.steps": STEPS, "eval.episodes": 0}
        diffpolicy.train(folder / "demos.zarr", settings | {"data.val_fraction": 0, "device": "cpu"}, folder / "run")
        diffpolicy.evaluate(folder / "run", ROLLOUTS | {"eval.episodes": TESTS, "output_dir": results.parent})
    return 1 - json.loads(results.read_text())["success_rate"]


def experiment(folder: Path, seed: int) -> dict[str, float]:
    operator, first, trials = Operator(seed), folder / "first", folder / "trials"
    episodes = [operator.demonstrate(operator.by_habit()) for _ in range(FIRST)]
    more = [operator.demonstrate(operator.by_habit()) for _ in range(MORE)]
    rates = {"first": failures(first, episodes, seed), "as before": failures(folder / "more", episodes + more, seed)}
    scenes = range(200_000 + seed * TRIALS, 200_000 + (seed + 1) * TRIALS)
    if not trials.exists():
        rollouts = {"eval.episodes": TRIALS, "eval.seed": scenes[0], "eval.record": trials}
        diffpolicy.evaluate(first / "run", ROLLOUTS | rollouts)
    demos, recorded = first / "demos.zarr", open_alone(trials)
    # Trials are recorded in the order in which they end.
    cubes = [recorded.source.read(OBJECTS, episode, 0, 1)[0] for episode in recorded.episodes]
    order = [next(scene for scene in scenes if np.allclose(operator.cube_in(scene), cube)) for cube in cubes]
    filmed = operator.film(demos, operator.used), operator.film(trials, order)
    successes = [episode for episode in recorded.episodes if recorded.succeeded(episode)]
    advice = {
        "advised, with trials": diffpolicy.advise(demos, trials, count=MORE),
        "advised": diffpolicy.advise(demos, count=MORE),
        "advised by cameras, with trials": diffpolicy.advise(*filmed, successes=successes, count=MORE),
    }
    for name, result in advice.items():
        more = []
        for start in result["starts"]:
            cube = operator.cube_in((order if start["failed"] else operator.used)[start["episode"]])
            more += [operator.demonstrate(cube) for _ in range(start["demonstrations"])]
        rates[name] = failures(folder / name.replace(",", "").replace(" ", "_"), episodes + more, seed)
    return rates


if __name__ == "__main__":
    by_seed = [experiment(Path(sys.argv[1]) / f"seed_{seed}", seed) for seed in SEEDS]
    for arm in by_seed[0]:
        rates = [each[arm] for each in by_seed]
        print(f"{arm:<32} fails {np.mean(rates):.1%}:", ", ".join(f"{rate:.1%}" for rate in rates))
