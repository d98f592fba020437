"""Writes bags with `rosbags`. A recording is a list of (seconds, topic, type, fields), in any order."""

from functools import cache

import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.interfaces import Nodetype
from rosbags.typesys import Stores, get_typestore

EPOCH = 1_750_000_000 * 10**9
FORMATS = ("mcap", "sqlite", "ros1")
JOINT_STATE = "sensor_msgs/msg/JointState"


@cache
def _store(is_ros1):
    return get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)


def nanoseconds(seconds):
    return EPOCH + round(seconds * 1e9)


def header(seconds):
    return {"stamp": dict(zip(("sec", "nanosec"), divmod(nanoseconds(seconds), 10**9), strict=True))}


def _built(store, field, given):
    """A value of this field's type, with zeros for whatever is not given."""
    node, detail = field
    if node == Nodetype.NAME:
        given = given or {}
        return store.types[detail](
            **{name: _built(store, each, given.get(name)) for name, each in store.fielddefs[detail][1]}
        )
    if node == Nodetype.BASE:
        return given if given is not None else "" if detail[0] == "string" else 0
    item, count = detail
    given = [0] * count * (node == Nodetype.ARRAY) if given is None else given
    is_numeric = item[0] == Nodetype.BASE and item[1][0] != "string"
    return np.asarray(given, item[1][0]) if is_numeric else [_built(store, item, each) for each in given]


def write_bag(path, recording, format="mcap", compression=None):
    """Returns the folder, or ROS 1's file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    store, connections = _store(format == "ros1"), {}
    if format == "ros1":
        writer, serialise = rosbag1.Writer(path := path.with_suffix(".bag")), store.serialize_ros1
        if compression:
            writer.set_compression(writer.CompressionFormat[compression])
    else:
        storage = rosbag2.StoragePlugin.MCAP if format == "mcap" else rosbag2.StoragePlugin.SQLITE3
        writer, serialise = rosbag2.Writer(path, version=9, storage_plugin=storage), store.serialize_cdr
        if compression:
            writer.set_compression(rosbag2.CompressionMode[compression], rosbag2.CompressionFormat.ZSTD)
    with writer:
        for seconds, topic, type, fields in sorted(recording, key=lambda message: message[0]):
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, type, typestore=store)
            content = _built(store, (Nodetype.NAME, type), fields)
            writer.write(connections[topic], nanoseconds(seconds), serialise(content, type))
    return path


def joints(topic, times, names, positions, random=None, delay=0.0):
    """With `random`, each message has its own order. They arrive `delay` after their stamps."""
    orders = [random.permutation(len(names)) if random else np.arange(len(names)) for _ in times]
    return [
        (
            time + delay,
            topic,
            JOINT_STATE,
            {"header": header(time), "name": [names[n] for n in order], "position": row[order]},
        )
        for time, row, order in zip(times, np.asarray(positions), orders, strict=True)
    ]


def raw_image(frame, encoding="rgb8", padding=0):
    rows = np.ascontiguousarray(frame).view(np.uint8).reshape(len(frame), -1)
    rows = np.hstack([rows, np.zeros((len(rows), padding), np.uint8)])
    size = {"height": frame.shape[0], "width": frame.shape[1], "step": rows.shape[1]}
    return size | {"encoding": encoding, "is_bigendian": frame.dtype.byteorder == ">", "data": rows.ravel()}


def camera(topic, times, frames, delay=0.0):
    return [
        (time + delay, topic, "sensor_msgs/msg/Image", {"header": header(time), **raw_image(frame)})
        for time, frame in zip(times, frames, strict=True)
    ]


def values(topic, type, sent):
    """`sent` maps seconds to the `data` of a std_msgs type."""
    return [(time, topic, f"std_msgs/msg/{type}", {"data": data}) for time, data in sent.items()]
