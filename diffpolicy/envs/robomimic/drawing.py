"""Draws episodes, whose own models lack meshes and textures, in one complete model that a process's episodes share."""

from functools import cache
from typing import Any

import mujoco
import numpy as np

from diffpolicy.envs.camera import Camera, draw_cheaply

VISUAL, HIDDEN = 1, 0  # groups of geoms; robosuite's collision geoms are in the second
# What differs between a task's episodes.
PER_BODY_OR_SITE = ("body_pos", "body_quat", "site_pos", "site_quat", "site_size", "site_rgba", "geom_rgba")
PER_SHAPE = ("geom_pos", "geom_quat", "geom_size", "geom_rbound")


class Stage:
    def __init__(self, xml: str, full_quality: bool) -> None:
        model = self._model = mujoco.MjModel.from_xml_string(xml)
        self._data, self._option = mujoco.MjData(model), mujoco.MjvOption()
        self._option.geomgroup[HIDDEN] = 0
        self._groups, self._is_shape = model.geom_group.copy(), model.geom_type != mujoco.mjtGeom.mjGEOM_MESH
        self._cameras: dict[tuple[str, int, int], Camera] = {}
        self._full_quality = full_quality
        if not full_quality:
            draw_cheaply(model)

    def camera(self, sim: Any, name: str, height: int, width: int) -> Camera:
        """The camera, ready to draw robosuite's `sim` as it is now."""
        model, data = self._model, self._data
        for field in PER_BODY_OR_SITE:
            getattr(model, field)[:] = getattr(sim.model, field)
        for field in PER_SHAPE:
            getattr(model, field)[self._is_shape] = getattr(sim.model, field)[self._is_shape]
        data.qpos[:] = sim.data.qpos
        for update in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_camlight):
            update(model, data)
        if not self._full_quality:  # or they might show in reflections
            model.geom_group[:] = np.where(self._out_of_view(name, width / height), HIDDEN, self._groups)
        if (name, height, width) not in self._cameras:
            self._cameras[name, height, width] = Camera(model, data, name, width, height, self._option)
        return self._cameras[name, height, width]

    def _out_of_view(self, name: str, aspect: float) -> np.ndarray:
        """For each geom. MuJoCo would send them all to OpenGL, and the arm's 180,000 triangles are most of the cost."""
        model, data = self._model, self._data
        pose, up = data.camera(name), np.tan(np.radians(model.camera(name).fovy[0]) / 2)
        sides = np.array([[1, 0, up * aspect], [-1, 0, up * aspect], [0, 1, up], [0, -1, up]])  # it looks down its -z
        outwards = sides @ pose.xmat.reshape(3, 3).T  # (4, 3)
        beyond = (data.geom_xpos - pose.xpos) @ outwards.T  # (geoms, 4)
        in_geoms = outwards @ data.geom_xmat.reshape(-1, 3, 3)  # (geoms, 4, 3)
        centres, half_sizes = model.geom_aabb[:, None, :3], model.geom_aabb[:, None, 3:]
        nearest = beyond + (in_geoms * centres - np.abs(in_geoms) * half_sizes).sum(-1)
        return ~self._is_shape & (nearest > 0).any(1)


@cache
def shared_stage(xml: str, full_quality: bool) -> Stage:
    return Stage(xml, full_quality)
