"""Images, depth and points from a camera of any MuJoCo model, as cheaply as a software driver allows."""

import atexit
import os
from collections.abc import Hashable
from importlib import import_module
from typing import Any

import numpy as np

from diffpolicy.envs import opengl

SPARE_GEOMS = 1000  # for sites, tendons and whatever else is drawn beside the model's geoms


def draw_cheaply(model: Any, antialias: bool = False) -> None:
    """Without a GPU, shadows and reflections are most of the cost of a frame, and antialiasing is half of the rest."""
    model.light_castshadow[:] = model.mat_reflectance[:] = 0
    model.vis.quality.shadowsize = 0
    if not antialias:
        model.vis.quality.offsamples = 0


class Camera:
    """Draws `data` as of its last `mj_forward` or `mj_step`. Nothing needs OpenGL until the first frame.

    Cameras of one model, size and antialiasing share an OpenGL context. So do those of several models that are given
    the same `scene`, such as their file's path: these must have the same meshes and textures.
    `option` is an `MjvOption`, which chooses the groups that are drawn.
    """

    def __init__(
        self, model: Any, data: Any, name: str, width: int, height: int, option: Any = None, scene: Hashable = None
    ) -> None:
        import mujoco

        self._model, self._data, self._width, self._height = model, data, width, height
        self._option, self._view = option or mujoco.MjvOption(), mujoco.MjvCamera()
        self._view.type, self._view.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, model.camera(name).id
        self._sharing = scene or id(model), width, height, model.vis.quality.offsamples

    def image(self) -> np.ndarray:
        """(height, width, 3) uint8."""
        image = np.empty((self._height, self._width, 3), np.uint8)
        self._draw(image, None)
        return image[::-1].copy()

    def depth(self) -> np.ndarray:
        """(height, width), in metres along the camera's axis."""
        buffer = np.empty((self._height, self._width), np.float32)
        self._draw(None, buffer)
        model = self._model
        near, far = model.vis.map.znear * model.stat.extent, model.vis.map.zfar * model.stat.extent
        return near / (1 - buffer[::-1] * (1 - near / far))

    def points(self) -> np.ndarray:
        """(height * width, 3): what each pixel sees, in world coordinates."""
        half_height = np.tan(np.radians(self._model.cam_fovy[self._view.fixedcamid]) / 2)
        columns, rows = ((2 * np.arange(size) + 1 - size) / self._height for size in (self._width, self._height))
        right, up = np.meshgrid(half_height * columns, -half_height * rows)
        rays = np.stack([right, up, -np.ones_like(up)], axis=-1)  # the camera looks down its -z
        pose = self._data.camera(self._view.fixedcamid)
        return (rays * self.depth()[..., None]).reshape(-1, 3) @ pose.xmat.reshape(3, 3).T + pose.xpos

    def close(self) -> None:
        context = _CONTEXTS.pop(self, None)
        if context and context not in _CONTEXTS.values():
            context.free()

    def _draw(self, image: np.ndarray | None, depth: np.ndarray | None) -> None:
        import mujoco

        if self not in _CONTEXTS:
            alike = (context for camera, context in _CONTEXTS.items() if camera._sharing == self._sharing)
            _CONTEXTS[self] = next(alike, None) or _Context(self._model, self._width, self._height)
        context = _CONTEXTS[self]
        context.opengl.make_current()
        scene, flags = context.scene, mujoco.mjtRndFlag
        mujoco.mjv_updateScene(
            self._model, self._data, self._option, None, self._view, mujoco.mjtCatBit.mjCAT_ALL, scene
        )
        # A segmentation has neither lighting nor textures, so depth alone takes half the time.
        scene.flags[flags.mjRND_SEGMENT] = scene.flags[flags.mjRND_IDCOLOR] = image is None
        mujoco.mjr_render(context.viewport, scene, context.buffers)
        mujoco.mjr_readPixels(image, depth, context.viewport, context.buffers)


class _Context:
    """A model's meshes and textures in OpenGL, which can take as long to load as 40 frames take to draw."""

    def __init__(self, model: Any, width: int, height: int) -> None:
        import mujoco

        # Mesa's software driver would start a thread for each core, in each process, and small frames gain nothing.
        os.environ.setdefault("LP_NUM_THREADS", "0")
        # `mujoco.GLContext` is whichever backend MUJOCO_GL named when mujoco was first imported.
        self.opengl = import_module(f"mujoco.{opengl.choose_backend()}").GLContext(width, height)
        self.opengl.make_current()
        model.vis.global_.offwidth, model.vis.global_.offheight = width, height
        self.buffers = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self.buffers)
        self.scene = mujoco.MjvScene(model, model.ngeom + SPARE_GEOMS)
        self.viewport = mujoco.MjrRect(0, 0, width, height)
        atexit.register(self.free)  # before the backend shuts down

    def free(self) -> None:
        atexit.unregister(self.free)
        self.opengl.make_current()  # or MuJoCo would delete another context's buffers
        self.buffers.free()
        self.opengl.free()


_CONTEXTS: dict[Camera, _Context] = {}  # of the cameras that have drawn and are not closed
