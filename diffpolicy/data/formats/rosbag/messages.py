"""The numbers and images in ROS's standard messages.

Only the definitions that come with `rosbags` are used, since it turns a definition into code and runs that.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cache
from hashlib import sha256
from operator import attrgetter
from struct import unpack_from
from typing import Any, Literal, NamedTuple

import numpy as np

from diffpolicy.data.columns import Column
from diffpolicy.data.formats.rosbag.containers import Channel, Container, Message
from diffpolicy.data.io.image_files import decode_images, is_image
from diffpolicy.data.keys import KeyInfo
from diffpolicy.data.problems import Cause, DataError, reading
from diffpolicy.utils.errors import import_extra, require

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

ENCODINGS = {
    "rgb8": ("u1", 3, [0, 1, 2]),
    "rgba8": ("u1", 4, [0, 1, 2]),
    **dict.fromkeys(("bgr8", "8UC3"), ("u1", 3, [2, 1, 0])),
    **dict.fromkeys(("bgra8", "8UC4"), ("u1", 4, [2, 1, 0])),
    **dict.fromkeys(("mono8", "8UC1"), ("u1", 1, [0])),
    **dict.fromkeys(("mono16", "16UC1"), ("u2", 1, [0])),
    "32FC1": ("f4", 1, [0]),
    **dict.fromkeys(("yuv422_yuy2", "yuyv"), ("u1", 2, [0, 1])),
    **dict.fromkeys(("yuv422", "uyvy"), ("u1", 2, [1, 0])),
}
"""Each one's type, its channels, and those to take."""
METRES = {np.dtype(np.uint16): 0.001, np.dtype(np.float32): 1.0}  # as REP 118 has it
DEPTH_HEADER_BYTES = 12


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


def camera_column(files: Sequence[Container], places: np.ndarray) -> Column:
    """Frames stay in the bag until they are read. `places` is (frames, 3): a file's number, and a place in it."""

    def read(start: int, stop: int) -> np.ndarray:
        wanted, frames = [tuple(place) for place in places[start:stop].tolist()], {}
        for number in sorted({place[0] for place in wanted}):
            own, file = {place[1:] for place in wanted if place[0] == number}, files[number]
            with reading(file.path), closing(file.messages(min(own)[0])) as messages:
                while own:
                    if (message := next(messages)).place in own:
                        own.remove(message.place)
                        frames[number, *message.place] = _pixels(deserialise(message), file.path)
        require(len({f.shape for f in frames.values()}) == 1, f"The images in {file.path} differ in size.")
        return np.stack([frames[place] for place in wanted])

    (first,) = read(0, 1)
    info = KeyInfo(first.shape, first.dtype, metres=METRES.get(first.dtype))
    return Column(info, len(places), read, [file.path for file in files], sha256(places.tobytes()).hexdigest())


def _pixels(image: Any, where: object) -> np.ndarray:
    """(H,W,C): RGB, grey or depth."""
    if hasattr(image, "format"):
        return _decompressed(image.format, image.data.tobytes(), where)
    if image.encoding not in ENCODINGS:
        raise DataError(f"{where} has '{image.encoding:.30}' images. Record them as rgb8.", Cause.UNREADABLE)
    dtype, channels, taken = ENCODINGS[image.encoding]
    rows = np.frombuffer(image.data, ">" + dtype if image.is_bigendian else dtype).reshape(image.height, -1)
    pixels = rows[:, : image.width * channels].reshape(image.height, image.width, channels)[..., taken]
    pixels = np.ascontiguousarray(pixels, dtype)
    if channels != 2:
        return pixels
    import av

    return av.VideoFrame.from_ndarray(pixels, "yuyv422").to_ndarray(format="rgb24")


def _decompressed(format: str, data: bytes, where: object) -> np.ndarray:
    """`format` is as image_transport writes it, such as `rgb8; jpeg compressed bgr8`."""
    has_header = "compressedDepth" in format and not is_image(data)
    if not is_image(content := data[DEPTH_HEADER_BYTES * has_header :]):
        raise DataError(f"{where} has '{format:.50}' images. Record them as JPEG or PNG.", Cause.UNREADABLE)
    (pixels,) = decode_images([content], where)
    if has_header and format.startswith("32FC1"):  # the PNG holds inverse depth
        scale, offset = unpack_from("<ff", data, 4)
        return np.where(pixels > 0, scale / (pixels.astype(np.float32) - offset), 0).astype(np.float32)
    # OpenCV took whatever it was given for BGR.
    return np.ascontiguousarray(pixels[..., ::-1]) if "compressed rgb" in format else pixels
