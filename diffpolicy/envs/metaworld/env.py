"""Meta-World's tasks as one Gymnasium environment, whose seed alone decides where the objects and the goal are.

Meta-World's own ids ignore the seed of a reset and choose among 50 fixed goals, so a test would repeat the
demonstrations' goals.
"""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from diffpolicy.envs.camera import Camera, draw_cheaply
from diffpolicy.envs.gym.mujoco_models import compiled_once
from diffpolicy.envs.metaworld.cloud import workspace_cloud
from diffpolicy.utils.errors import import_extra, require, suggest

ID = "diffpolicy/MetaWorld-v0"
DEFAULT_TASK, DEFAULT_CAMERA, DEFAULT_SIZE = "pick-place-v3", "corner4", 256
MAX_STEPS = 500
UPSIDE_DOWN_CAMERAS = ("corner", "corner2", "corner3", "corner4")
DP3_CAMERA, DP3_BASE_CAMERA, DP3_POSITION = "dp3", "corner2", (0.6, 0.295, 0.8)  # Ze et al. (2024) move it closer
DEPTH_RANGE = 2.0  # metres, which takes in the table


def task_classes() -> dict[str, Any]:
    return import_extra("metaworld", "metaworld").ALL_V3_ENVIRONMENTS


class MetaWorld(gymnasium.Wrapper):
    """Draws each goal afresh from the range that Meta-World draws its fixed ones from, and turns the camera upright."""

    def __init__(self, arm: Any, camera: str, size: int) -> None:
        arm._partially_observable, arm._freeze_rand_vec = False, False
        arm._set_task_called = arm.seeded_rand_vec = True
        arm.max_path_length = np.inf  # the caller has the step limit
        del arm.sawyer_observation_space  # cached with the goal hidden
        arm.observation_space = arm.sawyer_observation_space
        super().__init__(arm)
        self._arm, self._layout = arm, (arm.model.body_pos.copy(), arm.model.site_pos.copy())
        self._camera = Camera(arm.model, arm.data, camera, size, size, scene=arm.fullpath)
        self._upright = np.s_[::-1, ::-1] if camera in UPSIDE_DOWN_CAMERAS else np.s_[:, :]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        # Some tasks place things relative to where the last episode left them.
        self._arm.model.body_pos[:], self._arm.model.site_pos[:] = self._layout
        mujoco = import_extra("mujoco", "metaworld")
        mujoco.mj_resetData(self._arm.model, self._arm.data)
        if seed is not None:
            self._arm.seed(seed)
        start = self._arm.reset()
        # Half of the tasks would draw their goal or furniture up to 20 cm from its place, until the first step.
        mujoco.mj_kinematics(self._arm.model, self._arm.data)
        return start

    @property
    def lazy_observations(self) -> dict[str, Callable[[], np.ndarray]]:
        """What `env.observations` can name beside the state."""
        return {"hand": self.hand, "depth": self.depth, "point_cloud": self.point_cloud}

    def hand(self) -> np.ndarray:
        """(9,): the positions of the hand and of its two fingertips."""
        data = self._arm.data
        parts = data.body("hand"), data.site("rightEndEffector"), data.site("leftEndEffector")
        return np.concatenate([part.xpos for part in parts], dtype=np.float32)

    def depth(self) -> np.ndarray:
        """(size, size, 1), in metres. As from a real sensor, what is out of range is 0."""
        depth = self._camera.depth()[self._upright]
        return np.where(depth < DEPTH_RANGE, depth, 0).astype(np.float32)[..., None]

    def point_cloud(self) -> np.ndarray:
        return workspace_cloud(self._camera.points())

    def render(self) -> Any:
        return self._camera.image()[self._upright]

    def close(self) -> None:
        self._camera.close()
        super().close()


def make(
    task: str = DEFAULT_TASK, camera: str = DEFAULT_CAMERA, size: int = DEFAULT_SIZE, render_mode: str | None = None
) -> MetaWorld:
    tasks = task_classes()
    require(task in tasks, f"Meta-World has no task '{task}'. {suggest(task, tasks)}")
    name = DP3_BASE_CAMERA if camera == DP3_CAMERA else camera
    with compiled_once(share=False):  # a reset moves the model's bodies
        arm = tasks[task](render_mode=render_mode, camera_name=name, width=size, height=size)
    model = arm.model
    cameras = [DP3_CAMERA, *(model.camera(number).name for number in range(model.ncam))]
    require(camera in cameras, f"Meta-World has no camera '{camera}'. {suggest(camera, cameras)}")
    draw_cheaply(model, antialias=camera != DP3_CAMERA)
    if camera == DP3_CAMERA:
        model.camera(name).pos = DP3_POSITION
    return MetaWorld(arm, name, size)


gymnasium.register(ID, f"{__name__}:make", max_episode_steps=MAX_STEPS)
