"""Scores a `task=pusht_state` policy with `lerobot-eval`, whose own Push-T offers only pixels or corners.

python plugins/lerobot_policy_diffpolicy/tests/pusht_score.py RUN_DIR EPISODES
"""

import sys
from tempfile import TemporaryDirectory

import gymnasium
import numpy as np
from gym_pusht.envs import PushTEnv
from mock_arm import lerobot

from diffpolicy.cli.main import main


class PushTState(PushTEnv):
    """gym-pusht, with the pusher's position and the block's pose in place of the corners.

    LeRobot films episodes from a camera, so there is a blank one.
    """

    def __init__(self, **options):
        super().__init__(**options)
        self.observation_space["environment_state"] = gymnasium.spaces.Box(-np.inf, np.inf, (5,), np.float64)
        self.observation_space["pixels"] = gymnasium.spaces.Box(0, 255, (16, 16, 3), np.uint8)

    def get_obs(self):
        state = np.array([*self.agent.position, *self.block.position, self.block.angle % (2 * np.pi)])
        return {"environment_state": state, "agent_pos": state[:2], "pixels": np.zeros((16, 16, 3), np.uint8)}


gymnasium.register("gym_pusht/PushTState-v0", PushTState)
with TemporaryDirectory() as folder:
    main(["export", sys.argv[1], "--format", "lerobot", "--output", f"{folder}/policy"])
    lerobot(
        "eval",
        *(f"--policy.path={folder}/policy", f"--output_dir={folder}/scores"),
        *("--env.type=pusht", "--env.task=PushTState-v0", "--env.obs_type=environment_state_agent_pos"),
        *(f"--eval.n_episodes={sys.argv[2]}", "--eval.batch_size=1", "--eval.use_async_envs=false"),
        '--rename_map={"observation.environment_state": "state"}',
    )
