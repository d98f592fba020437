"""Records the scripted expert under the keys of the official Push-T dataset."""

from collections.abc import Sequence

import numpy as np

from diffpolicy.envs.demos import Expert
from diffpolicy.envs.pusht.env import PushT
from diffpolicy.envs.pusht.expert import expert_action


class PushTExpert(Expert):
    simulator, description, default_episodes = "pusht", "diffpolicy's scripted Push-T expert", 200
    keys, sensor_keys, keeps_final_obs = ("state", "keypoint"), {"image": "img"}, True

    def make_env(self, sensors: Sequence[str]) -> PushT:
        return PushT()

    def act(self, state: np.ndarray) -> np.ndarray:
        return expert_action(state)

    def train_settings(self, with_images: bool) -> dict[str, str]:
        return {"task": "pusht_image"} if with_images else {}
