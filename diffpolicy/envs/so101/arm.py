"""The SO-101's joints in LeRobot's units, and the hand's pose that they give."""

from math import acos, atan2, cos, hypot, radians, sin

import numpy as np

JOINTS = ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper")
HOME = np.array([0.0, -95.0, 80.0, 40.0, -90.0, 2.0])
ENCODER_STEP = 2 * np.pi / 4096
RADIANS_PER_UNIT = np.radians([1, 1, 1, 1, 1, 1.1])  # the gripper's 0 to 100 are -10 to 100 degrees
RADIANS_AT_ZERO = np.radians([0, 0, 0, 0, 0, -10])

# As in scene.xml, in metres.
PAN_AXIS = np.array([0.0388, 0.0])
SHOULDER_RADIUS, SHOULDER_HEIGHT = 0.0304, 0.1166
UPPER_ARM, UPPER_ARM_SLOPE = hypot(0.028, 0.1126), atan2(0.1126, 0.028)
FOREARM, FOREARM_SLOPE = hypot(0.1349, 0.0052), atan2(0.0052, 0.1349)
HAND = 0.0611 + 0.095  # from the wrist to between the jaws
HELD_OFFSET = 0.0045  # of a held cube's centre from the roll axis, towards the moving jaw


def to_radians(joints: np.ndarray) -> np.ndarray:
    """To the nearest step of the servos' encoders, as is `from_radians`."""
    return np.rint((joints * RADIANS_PER_UNIT + RADIANS_AT_ZERO) / ENCODER_STEP) * ENCODER_STEP


def from_radians(angles: np.ndarray) -> np.ndarray:
    return (np.rint(angles / ENCODER_STEP) * ENCODER_STEP - RADIANS_AT_ZERO) / RADIANS_PER_UNIT


def pose_of(joints: np.ndarray) -> np.ndarray:
    """The pan; the radius and height of the point between the jaws; the hand's pitch, downwards; roll; the gripper."""
    pan, lift, elbow, wrist, roll, gripper = joints
    links = UPPER_ARM, FOREARM, HAND
    slopes = UPPER_ARM_SLOPE - radians(lift), FOREARM_SLOPE - radians(lift + elbow), -radians(lift + elbow + wrist)
    radius, height = SHOULDER_RADIUS + np.dot(links, np.cos(slopes)), SHOULDER_HEIGHT + np.dot(links, np.sin(slopes))
    return np.array([pan, radius, height, lift + elbow + wrist, roll, gripper])


def joints_for(pose: np.ndarray) -> np.ndarray:
    """The inverse of `pose_of`, with the elbow up. The arm stretches towards what is out of reach."""
    pan, radius, height, pitch, roll, gripper = pose
    out = radius - HAND * cos(radians(pitch)) - SHOULDER_RADIUS
    up = height + HAND * sin(radians(pitch)) - SHOULDER_HEIGHT
    bend = acos(min(max((out**2 + up**2 - UPPER_ARM**2 - FOREARM**2) / (2 * UPPER_ARM * FOREARM), -1), 1))
    slope = atan2(up, out) + atan2(FOREARM * sin(bend), UPPER_ARM + FOREARM * cos(bend))
    lift, elbow = np.degrees([UPPER_ARM_SLOPE - slope, bend + FOREARM_SLOPE - UPPER_ARM_SLOPE])
    return np.array([pan, lift, elbow, pitch - lift - elbow, roll, gripper])
