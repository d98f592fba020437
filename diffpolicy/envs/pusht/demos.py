"""Records the scripted expert under the keys of the official Push-T dataset."""

import numpy as np

from diffpolicy.envs.demos import Expert
from diffpolicy.envs.pusht.env import PushT
from diffpolicy.envs.pusht.expert import expert_action


class PushTExpert(Expert):
    simulator, description, default_episodes = "pusht", "diffpolicy's scripted Push-T expert", 200
    vector_keys, image_key, keeps_final_obs = ("state", "keypoint"), "img", True

    def make_env(self, with_images: bool) -> PushT:
        return PushT()

    def act(self, state: np.ndarray) -> np.ndarray:
        return expert_action(state)

    def train_settings(self, with_images: bool) -> dict[str, str]:
        return {"task": "pusht_image"} if with_images else {}
