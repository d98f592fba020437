"""Images, depth and points from a fixed camera of a MuJoCo simulator, as cheaply as a software driver allows."""

from typing import Any

import numpy as np

from diffpolicy.envs.gym import opengl


class Camera:
    """Square frames. Cameras with the same model file, size and antialiasing share an OpenGL context."""

    def __init__(self, env: Any, name: str, size: int) -> None:
        self._env, self._id, self._size = env, env.model.camera(name).id, size
        self._scene = env.fullpath, size, env.model.vis.quality.offsamples

    def image(self) -> np.ndarray:
        """(size, size, 3) uint8."""
        return self._viewer().render("rgb_array", self._id)

    def depth(self) -> np.ndarray:
        """(size, size), in metres along the camera's axis."""
        # A segmentation has neither lighting nor textures, so it takes half the time.
        buffer = self._viewer().render("depth_array", self._id, segmentation=True)
        model = self._env.model
        near, far = model.vis.map.znear * model.stat.extent, model.vis.map.zfar * model.stat.extent
        return near / (1 - buffer * (1 - near / far))

    def points(self) -> np.ndarray:
        """(size * size, 3): what each pixel sees, in world coordinates."""
        half_width = np.tan(np.radians(self._env.model.cam_fovy[self._id]) / 2)
        centres = half_width * ((2 * np.arange(self._size) + 1) / self._size - 1)
        right, up = np.meshgrid(centres, -centres)
        rays = np.stack([right, up, -np.ones_like(up)], axis=-1)  # the camera looks down its -z
        pose = self._env.data.camera(self._id)
        return (rays * self.depth()[..., None]).reshape(-1, 3) @ pose.xmat.reshape(3, 3).T + pose.xpos

    def close(self) -> None:
        viewer = _VIEWERS.pop(self, None)
        if viewer and viewer not in _VIEWERS.values():
            viewer.make_context_current()  # or MuJoCo would delete another context's buffers
            viewer.con.free()
            viewer.free()

    def _viewer(self) -> Any:
        if self not in _VIEWERS:
            alike = (viewer for camera, viewer in _VIEWERS.items() if camera._scene == self._scene)
            _VIEWERS[self] = next(alike, None) or self._new_viewer()
        viewer = _VIEWERS[self]
        viewer.model, viewer.data = self._env.model, self._env.data
        viewer.make_context_current()
        return viewer

    def _new_viewer(self) -> Any:
        """Loads the meshes and textures, which takes as long as 40 frames."""
        from gymnasium.envs.mujoco.mujoco_rendering import OffScreenViewer

        opengl.prepare(self._env)
        model = self._env.model
        model.vis.global_.offwidth = model.vis.global_.offheight = self._size
        return OffScreenViewer(model, self._env.data, self._size, self._size)


_VIEWERS: dict[Camera, Any] = {}  # of the cameras that have rendered and are not closed
