"""Short ways to open and read data in the tests."""

import numpy as np

from diffpolicy.config.design import ImageSettings
from diffpolicy.config.settings import DataSettings
from diffpolicy.data.dataset import open_dataset
from diffpolicy.data.windows import Observed, Windows
from diffpolicy.modalities.image import Image
from diffpolicy.modalities.vector import Vector
from tests.policies import IMAGE, tiny_policy


def dataset(path, **settings):
    return open_dataset(DataSettings(**settings), path)


def design(**image):
    return tiny_policy().spec.model_copy(update={"image": ImageSettings(**IMAGE | image)})


def camera_table(source, key, episodes=(0,), cache_dir=None, **image):
    return Image(key, design(**image), source.keys[key].image_shape).table(source, episodes, cache_dir)


def windows_of(
    source, vector_keys=("action",), cameras=(), action_key="action", episodes=None, cache_dir=None, **sizes
):
    episodes = episodes or range(len(source.episode_lengths))
    tables = {
        key: Vector(key, design(), source.keys[key].shape).table(source, episodes) for key in (*vector_keys, action_key)
    }
    observed = {key: Observed(tables[key], "vectors", sizes["history_steps"]) for key in vector_keys}
    for key in cameras:
        observed[key] = Observed(camera_table(source, key, episodes, cache_dir), "frames", sizes["history_steps"])
    actions = tables[action_key].values
    return Windows(source, episodes, actions.reshape(len(actions), -1), observed, **sizes).load()


def whole(source, key, episode):
    return source.read(key, episode, 0, source.episode_lengths[episode])


def everything(source, key):
    return np.concatenate([whole(source, key, episode) for episode in range(len(source.episode_lengths))])


def problem_with(source, *words):
    """The one problem that has all these words."""
    (problem,) = [problem for problem in source.problems if all(word in str(problem) for word in words)]
    return problem
