"""Short ways to open and read data in the tests."""

from functools import cache

import numpy as np

from diffpolicy.config.compose import CommandLine
from diffpolicy.config.settings import DataSettings
from diffpolicy.data.dataset import open_dataset
from diffpolicy.training.run_config import new_config


@cache
def _defaults():
    return dict(new_config(CommandLine.parse(["task=custom", "data.path=x"])).data)


def dataset(path, **settings):
    return open_dataset(DataSettings(**_defaults() | {"path": str(path)} | settings))


def whole(source, key, episode):
    return source.read(key, episode, 0, source.episode_lengths[episode])


def everything(source, key):
    return np.concatenate([whole(source, key, episode) for episode in range(len(source.episode_lengths))])


def problem_with(source, *words):
    """The one problem that has all these words."""
    (problem,) = [problem for problem in source.problems if all(word in str(problem) for word in words)]
    return problem
