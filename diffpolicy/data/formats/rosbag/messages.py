"""The numbers in ROS's standard messages.

Only the definitions that come with `rosbags` are used, since it turns a definition into code and runs that.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import numpy as np

from diffpolicy.data.formats.rosbag.containers import Channel, Message
from diffpolicy.utils.errors import import_extra

Kind = Literal["joints", "trajectory", "array", "scalar", "geometry", "camera", "text", "event"]

PLAN_RATE, MAX_PLAN_SECONDS = 100, 3600
NUMBER = r"std_msgs/(Bool|Float(32|64)|U?Int(8|16|32|64))"
XYZ = ("x", "y", "z")
POSE = (*(f"position.{axis}" for axis in XYZ), *(f"orientation.{axis}" for axis in (*XYZ, "w")))
TWIST = tuple(f"{part}.{axis}" for part in ("linear", "angular") for axis in XYZ)
WRENCH = tuple(f"{part}.{axis}" for part in ("force", "torque") for axis in XYZ)
PLAIN = {"Pose": ("pose", POSE), "Twist": ("twist", TWIST), "Wrench": ("wrench", WRENCH), "Point": ("point", XYZ)}
GEOMETRY: dict[str, dict[str, tuple[str, Sequence[str]]]] = {
    **{f"geometry_msgs/{name}": {"": ("", fields)} for name, (_, fields) in PLAIN.items()},
    **{f"geometry_msgs/{name}Stamped": {"": (f"{part}.", fields)} for name, (part, fields) in PLAIN.items()},
    "nav_msgs/Odometry": {"": ("twist.twist.", TWIST), "/pose": ("pose.pose.", POSE)},
}
"""Type -> a suffix of its key -> where the fields are, and their names."""
KINDS: dict[str, Kind] = {
    "sensor_msgs/JointState": "joints",
    "trajectory_msgs/JointTrajectory": "trajectory",
    "sensor_msgs/(Compressed)?Image": "camera",
    f"{NUMBER}MultiArray": "array",
    NUMBER: "scalar",
    "std_msgs/String": "text",
    "std_msgs/Empty": "event",
    "|".join(GEOMETRY): "geometry",
}


class Reading(NamedTuple):
    suffix: str
    """Of its key, after the topic."""
    names: Sequence[str]
    values: Sequence[float]
    delay: float = 0.0
    """Seconds from the message until it applies."""


def short_type(channel: Channel) -> str:
    return channel.type.replace("/msg/", "/")


@cache
def kind_of(channel: Channel) -> Kind | None:
    """None if it cannot be read."""
    kinds = (kind for pattern, kind in KINDS.items() if re.fullmatch(pattern, short_type(channel)))
    return next(kinds, None) if channel.encoding in ("cdr", "ros1") else None


def deserialise(message: Message) -> Any:
    store = _typestore(message.channel.encoding)
    read = store.deserialize_cdr if message.channel.encoding == "cdr" else store.deserialize_ros1
    return read(message.data, short_type(message.channel).replace("/", "/msg/"))


def stamp_of(content: Any) -> int:
    """In nanoseconds, or 0."""
    return _nanoseconds(content.header.stamp) if hasattr(content, "header") else 0


def readings(channel: Channel, content: Any) -> Iterator[Reading]:
    """Of any kind but a camera, a text or an event. Columns without a name of their own are named after the topic."""
    key, kind = channel.topic.strip("/"), kind_of(channel)
    if kind == "joints":
        for suffix, values in (("", content.position), ("/velocity", content.velocity), ("/effort", content.effort)):
            if len(values):
                yield Reading(suffix, _names(content.name, key + suffix, len(values)), values)
    elif kind == "trajectory":
        yield from _plan(key, content)
    elif kind == "scalar":
        yield Reading("", [key], [content.data])
    elif kind == "array" and len(content.data):
        yield Reading("", _names((), key, len(content.data)), content.data)
    elif kind == "geometry":
        for suffix, (part, fields) in GEOMETRY[short_type(channel)].items():
            values = attrgetter(*(part + field for field in fields))(content)
            yield Reading(suffix, [f"{key}{suffix}.{field}" for field in fields], values)


def _plan(key: str, trajectory: Any) -> Iterator[Reading]:
    """One point is a target for now. Several are a plan, which a controller follows from point to point."""
    for suffix, field in (("", "positions"), ("/velocity", "velocities")):
        if not (points := [point for point in trajectory.points if len(getattr(point, field))]):
            continue
        values = np.stack([getattr(point, field) for point in points])
        names = _names(trajectory.joint_names, key + suffix, values.shape[1])
        times = np.array([_nanoseconds(point.time_from_start) / 1e9 for point in points])
        end = min(max(times[-1], 0), MAX_PLAN_SECONDS) if len(points) > 1 else 0
        delays = np.linspace(0, end, int(end * PLAN_RATE) + 1)
        path = np.stack([np.interp(delays, times, column) for column in values.T], axis=1)
        yield from (Reading(suffix, names, row, delay) for row, delay in zip(path, delays, strict=True))


def _names(given: Sequence[str], key: str, count: int) -> Sequence[str]:
    """A message may list more joints than it has values for. They go with the first."""
    return given[:count] if len(set(given[:count])) == count else [f"{key}[{n}]" for n in range(count)]


def _nanoseconds(time: Any) -> int:
    return time.sec * 10**9 + time.nanosec


@cache
def _typestore(encoding: str) -> Any:
    typesys = import_extra("rosbags.typesys", "ros")
    return typesys.get_typestore(typesys.Stores.ROS2_HUMBLE if encoding == "cdr" else typesys.Stores.ROS1_NOETIC)
