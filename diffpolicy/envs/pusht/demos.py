"""Records the scripted expert under the keys of the official Push-T dataset."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from diffpolicy.envs.demos import Expert
from diffpolicy.envs.pusht.env import PushT
from diffpolicy.envs.pusht.expert import expert_action
from diffpolicy.utils.errors import UserError


class PushTExpert(Expert):
    simulator, description, default_episodes = "pusht", "diffpolicy's scripted Push-T expert", 200
    keys, sensor_keys, keeps_final_obs = ("state", "keypoint"), {"image": "img"}, True

    def make_env(self, sensors: Sequence[str]) -> PushT:
        return PushT()

    def act(self, state: np.ndarray) -> np.ndarray:
        return expert_action(state)

    def train_settings(self, with_images: bool) -> dict[str, str]:
        return {"task": "pusht_image"} if with_images else {}


def is_pusht(path: Path) -> bool:
    """Whether this is a replay buffer with the keys of the official Push-T dataset."""
    from diffpolicy.data.formats import open_source  # rollout workers have no need of zarr

    if path.suffix not in (".zarr", ".zip") and not any(path.glob("*.zarr")) and not (path / ".zgroup").exists():
        return False
    with suppress(UserError):  # training says what is wrong with it
        shapes = {key: info.shape for key, info in open_source(path).keys.items()}
        return shapes.items() >= {"state": (5,), "keypoint": (9, 2), "action": (2,)}.items()
    return False
