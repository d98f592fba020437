"""Reading a ROS 2 bag as it grows tenfold: the time to open it and to read every frame, and the peak memory."""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.timing import Bench

SECONDS = (60, 600)
FRAME = (120, 160, 3)
RATES = {"/joint_states": 500, "/arm/command": 30, "/camera/image_raw": 30}
JOINTS = [f"joint_{number}" for number in range(7)]

# In a process of its own. Its peak comes from /proc, since getrusage would count this process's too.
MEASURE = """
import json, re, sys, time
from diffpolicy.data.formats import open_source
open_source(sys.argv[1])  # imports what reading needs
started = time.process_time()
source = open_source(sys.argv[2])
opened = time.process_time()
(frames,) = source.episode_lengths
for start in range(0, frames, 100):
    source.read("camera/image_raw", 0, start, min(start + 100, frames))
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
print(json.dumps([opened - started, time.process_time() - opened, peak]))
"""


def run(bench: Bench) -> None:
    """Needs Linux, and 1.2 GB in the temporary folder."""
    print(f"\n### One bag, with 7 joints at 500 Hz and raw {FRAME[0]} x {FRAME[1]} frames at 30 Hz\n")
    print("| Storage | Recorded, s | Size, MB | Open, CPU s | Read every frame, CPU s | Peak memory, MB |")
    print("| --- | --- | --- | --- | --- | --- |")
    for storage in ("MCAP", "SQLITE3"):
        with TemporaryDirectory() as name:
            small = _write_bag(Path(name) / "small", 1, storage)
            for seconds in SECONDS:
                bag = _write_bag(Path(name) / str(seconds), seconds, storage)
                output = subprocess.check_output([sys.executable, "-c", MEASURE, small, bag], text=True)
                opening, reading, peak = json.loads(output.splitlines()[-1])
                size = sum(file.stat().st_size for file in bag.iterdir())
                print(
                    f"| {storage} | {seconds} | {size / 1e6:,.0f} | {opening:.2f} | {reading:.2f} | {peak / 1e6:.0f} |"
                )


def _write_bag(path: Path, seconds: int, storage: str) -> Path:
    from rosbags.rosbag2 import StoragePlugin, Writer
    from rosbags.typesys import Stores, get_typestore

    store = get_typestore(Stores.ROS2_HUMBLE)
    header = store.types["std_msgs/msg/Header"](store.types["builtin_interfaces/msg/Time"](0, 0), "")
    values, pixels = np.linspace(0, 1, len(JOINTS)), np.random.default_rng(0).integers(256, size=FRAME, dtype=np.uint8)
    joints = "sensor_msgs/msg/JointState", (JOINTS, values, values, values)
    image = "sensor_msgs/msg/Image", (*FRAME[:2], "rgb8", 0, 3 * FRAME[1], pixels.ravel())
    with Writer(path, version=9, storage_plugin=StoragePlugin[storage]) as writer:
        topics = {}
        for topic, (type, fields) in zip(RATES, (joints, joints, image), strict=True):
            data = store.serialize_cdr(store.types[type](header, *fields), type)
            topics[topic] = writer.add_connection(topic, type, typestore=store), data
        sent = sorted((n * 10**9 // rate, topic) for topic, rate in RATES.items() for n in range(seconds * rate))
        for nanoseconds, topic in sent:
            writer.write(topics[topic][0], nanoseconds, topics[topic][1])
    return path
