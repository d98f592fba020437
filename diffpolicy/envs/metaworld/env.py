"""Meta-World's tasks as one Gymnasium environment, whose seed alone decides where the objects and the goal are.

Meta-World's own ids ignore the seed of a reset and choose among 50 fixed goals, so a test would repeat the
demonstrations' goals.
"""

from typing import Any

import gymnasium
import numpy as np

from diffpolicy.utils.errors import import_extra, require, suggest

ID = "diffpolicy/MetaWorld-v0"
DEFAULT_TASK = "pick-place-v3"
MAX_STEPS = 500
UPSIDE_DOWN_CAMERAS = ("corner", "corner2", "corner3", "corner4")


def task_classes() -> dict[str, Any]:
    return import_extra("metaworld", "metaworld").ALL_V3_ENVIRONMENTS


class SeededGoals(gymnasium.Wrapper):
    """Draws each goal afresh from the range that Meta-World draws its fixed ones from."""

    def __init__(self, arm: Any) -> None:
        arm._partially_observable, arm._freeze_rand_vec = False, False
        arm._set_task_called = arm.seeded_rand_vec = True
        arm.max_path_length = np.inf  # the caller has the step limit
        del arm.sawyer_observation_space  # cached with the goal hidden
        arm.observation_space = arm.sawyer_observation_space
        super().__init__(arm)
        self._arm, self._layout = arm, (arm.model.body_pos.copy(), arm.model.site_pos.copy())

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        # Some tasks place things relative to where the last episode left them.
        self._arm.model.body_pos[:], self._arm.model.site_pos[:] = self._layout
        import_extra("mujoco", "metaworld").mj_resetData(self._arm.model, self._arm.data)
        if seed is not None:
            self._arm.seed(seed)
        return self._arm.reset()

    def render(self) -> Any:
        frame = self._arm.render()
        return frame[::-1, ::-1] if self._arm.camera_name in UPSIDE_DOWN_CAMERAS else frame


def make(
    task: str = DEFAULT_TASK, camera: str = "corner4", size: int = 256, render_mode: str | None = None
) -> SeededGoals:
    tasks = task_classes()
    require(task in tasks, f"Meta-World has no task '{task}'. {suggest(task, tasks)}")
    arm = tasks[task](render_mode=render_mode, camera_name=camera, width=size, height=size)
    cameras = [arm.model.camera(number).name for number in range(arm.model.ncam)]
    require(camera in cameras, f"Meta-World has no camera '{camera}'. {suggest(camera, cameras)}")
    arm.model.light_castshadow[:] = arm.model.mat_reflectance[:] = 0  # most of the cost of rendering without a GPU
    return SeededGoals(arm)


gymnasium.register(ID, f"{__name__}:make", max_episode_steps=MAX_STEPS)
