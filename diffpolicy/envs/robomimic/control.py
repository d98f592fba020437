"""Steps robosuite's usual arms several times as fast as it does, with the same operational-space control (OSC).

The controller runs at each of a step's 25 physics steps, and in robosuite costs four times as much as the physics.
"""

from typing import Any

import mujoco
import numpy as np
from scipy.linalg.lapack import dgesv

POSE = 6  # columns of an arm's action: position, then a rotation vector
POSTURE_STIFFNESS = 10.0  # of the pull towards the starting joints, within the null space
POSTURE_DAMPING = 2 * np.sqrt(POSTURE_STIFFNESS)
GRIPPER_SLOWDOWN = 20  # the Panda's gripper moves 0.01 a physics step in 1.4, and 0.2 a control step in 1.5
ALIKE = np.kron(np.eye(2), np.ones((3, 3)))  # the position and rotation blocks of a (6, 6) matrix


def fast_arms(env: Any, version: str) -> list["Arm"]:
    """One for each robot, or none unless all are single arms on fixed bases, with OSC_POSE at a fixed stiffness."""
    arms = []
    for robot in env.robots:
        if type(robot).__name__ == "SingleArm":  # in robosuite 1.4
            controller = robot.controller
        elif type(robot).__name__ == "FixedBaseRobot" and len(robot.arms) == 1:
            controller = robot.part_controllers["right"]
        else:
            return []
        if controller.name != "OSC_POSE" or controller.impedance_mode != "fixed" or controller.joint_dim < POSE:
            return []
        extras = controller.interpolator_pos, controller.position_limits, controller.orientation_limits
        if any(extra is not None for extra in extras):
            return []
        arms.append(Arm(robot, controller, version))
    return arms


def step(env: Any, arms: list["Arm"], action: np.ndarray) -> None:
    """Positions and velocities must be up to date, and are left so."""
    model, data = env.sim.model._model, env.sim.data._data
    substeps = int(env.control_timestep / env.model_timestep)
    for arm in arms:
        arm.set_goal(action[: arm.action_dim], substeps)
        action = action[arm.action_dim :]
    for substep in range(substeps):
        for arm in arms:
            arm.apply(substep)
        mujoco.mj_step2(model, data)
        mujoco.mj_step1(model, data)


class Arm:
    """Behaves as in robosuite `version`, whichever is installed. Its gains and scales are `controller`'s."""

    def __init__(self, robot: Any, controller: Any, version: str) -> None:
        model, data = self._model, self._data = robot.sim.model._model, robot.sim.data._data
        self._controller, self._version = controller, version
        if hasattr(robot, "part_controllers"):
            self._gripper, self._gripper_controller = (
                robot.gripper["right"],
                robot.part_controllers.get("right_gripper"),
            )
            self.is_relative, in_base = controller.input_type == "delta", controller.input_ref_frame == "base"
        else:
            self._gripper, self._gripper_controller = robot.gripper, None
            self.is_relative, in_base = controller.use_delta, False
        self._origin, self._axes = np.zeros(3), np.eye(3)
        if in_base:
            self._origin, self._axes = controller.origin_pos, controller.origin_ori
        self.action_dim = POSE + self._gripper.dof

        # Views, which follow the simulation. An arm's joints are consecutive, as are its motors and its fingers'.
        self._site = model.site(self._gripper.important_sites["grip_site"]).id
        self._position, self._rotation = data.site_xpos[self._site], data.site_xmat[self._site]
        dofs, motors = _span(controller.qvel_index), _span([model.actuator(n).id for n in robot.robot_model.actuators])
        fingers = _span([model.actuator(name).id for name in self._gripper.actuators])
        self._qpos, self._qvel = data.qpos[_span(controller.qpos_index)], data.qvel[dofs]
        self._bias, self._torques, self._fingers = data.qfrc_bias[dofs], data.ctrl[motors], data.ctrl[fingers]
        self._torque_range, self._finger_range = model.actuator_ctrlrange[motors].T, model.actuator_ctrlrange[fingers].T
        jacobian, self._full_mass = np.zeros((POSE, model.nv)), np.zeros((model.nv, model.nv))
        self._full_jacobians = jacobian[:3], jacobian[3:]
        self._jacobian, self._mass = jacobian[:, dofs], self._full_mass[dofs, dofs]

        self._posture, self._goal_rotation = self._qpos.copy(), self._rotation.reshape(3, 3).copy()
        self._opening, self._error = np.zeros(len(self._fingers)), np.zeros(POSE)
        self._coupling = ALIKE if controller.uncoupling else np.ones((POSE, POSE))

    def set_goal(self, action: np.ndarray, substeps: int) -> None:
        pose = self._controller.scale_action(action[:POSE]) if self.is_relative else action[:POSE]
        self._goal_position = (self._position if self.is_relative else self._origin) + self._axes @ pose[:3]
        turn = self._axes @ _rotation_matrix(pose[3:])
        if not self.is_relative:
            self._goal_rotation = turn
        elif self._version != "1.4" or pose[3:].any():  # 1.4 keeps its goal until it is told to turn
            self._goal_rotation = turn @ self._axes.T @ self._rotation.reshape(3, 3)
        # The error is half the sum of the cross products of the hand's axes with the goal's: linear in the former.
        (x, y, z), zero = self._goal_rotation / 2, np.zeros(3)
        self._rotation_error = np.concatenate([zero, z, -y, -z, zero, x, y, -x, zero]).reshape(3, 9)
        self._finger_targets = self._plan_fingers(action[POSE:], substeps)

    def apply(self, substep: int) -> None:
        mujoco.mj_jacSite(self._model, self._data, *self._full_jacobians, self._site)
        mujoco.mj_fullM(self._model, self._full_mass, self._data.qM)
        jacobian, mass, error, gains = self._jacobian, self._mass, self._error, self._controller
        error[:3], error[3:] = self._goal_position - self._position, self._rotation_error.dot(self._rotation)
        acceleration = gains.kp * error - gains.kd * jacobian.dot(self._qvel)
        to_posture = POSTURE_STIFFNESS * (self._posture - self._qpos) - POSTURE_DAMPING * self._qvel
        mobility = jacobian.dot(_solve(mass, jacobian.T))  # the inverse of the inertia that the hand feels
        wrench = _solve(mobility * self._coupling, acceleration) - _solve(mobility, jacobian.dot(to_posture))
        torques = wrench.dot(jacobian) + mass.dot(to_posture) + self._bias
        np.minimum(np.maximum(torques, self._torque_range[0]), self._torque_range[1], out=self._torques)
        self._fingers[:] = self._finger_targets[substep]

    def _plan_fingers(self, action: np.ndarray, substeps: int) -> np.ndarray:
        """(substeps, motors)."""
        if not len(self._fingers):
            return np.zeros((substeps, 0))
        if self._version != "1.4":
            self._gripper_controller.set_goal(self._gripper.format_action(action))
            return np.tile(self._gripper_controller.run_controller(), (substeps, 1))
        self._gripper.current_action = np.zeros(self._gripper.dof)
        speed = self._gripper.format_action(action) / (GRIPPER_SLOWDOWN if self._gripper_controller else 1)
        openings = np.clip(self._opening + np.arange(1, substeps + 1)[:, None] * speed, -1, 1)
        self._opening, (low, high) = openings[-1], self._finger_range
        return low + (high - low) * (openings + 1) / 2


def _solve(matrix: np.ndarray, values: np.ndarray) -> np.ndarray:
    return dgesv(matrix, values)[2]  # at this size, NumPy's checks take four times as long as solving


def _span(indices: list[int]) -> slice:
    return slice(min(indices), max(indices) + 1) if len(indices) else slice(0)


def _rotation_matrix(vector: np.ndarray) -> np.ndarray:
    quaternion, matrix = np.array([1.0, 0, 0, 0]), np.empty(9)
    mujoco.mju_quatIntegrate(quaternion, vector, 1)
    mujoco.mju_quat2Mat(matrix, quaternion)
    return matrix.reshape(3, 3)
