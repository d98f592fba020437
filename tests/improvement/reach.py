"""A task that its demonstrator does badly: move a point from 0 to past 1 in 12 steps, where it averages 0.07 a step."""

import numpy as np

import diffpolicy
from diffpolicy.envs import Outcome

STEPS = 12
DESIGN = {
    "task": "custom",
    "denoiser": "mlp",
    "denoiser.width": 32,
    "denoiser.depth": 1,
    "process.prediction_type": "sample",
    "policy.horizon": 4,
    "policy.n_action_steps": 3,
    "policy.obs_mlp": [16],
    "optimizer.warmup_steps": 10,
    "train.batch_size": 64,
    "eval.episodes": 0,
    "device": "cpu",
}


class Reach:
    obs_shapes = {"place": (1,)}  # noqa: RUF012
    action_dim, fps = 1, 10

    def __init__(self, goal: float = 1.0):
        self.goal = goal

    def reset(self, seed):
        self.place, self.steps = np.random.default_rng(seed).uniform(-0.05, 0.05, 1), 0

    def step(self, action):
        self.place, self.steps = self.place + action, self.steps + 1
        success = bool(self.place[0] > self.goal)
        return Outcome(float(np.clip(self.place[0] / self.goal, 0, 1)), success, success or self.steps == STEPS)

    def observe(self, keys):
        return {key: self.place.astype(np.float32) for key in keys}


def episode(speeds, start=0.0):
    speeds = np.array(speeds, np.float32)[:, None]
    return {"place": start + np.cumsum(speeds, axis=0) - speeds, "action": speeds}


def demonstrations():
    random = np.random.default_rng(0)
    return [episode(np.repeat(random.uniform(0, 0.14, 4), 4), random.uniform(-0.05, 0.05)) for _ in range(60)]


def success_rate(run_dir):
    settings = {"env.name": "reach", "eval.episodes": 100, "eval.videos": 0, "output_dir": None}
    return diffpolicy.evaluate(run_dir, settings)["success_rate"]
